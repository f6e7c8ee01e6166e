"""Explains why no layout fits in memory, and suggests changes that would make one fit."""

from collections.abc import Iterator
from dataclasses import replace

from nemo_mwpo.config.overrides import as_typed
from nemo_mwpo.config.settings import ParallelSettings
from nemo_mwpo.engine.layout.checks import OLDEST_TORCH_FOR_SHARDING, torch_can_shard
from nemo_mwpo.engine.layout.estimates.memory import gib
from nemo_mwpo.engine.layout.estimates.setup import Machine
from nemo_mwpo.engine.layout.estimates.workload import AssumedWorkload
from nemo_mwpo.engine.layout.notices import long_rows_notice
from nemo_mwpo.engine.layout.search import LayoutSearch
from nemo_mwpo.errors import UserError

_SUGGESTED_LORA_RANK = 16
_MIN_LENGTH = 128
_DEVICES_PER_NODE = 8
_MAX_RANKS = 1024
_OPTIONAL_KEYS = ("parallel.virtual_pipeline", "parallel.expert_tensor", "train.recompute_layers")  # of a layout


def why_nothing_fits(search: LayoutSearch) -> str:
    """Returns the message for a job that fits in no layout."""
    machine, smallest = search.machine, search.smallest()
    lines = [
        f"{search.model.name} does not fit on {count_devices(machine)} of {gib(machine.memory)}. The layout that "
        f"needs least takes {smallest.memory}, at {smallest.longest:,} tokens."
    ]
    if notice := long_rows_notice(search, None):
        lines.append(notice)
    remedies = [f"  - {remedy}" for remedy in _remedies(search)]
    if remedies:
        lines += ["Each of these would fit:", *remedies]
    else:
        lines.append("It needs devices with more memory.")
    if search.is_shardable and not torch_can_shard():
        lines.append(f"With torch {OLDEST_TORCH_FOR_SHARDING} or later, parallel.shard_weights would save memory.")
    lines.append(
        "This is an estimate. To try anyway, give a larger device_memory, as in "
        f"device_memory={smallest.memory.total // 2**30 + 1}GiB."
    )
    return "\n".join(lines)


def count_devices(machine: Machine) -> str:
    """Returns a phrase such as "8 devices" or "2 nodes with 8 devices"."""
    devices = f"{machine.devices} devices" if machine.devices > 1 else f"{machine.devices} device"
    return devices if machine.nodes == 1 else f"{machine.nodes} nodes with {devices}"


def _remedies(search: LayoutSearch) -> Iterator[str]:
    """Yields changes of which each one alone would make the job fit."""
    settings, training = search.settings, search.training
    if changes := _layout_changes(search):
        yield changes
    if settings.train.precision != "bf16":
        in_bf16 = replace(settings, train=replace(settings.train, precision="bf16"))
        if replace(search, settings=in_bf16).can_fit():
            yield "Half precision: train.precision=bf16"
    if training and not training.lora_rank:
        with_lora = replace(search, training=replace(training, lora_rank=_SUGGESTED_LORA_RANK))
        if with_lora.can_fit():
            yield f"LoRA: lora.rank={_SUGGESTED_LORA_RANK}"
        elif length := _length_that_fits(with_lora):
            yield f"LoRA with shorter data: lora.rank={_SUGGESTED_LORA_RANK} data.max_length={length}"
        elif machine := _machine_that_fits(with_lora):
            yield f"LoRA with more devices: lora.rank={_SUGGESTED_LORA_RANK} on {count_devices(machine)}"
    if changes := _quantisation_changes(search):
        yield f"LoRA on a 4-bit base, which changes the model: {changes}"
    if length := _length_that_fits(search):
        yield f"Shorter data: data.max_length={length}"
    if machine := _machine_that_fits(search):
        yield f"More devices: {count_devices(machine)}"


def _quantisation_changes(search: LayoutSearch) -> str | None:
    """Returns the settings of a 4-bit base, if the job fits with one, and LoRA alone fits in no layout."""
    training = search.training
    if not training or search.model.is_quantised:
        return None
    lora = replace(training, lora_rank=training.lora_rank or _SUGGESTED_LORA_RANK)
    if _with_any_layout(replace(search, training=lora)).can_fit():
        return None
    if not replace(search, training=lora, model=replace(search.model, is_quantised=True)).can_fit():
        return None
    return "lora.quantize=nf4" if training.lora_rank else f"lora.rank={lora.lora_rank} lora.quantize=nf4"


def _with_any_layout(search: LayoutSearch) -> LayoutSearch:
    """Returns the search without the user's layout settings."""
    settings = search.settings
    train = replace(settings.train, recompute=None, recompute_layers=None, micro_batch_tokens=None)
    return replace(search, settings=replace(settings, train=train, parallel=ParallelSettings()))


def _layout_changes(search: LayoutSearch) -> str | None:
    """Searches again without the user's layout settings. If a layout then fits, says which of them must change."""
    settings = search.settings
    layout = _with_any_layout(search).best()
    if layout is None:
        return None
    given = {f"train.{name}": value for name, value in vars(settings.train).items()}
    given |= {f"parallel.{name}": value for name, value in vars(settings.parallel).items()}
    chosen = dict.fromkeys(_OPTIONAL_KEYS) | layout.keys()
    changes = [f"{key}={as_typed(value)}" for key, value in chosen.items() if given.get(key) not in (None, value)]
    return f"Other settings than those given: {' '.join(changes)}"


def _length_that_fits(search: LayoutSearch) -> int | None:
    """Returns the largest power of two below the current sequence length at which the job fits."""
    rounded_up = 1 << (search.workload.length - 1).bit_length()
    length = rounded_up // 2
    while length >= _MIN_LENGTH:
        if replace(search, workload=AssumedWorkload.of(length, search.settings)).can_fit():
            return length
        length //= 2
    return None


def _machine_that_fits(search: LayoutSearch) -> Machine | None:
    """Doubles the devices, and then the nodes, until the job fits."""
    machine = search.machine
    while machine.ranks < _MAX_RANKS:
        # More CPU ranks on one node would only share its memory.
        if machine.nodes == 1 and machine.devices < _DEVICES_PER_NODE and not machine.profile.is_host:
            machine = replace(machine, devices=1 << machine.devices.bit_length())
        else:
            machine = replace(machine, nodes=2 * machine.nodes)
        try:
            if replace(search, machine=machine).can_fit():
                return machine
        except UserError:  # The user's parallel sizes do not divide this number of ranks.
            continue
    return None
