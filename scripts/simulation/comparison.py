"""Sets the planner's estimates beside what simulated ranks have counted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nemo_mwpo.engine.layout.estimates import traffic
from nemo_mwpo.engine.layout.estimates.timing import executed_flops
from nemo_mwpo.engine.layout.estimates.weights import WeightMemory
from nemo_mwpo.engine.layout.layout import Layout
from scripts.simulation.rank import STEP
from scripts.simulation.trace import Phase, Trace

TOLERANCE = 0.1
_NEGLIGIBLE = 0.002  # of a rank's bytes, such as the metrics' all-reduce
# The planner's names for Megatron's groups
_GROUPS = {
    "TENSOR_MODEL_PARALLEL_GROUP": "tensor",
    "CONTEXT_PARALLEL_GROUP": "context",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pipeline",
    "EXPERT_MODEL_PARALLEL_GROUP": "expert",
    "EXPERT_TENSOR_PARALLEL_GROUP": "expert tensor",
    "EXPERT_DATA_PARALLEL_GROUP": "expert data",
    "DATA_PARALLEL_GROUP_WITH_CP": "data",
    "EMBEDDING_GROUP": "embedding",
}


class Figure(NamedTuple):
    """The most of something on any rank."""

    name: str
    planned: float
    simulated: float

    @property
    def error(self) -> float:
        return self.planned / self.simulated - 1 if self.simulated else float("inf")


def figures(layout: Layout, traces: Mapping[int, Trace]) -> Iterator[Figure]:
    """Yields the job's peak memory, and a step's FLOPs and bytes in each group."""
    setup, steps = layout.setup, [trace[STEP] for trace in traces.values()]
    peak = max(phase.peak_memory for trace in traces.values() for phase in trace.values())
    yield Figure("GiB in tensors", layout.memory.in_tensors / 2**30, peak / 2**30)

    flops = max(sum(executed_flops(setup, stage, layout.training)) for stage in setup.stages(layout.model))
    yield Figure("TFLOP", flops / 1e12, max(step.flops.total() for step in steps) / 1e12)

    planned: Counter[str] = Counter()
    for bytes_of_a_stage in _planned_bytes(layout):
        planned |= bytes_of_a_stage
    simulated: Counter[str] = Counter()
    for step in steps:
        simulated |= _simulated_bytes(step)
    for group, size in (planned | simulated).most_common():
        if size > _NEGLIGIBLE * simulated.total():
            yield Figure(f"GB in the {group} group", planned[group] / 1e9, simulated[group] / 1e9)


def communicators(layout: Layout, traces: Mapping[int, Trace]) -> Figure:
    """The planner's number is an upper bound, for its headroom."""
    used = (set().union(*(phase.communicators() for phase in trace.values())) for trace in traces.values())
    return Figure("communicators", traffic.communicators(layout.setup, layout.model), max(map(len, used)))


def late_communicators(trace: Trace) -> set[str]:
    """Returns the groups that are first used after the dry run, when NCCL may find no memory for them."""
    early = trace["start-up"].communicators() | trace["dry run"].communicators()
    return {group for phase in trace.values() for group, _ in phase.communicators() - early}


def _planned_bytes(layout: Layout) -> Iterator[Counter[str]]:
    setup = layout.setup
    assert layout.training
    for stage in setup.stages(layout.model):
        weights = WeightMemory(stage, setup.split, setup.itemsize)
        sizes: Counter[str] = Counter()
        for transfer in traffic.activation_transfers(setup, stage, layout.training):
            sizes[transfer.group.name] += round(transfer.bytes)
        for transfer in traffic.gradient_transfers(setup, weights, layout.training):
            sizes[transfer.group.name] += round(transfer.bytes)
        yield sizes


def _simulated_bytes(step: Phase) -> Counter[str]:
    """Counts as the planner does: an all-reduce twice, and a message at its sender."""
    sizes: Counter[str] = Counter()
    for call in step.collectives:
        # With two interleaved stages, Megatron sends half of the messages in the default group.
        group = "pipeline" if call.is_message else _GROUPS.get(call.group, call.group)
        sizes[group] += call.bytes * {"all-reduce": 2, "receive": 0}.get(call.kind, 1)
    return sizes
