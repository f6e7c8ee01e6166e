"""Estimates the time of a step: FLOPs over the device's rate, bytes over their link's, and the pipeline's bubble.

benchmarks/step_time.py compares it with a CPU's. In the formulas, 4 is the size of a float32.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from nemo_mwpo.engine.layout.estimates import traffic
from nemo_mwpo.engine.layout.estimates.activations import Activations
from nemo_mwpo.engine.layout.estimates.flops import Flops, matmul_passes
from nemo_mwpo.engine.layout.estimates.setup import Setup, Training
from nemo_mwpo.engine.layout.estimates.stages import Stage
from nemo_mwpo.engine.layout.estimates.weights import WeightMemory
from nemo_mwpo.models.sizes import ModelSize

COMPUTE, ALL_TO_ALL = "compute", "all-to-all"
_OVERLAP_COST = 0.1  # of a collective's time, if it runs beside computation, from which it takes multiprocessors
_UPDATE_BYTES = 48  # read or written for each parameter by the norm, the clipping, AdamW and the copy to the model
_EXPERT_LAYER_LAUNCHES = 2.5  # times a dense layer's


@dataclass(frozen=True)
class StepTime:
    """The seconds of a step, by what the slowest rank does or waits for."""

    parts: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        shares = ((name, seconds / self.total) for name, seconds in Counter(self.parts).most_common())
        return f"{self.total:.3g} s ({', '.join(f'{name} {share:.0%}' for name, share in shares if share >= 0.005)})"


def step_time(setup: Setup, model: ModelSize, training: Training | None) -> StepTime:
    """Returns the time of a training step or, without ``training``, of scoring a step's pairs."""
    stages = setup.stages(model)
    passes = [_passes_time(setup, stage, training) for stage in stages]
    times = []
    for stage, own in zip(stages, passes, strict=True):  # Any may be the slowest, for which the others then wait.
        others = [other for other in passes if other is not own] or [own]
        parts = own.parts | {"pipeline bubble": _bubble_seconds(setup, fmean(other.total for other in others))}
        times.append(StepTime(parts | (_update_time(setup, stage, training, own).parts if training else {})))
    return max(times, key=lambda time: time.total)


def _passes_time(setup: Setup, stage: Stage, training: Training | None) -> StepTime:
    """Returns the time of a stage's forward and backward passes, with their collectives."""
    machine = setup.machine
    weights = WeightMemory(stage, setup.split, setup.itemsize)
    compute = _compute_seconds(setup, weights, training)
    parts: dict[str, float] = defaultdict(float, {COMPUTE: compute})
    for transfer in traffic.activation_transfers(setup, stage, training):
        seconds = transfer.seconds(machine)
        if transfer.group.name == "expert":
            parts[ALL_TO_ALL] += seconds * setup.expert_imbalance(stage.model)
        elif transfer.pattern == traffic.MESSAGE:
            parts["pipeline messages"] += _overlapped(setup, seconds, compute) if setup.split.chunks > 1 else seconds
        else:
            parts[f"{transfer.group.name} collectives"] += seconds
    for transfer in traffic.shard_transfers(setup, weights, training):
        parts["FSDP collectives"] += _overlapped(setup, transfer.seconds(machine), compute)
    # The host runs ahead of an accelerator, except where it waits for the experts' token counts.
    launches = _launch_seconds(setup, stage, training)
    parts["launches"] = launches if machine.profile.is_host else max(0, launches - sum(parts.values()))
    return StepTime(dict(parts))


def _bubble_seconds(setup: Setup, of_another_stage: float) -> float:
    """Returns the time in which the longest micro-batch passes through one chunk of each other stage."""
    split, batches = setup.split, setup.batches
    longest = min(1, max(batches.usual_longest / batches.work.tokens, 1 / batches.number))
    return (split.pipeline - 1) / split.chunks * longest * of_another_stage


def _update_time(setup: Setup, stage: Stage, training: Training, passes: StepTime) -> StepTime:
    """Returns the time of what comes once a step: the gradients' reduction, AdamW and the weights' all-gather."""
    machine, split = setup.machine, setup.split
    weights = WeightMemory(stage, split, setup.itemsize)
    seconds = sum(transfer.seconds(machine) for transfer in traffic.gradient_transfers(setup, weights, training))
    # Megatron's DDP overlaps them with the first forward and the last backward pass of a native model.
    computing = 0 if stage.model.is_shardable else passes.parts[COMPUTE] / setup.batches.number

    dense, experts = weights.trained(training.lora_rank)
    is_sharded = setup.trains_shards(stage.model, training)
    updated = dense / split.shards if is_sharded else setup.optimizer_share(dense, experts)
    update = _UPDATE_BYTES * updated / machine.rates.memory_bandwidth / machine.rates.bandwidth_efficiency
    return StepTime({"gradients": _overlapped(setup, seconds, computing), "update": update})


def _overlapped(setup: Setup, seconds: float, computing: float) -> float:
    """Returns what collectives add beside ``computing`` seconds of work. On a CPU, they take its cores."""
    return seconds if setup.machine.profile.is_host else max(_OVERLAP_COST * seconds, seconds - computing)


def executed_flops(setup: Setup, stage: Stage, training: Training | None) -> Flops:
    """Returns the FLOPs of a step on one rank, with even experts. They include what is recomputed."""
    split, model = setup.split, stage.model
    work = setup.batches.work
    forward = Flops.of(stage.total, model.embedding_parameters if stage.has_head else 0, work)
    if stage.has_head and not split.sequence:
        forward = forward._replace(dense=forward.dense - 2 * model.pruned * max(0, work.tokens - work.scored))
    matmuls = attention = head = 1.0
    if training:
        again = stage.recomputed_share(setup.recomputed)
        head = matmul_passes(not training.lora_rank)
        matmuls, attention = head + again, 3 + again
        if not training.lora_rank:  # The head recomputes the logits that it has no room to keep.
            logits = setup.itemsize * forward.head / 2 / model.hidden_size / setup.batches.number
            kept = setup.machine.profile.kept_logits * split.tensor * split.context
            head += max(0, 1 - kept / logits) if logits else 0
    factors = (matmuls, matmuls, attention, head)
    return Flops(*(x * factor / split.tensor / split.context for x, factor in zip(forward, factors, strict=True)))


def _compute_seconds(setup: Setup, weights: WeightMemory, training: Training | None) -> float:
    rates, stage = setup.machine.rates, weights.stage
    flops = executed_flops(setup, stage, training)
    matmuls = flops.dense + flops.experts * setup.expert_imbalance(stage.model) + flops.head
    arithmetic = (matmuls / rates.matmul_efficiency + flops.attention / rates.attention_efficiency) / rates.flops
    return arithmetic + _memory_bytes(setup, weights, training) / rates.memory_bandwidth / rates.bandwidth_efficiency


def _memory_bytes(setup: Setup, weights: WeightMemory, training: Training | None) -> float:
    """Returns the bytes that a step's element-wise work moves, and its passes over the weights and gradients."""
    rates, split, stage, work = setup.machine.rates, setup.split, weights.stage, setup.batches.work
    passes = _passes(setup, stage, training)
    moved = passes * rates.activation_passes * Activations(setup).per_token(stage.total) * work.tokens
    if stage.has_head:
        moved += passes * rates.logit_bytes * work.scored * stage.model.vocabulary / split.tensor / split.context
    each_micro_batch = 2 * passes * weights.size()
    if training:  # A gradient is added to a float32 sum, which is zeroed once a step.
        dense, experts = weights.trained(training.lora_rank)
        temporary = experts + (dense if setup.machine.profile.is_host else 0)
        each_micro_batch += 2 * 4 * (dense + experts) + 2 * setup.itemsize * temporary
        moved += 4 * (dense + experts)
    return moved + setup.rounded(setup.batches.number) * each_micro_batch


def _passes(setup: Setup, stage: Stage, training: Training | None) -> float:
    """Returns the work on a micro-batch, if a forward and a backward pass together count 1."""
    return 1 + stage.recomputed_share(setup.recomputed) / 3 if training else 1 / 3


def _launch_seconds(setup: Setup, stage: Stage, training: Training | None) -> float:
    layers = len(stage.layers) * (_EXPERT_LAYER_LAUNCHES if stage.total.dispatched else 1)
    launches = setup.rounded(setup.batches.number) * layers * _passes(setup, stage, training)
    return launches * setup.machine.rates.layer_seconds
