"""Checks that simulated ranks make the same collectives, in an order in which NCCL would not deadlock."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scripts.simulation.trace import Collective, Trace


def disagreements(traces: Mapping[int, Trace]) -> list[str]:
    """Returns what differs between the ranks. Ranks that were not simulated are taken to keep up."""
    calls = {rank: [x for phase in trace.values() for x in phase.collectives] for rank, trace in traces.items()}
    return _unmatched_messages(calls) + _stuck_ranks(calls)


def _unmatched_messages(calls: Mapping[int, Sequence[Collective]]) -> list[str]:
    """Compares the sizes that one rank sends to another with those that the other expects."""
    sizes: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(lambda: {"send": [], "receive": []})
    for own in calls.values():
        for call in own:
            if call.is_message and all(rank in calls for rank in call.ranks):
                sizes[call.ranks][call.kind].append(call.bytes)
    return [
        f"Rank {sender} sends other messages than rank {receiver} receives."
        for (sender, receiver), ends in sizes.items()
        if ends["send"] != ends["receive"]
    ]


def _stuck_ranks(calls: Mapping[int, Sequence[Collective]]) -> list[str]:
    """Replays the collectives as if each blocked until its whole group had reached the same one."""
    queues = {rank: deque(_as_matched(x) for x in own if not x.is_message) for rank, own in calls.items()}

    def members(call: Collective) -> list[deque[Collective]]:
        return [queues[rank] for rank in call.ranks if rank in queues]

    while any(queues.values()):
        waiting = (queue[0] for queue in queues.values() if queue)
        ready = next((x for x in waiting if all(queue and queue[0] == x for queue in members(x))), None)
        if ready is None:
            return [f"Rank {rank} waits for ever in {queue[0]}." for rank, queue in queues.items() if queue]
        for queue in members(ready):
            queue.popleft()
    return []


def _as_matched(call: Collective) -> Collective:
    """Leaves out a size that depends on the other ranks' tokens, which a simulated rank does not know."""
    return replace(call, bytes=0) if call.kind == "all-to-all" or call.group.startswith("EXPERT_TENSOR_P") else call
