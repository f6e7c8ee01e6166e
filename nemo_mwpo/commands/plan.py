"""``nemo-mwpo plan``: lists the layouts in which a training run fits in memory, with their time, best first."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, redirect_stdout

from nemo_mwpo.config.compose import Keys, parser_for, read_settings
from nemo_mwpo.config.overrides import as_typed, key_of
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import aligned, say
from nemo_mwpo.engine.input_loading import open_models, read_data
from nemo_mwpo.engine.layout.advice import count_devices, why_nothing_fits
from nemo_mwpo.engine.layout.choice import as_arguments, describe_layout, layout_search
from nemo_mwpo.engine.layout.estimates.memory import gib
from nemo_mwpo.engine.layout.estimates.setup import Machine
from nemo_mwpo.engine.layout.estimates.storage import decimal_size
from nemo_mwpo.engine.layout.estimates.workload import ASSUMED_PAIRS, AssumedWorkload
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.machine import planned_machine
from nemo_mwpo.engine.layout.search import LayoutSearch
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

_KEYS: Keys = {"nodes": (1, "The nodes to plan for, each with `devices`")}
_LAYOUTS_SHOWN = 10


def main(arguments: list[str]) -> None:
    description = (
        "List the layouts in which `train` fits, best first, with their estimated time and memory. It needs no "
        "weights. It plans for this machine, unless device or device_memory describes an accelerator."
    )
    parser = parser_for("plan", description, _KEYS)
    parser.add_argument("--json", action="store_true", help="print each layout's settings and estimates as JSON")
    options = parser.parse_intermixed_args(arguments)
    overrides = [text for text in options.overrides if key_of(text) != "nodes"]
    settings = read_settings(overrides)
    nodes = _parse_nodes([text for text in options.overrides if key_of(text) == "nodes"])
    if not settings.model.name:
        raise UserError("Planning needs model.name, or a recipe.")
    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        search = planned_search(settings, _describe_machine(settings, nodes))
        layouts = search.fitting()
        if not layouts:
            say(why_nothing_fits(search))
        elif not options.json:
            lines = [_format_table(search, layouts), "", "With the first:", *_describe_job(search, layouts[0])]
            command = _train_command(search, layouts[0], overrides)
            say("\n".join(["", *lines, "", f"To train with the first:\n  {command}"]))
    if options.json:
        print(json.dumps({"layouts": [_as_json(search, layout) for layout in layouts]}))


def _parse_nodes(arguments: Sequence[str]) -> int:
    """Returns the number that the ``nodes=N`` arguments agree on, or 1 if there are none."""
    count, *others = {text.partition("=")[2] for text in arguments} or {"1"}
    if others or not count.isdecimal() or not int(count):
        raise UserError(f"{' '.join(arguments)} must give one whole number, of at least 1.")
    return int(count)


def _describe_machine(settings: Settings, nodes: int) -> Machine:
    """Prints and returns the machine to plan for."""
    machine = planned_machine(settings, nodes)
    rates, precision = machine.rates, settings.train.precision
    kind = "CPU ranks" if machine.profile.is_host else "accelerators"
    say(f"Planning for {count_devices(machine)} of {gib(machine.memory)} ({kind}), in {precision}")
    say(
        f"Times are estimates, for a peak of {rates.flops / 1e12:.4g} TFLOP/s, with {rates.link_bandwidth / 1e9:.3g} "
        f"GB/s in a node and {rates.network_bandwidth / 1e9:.3g} GB/s between nodes."
        + ("" if rates.is_known else " That is a guess: give device, as in device=h100, or device_rates.")
    )
    return machine


def planned_search(settings: Settings, machine: Machine) -> LayoutSearch:
    """Reads the models' configs and any training data, and returns the input of the layout search."""
    model, reference = open_models(settings, saved={})
    needs = settings.make_method().needs
    data = read_data(model, settings.data, model.positions, needs)[1] if settings.data.train else {}
    for split, pairs in data.items():
        say(f"{split.capitalize()} data: {pairs.require_pairs().account()}.")
    search = layout_search(settings, machine, model, reference, data, trains=True)
    if isinstance(search.workload, AssumedWorkload):
        assumed = "pairs" if settings.train.max_steps else f"{ASSUMED_PAIRS:,} pairs"
        say(
            f"Without data.train, this assumes {assumed} with {search.workload.length:,} tokens in a prompt and one "
            "response, half of them the prompt's. data.max_length sets another length."
        )
    return search


def _as_json(search: LayoutSearch, layout: Layout) -> Json:
    return {
        "settings": layout.keys(),
        "memory": layout.memory.total,
        "step_seconds": layout.step.total,
        "hours": search.job_seconds(layout) / 3600,
        "checkpoint_bytes": layout.storage.checkpoint,
    }


def _describe_job(search: LayoutSearch, layout: Layout) -> Iterator[str]:
    """Yields lines with all that the job is estimated to need."""
    machine, storage, steps = search.machine, layout.storage, search.workload.steps
    yield from describe_layout(search, layout)
    hours = search.job_seconds(layout) / 3600
    yield (
        f"Estimated time of {steps:,} steps and the reference's scoring: {_hours(hours)} hours, or "
        f"{_hours(hours * machine.ranks)} device-hours. Start-up, validations and the export come on top."
    )
    yield (
        f"Estimated disk: up to {decimal_size(storage.most_on_disk(search.settings.train, steps))}, with "
        f"{decimal_size(storage.checkpoint)} for each checkpoint and {decimal_size(storage.export)} for the export"
    )
    on_a_node = machine.devices * layout.memory.total if machine.profile.is_host else storage.on_a_node(machine)
    yield f"Estimated host memory: {gib(on_a_node)} on each node"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}"


def _format_table(search: LayoutSearch, layouts: Sequence[Layout]) -> str:
    """Returns a table of the best layouts: their settings, time and peak memory."""
    shown = layouts[:_LAYOUTS_SHOWN]
    keys = sorted({key for layout in shown for key in layout.keys()} - {"devices"})  # noqa: SIM118
    rows = [[*(key.partition(".")[2] for key in keys), "s/step", "hours", "GiB", "fullest in"]]
    for layout in shown:
        settings, memory = layout.keys(), layout.memory
        figures = f"{layout.step.total:.3g}", _hours(search.job_seconds(layout) / 3600), f"{memory.total / 2**30:.1f}"
        rows.append([*(as_typed(settings[key]) if key in settings else "" for key in keys), *figures, memory.phase])
    lines = aligned(rows)
    if len(layouts) > _LAYOUTS_SHOWN:
        lines.append(f"and {len(layouts) - _LAYOUTS_SHOWN} more, which --json lists")
    return "\n".join(lines)


def _train_command(search: LayoutSearch, layout: Layout, overrides: Sequence[str]) -> str:
    """Returns the shell command that trains with ``layout`` and the user's other overrides."""
    machine, keys = search.machine, layout.keys()
    launcher = f"srun --nodes={machine.nodes} --ntasks-per-node={machine.devices} " if machine.nodes > 1 else ""
    given = [text for text in overrides if key_of(text) not in keys]
    if not search.settings.data.train:
        given.append("data.train=FILE")
    return f"{launcher}nemo-mwpo train {shlex.join(given)} {as_arguments(keys)}"
