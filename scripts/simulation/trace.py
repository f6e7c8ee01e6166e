"""What a simulated rank has done."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Collective:
    """One call of a collective, or one message between two ranks."""

    kind: str  # all-reduce, all-gather, reduce-scatter, all-to-all, broadcast, barrier, send or receive
    group: str  # Megatron's name for it
    ranks: tuple[int, ...]  # the group's, or the sender and the receiver
    bytes: int  # of the larger of its input and its output

    @property
    def is_message(self) -> bool:
        return self.kind in ("send", "receive")


@dataclass
class Phase:
    """A part of a job, such as its start-up or one step."""

    collectives: list[Collective] = field(default_factory=list)
    flops: Counter[str] = field(default_factory=Counter)  # of "matmul" and of "attention"
    kernels: int = 0
    waits: Counter[str] = field(default_factory=Counter)  # the host's, for the device, by the function that waited
    peak_memory: int = 0  # the bytes in the device's tensors

    def communicators(self) -> set[tuple[str, tuple[int, ...]]]:
        """Returns the groups that were used. NCCL opens a communicator for each at its first use."""
        return {(x.group, tuple(sorted(x.ranks))) for x in self.collectives}


Trace = dict[str, Phase]  # by name, in order
