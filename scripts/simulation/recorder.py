"""Records the operations on the simulated device: their FLOPs, memory, collectives and waits."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # It gives collectives their kernels for meta tensors.
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from scripts.simulation import meta_kernels
from scripts.simulation.trace import Collective, Phase, Trace
from scripts.simulation.values import Values, on_device

_aten = torch.ops.aten
_ALLOCATION = 512  # torch's caching allocator rounds up to this many bytes.
# By the start of an operator's name, without its underscores
_COLLECTIVES = {
    **{"allreduce": "all-reduce", "allgather": "all-gather", "reducescatter": "reduce-scatter"},
    **{"alltoall": "all-to-all", "broadcast": "broadcast", "barrier": "barrier", "send": "send", "recv": "receive"},
}


class Recorder(TorchDispatchMode):
    """Within this mode, each operation is added to the last phase of `trace`."""

    def __init__(self) -> None:
        super().__init__()
        self.trace: Trace = {}
        self.memory = 0
        self._values = Values()
        self._storages = WeakIdKeyDictionary()
        self._is_fused = False
        self.begin("start-up")

    def begin(self, name: str) -> None:
        self.phase = self.trace[name] = Phase(peak_memory=self.memory)

    def wait(self) -> None:
        """Records that the host waits for the device, with the innermost function that is not torch's or our own."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(x for x in frames if x.f_globals["__name__"].startswith(("nemo_mwpo.", "megatron.")))
        self.phase.waits[f"{caller.f_globals['__name__']}.{caller.f_code.co_name}"] += 1

    @contextmanager
    def fused(self) -> Iterator[None]:
        """Counts the block as one kernel, whose temporaries take no memory."""
        self._is_fused = True
        try:
            yield
        finally:
            self._is_fused = False

    def count_kernel(self) -> None:
        if not self._is_fused:
            self.phase.kernels += 1
            self.phase.peak_memory = max(self.phase.peak_memory, self.memory)

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, arguments: Any = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        options = options or {}
        if operator.is_view:
            return operator(*arguments, **options)
        if operator.namespace == "c10d":
            self._record_collective(operator, arguments)
            if "coalesced" in operator.__name__:  # These have no kernel for meta tensors.
                arguments = tree_map_only(Tensor, lambda tensor: torch.empty(0), arguments)
            return operator(*arguments, **options)
        if read := self._read_by_host(operator, arguments, options):
            self.wait()
            return read()
        result = meta_kernels.run(operator, arguments, options)
        outputs = on_device(result)
        if outputs:
            self._values.follow(operator, arguments, options, result)
            for tensor in outputs:
                self._allocate(tensor.untyped_storage())
            self._count_flops(operator, arguments)
            self.count_kernel()
            if _is_blocking_upload(operator, arguments, options):
                self.wait()
        return result

    def _read_by_host(
        self, operator: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any]
    ) -> Callable[[], object] | None:
        """If the operation copies from the device to the host, returns a function that does so."""
        if operator is _aten.copy_.default and arguments[0].is_cpu and arguments[1].is_meta:
            return lambda: arguments[0].copy_(self._values.of(arguments[1]))
        is_download = operator is _aten._to_copy.default and str(options.get("device")) == "cpu"
        if (is_download or operator is _aten._local_scalar_dense.default) and arguments[0].is_meta:
            return lambda: operator(self._values.of(arguments[0]), **options)
        return None

    def _allocate(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages[storage] = size = -(-storage.nbytes() // _ALLOCATION) * _ALLOCATION
            self.memory += size
            weakref.finalize(storage, self._free, size)

    def _free(self, size: int) -> None:
        self.memory -= size

    def _count_flops(self, operator: OpOverload, arguments: Sequence[Any]) -> None:
        kind = operator.overloadpacket
        if kind in (_aten.mm, _aten.bmm, _aten._grouped_mm, _aten.addmm, _aten.addmm_):
            left, right = arguments[1:3] if kind in (_aten.addmm, _aten.addmm_) else arguments[:2]
            self.phase.flops["matmul"] += 2 * left.numel() * right.size(-1)
        elif kind is _aten._flash_attention_forward:
            self.phase.flops["attention"] += self._attention_flops(arguments[0], *arguments[3:5])
        elif kind is _aten._flash_attention_backward:  # As MFU counts it, without the scores that are recomputed
            self.phase.flops["attention"] += 2 * self._attention_flops(arguments[1], *arguments[6:8])

    def _attention_flops(self, query: Tensor, query_starts: Tensor, key_starts: Tensor) -> int:
        queries, keys = (self._values.of(starts).diff().long() for starts in (query_starts, key_starts))
        pairs = queries * keys - queries * (queries - 1) // 2
        return 4 * int(pairs.sum()) * query.size(1) * query.size(2)

    def _record_collective(self, operator: OpOverload, arguments: Sequence[Any]) -> None:
        name = operator.__name__.replace("_", "")
        kind = next(kind for start, kind in _COLLECTIVES.items() if name.startswith(start))
        place = next(place for place, argument in enumerate(arguments) if isinstance(argument, torch.ScriptObject))
        group = dist.ProcessGroup.unbox(arguments[place])
        tensors = [on_device(argument) for argument in arguments[:place]]  # The outputs come first.
        ranks = tuple(dist.get_process_group_ranks(group))
        if kind == "all-gather" and len(tensors[0]) == len(tensors[1]):
            for output, own in zip(*tensors, strict=True):
                self._values.receive(output, own)
        elif kind == "all-gather":  # into a list
            for output in tensors[0]:
                self._values.receive(output, tensors[1][0])
        elif kind == "all-to-all":
            self._values.receive(tensors[0][0], tensors[1][0].tensor_split(len(ranks))[group.rank()])
        elif kind in ("send", "receive"):
            ends = dist.get_rank(), ranks[arguments[place + 1]]
            ranks = ends if kind == "send" else ends[::-1]
        if len(ranks) > 1:
            size = max(sum(tensor.nbytes for tensor in side) for side in tensors)
            self.phase.collectives.append(Collective(kind, group.group_desc, ranks, size))


def _is_blocking_upload(operator: OpOverload, arguments: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if operator is _aten._to_copy.default:
        return arguments[0].is_cpu and not options.get("non_blocking")
    return operator is _aten.copy_.default and arguments[1].is_cpu and not any(arguments[2:])
