"""All-reduces on the device, over any process groups. A group of one rank costs nothing."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def all_reduce(tensor: Tensor, group: Group, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
    """All-reduces ``tensor`` in place over the process group, and returns it."""
    if group is not None and group.size() > 1:
        dist.all_reduce(tensor, op=op, group=group)
    return tensor


def global_max(value: int, device: torch.device, groups: Iterable[Group]) -> int:
    largest = torch.tensor([value], dtype=torch.int64, device=device)
    for group in groups:
        all_reduce(largest, group, torch.distributed.ReduceOp.MAX)
    return int(largest)
