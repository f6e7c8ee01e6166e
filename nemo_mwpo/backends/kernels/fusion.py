"""Fuses functions, with torch.compile or a device's own kernels. Each is checked, and runs eagerly if that fails."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from nemo_mwpo.backends.kernels.self_check import agree, passes_check

Result = TypeVar("Result")
_INDUCTOR_OPTIONS = {
    "compile_threads": 1,  # A graph here has a few kernels, which a pool of processes on every rank would only delay.
    "triton.mix_order_reduction": False,  # With it, a graph is compiled again when the rows pass 4,096.
}
_CHECKED_TOKENS = 64
_compiles = False
_device_kernels: dict[Callable[..., Any], "DeviceKernel"] = {}


def start_compiling() -> None:
    """Turns compilation on for this process. Until a backend calls this, every `fusable` function runs eagerly."""
    global _compiles
    _compiles = True


def use_device_kernels(kernels: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    """Gives some `fusable` functions a kernel, which returns their result, or None if it does not take a call."""
    _device_kernels.update({function: DeviceKernel(function, kernel) for function, kernel in kernels.items()})


def compiles_on(device: torch.device) -> bool:
    """Returns whether compilation is turned on and works on ``device``."""
    return _compiles and _has_compiler(device)


@functools.cache
def _has_compiler(device: torch.device) -> bool:
    """Compiles a trivial function, so that a machine without Triton or a C compiler gets only one message."""
    ones = torch.ones(8, device=device)
    doubled = Compiled("compiled kernels", lambda x: x + x).attempt([ones], lambda found: agree(found, 2 * ones))
    return doubled is not None


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Callable[..., object]:
    """Compiles a traced graph with Inductor."""
    from torch import _inductor

    # Kernels are tuned for their first call and cached on disk. Those of a tiny model must not serve a real one.
    magnitude = max(x.numel() for x in inputs if isinstance(x, Tensor)).bit_length() // 4
    config: Any = torch.compiler.config
    with config.patch(cache_key_tag=f"{config.cache_key_tag} {magnitude}"):
        return _inductor.compile(graph, list(inputs), _INDUCTOR_OPTIONS | options)


class Compiled(Generic[Result]):
    """A function under torch.compile, which turns itself off at its first failure. ``what`` names it in the message.

    Only the axes that `mark_dynamic` has marked may vary. A change in any other compiles the function again.

    On two busy cores, compiling takes about a second for each of some ten functions, and 10 to 25 s for flex attention.
    torch keeps the results on disk.
    """

    def __init__(self, what: str, function: Callable[..., Result], options: dict[str, Any] | None = None) -> None:
        self.what = what
        self.options = options or {}
        self.is_on = True
        self.compilations = 0
        # torch limits the compilations of each code object and searches them all on every call, so this gets its own.
        copy = FunctionType(function.__code__.replace(), function.__globals__)
        self._function = torch.compile(copy, backend=self._compile, fullgraph=True, dynamic=False)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        self.compilations += 1
        return compile_graph(graph, inputs, self.options)

    def attempt(self, arguments: Sequence[object], is_right: Callable[[Result], bool]) -> Result | None:
        """Calls the compiled function, and checks the result with ``is_right`` if this call compiled new code.

        On any failure it returns None and clears ``is_on``.
        """
        results = []
        compilations_before = self.compilations

        def run() -> bool:
            results.append(self._function(*arguments))
            if not self.compilations:
                raise RuntimeError("torch.compile is turned off")
            return self.compilations == compilations_before or is_right(results[0])

        if passes_check(self.what, run):
            return results[0]
        self.is_on = False
        return None


class DeviceKernel:
    """A device's own kernel for a `fusable` function. It is checked once for each kind of call."""

    def __init__(self, function: Callable[..., Any], kernel: Callable[..., Any]) -> None:
        self.plain = inspect.unwrap(function)
        self.kernel = kernel
        self._is_right: dict[Hashable, bool] = {}

    def attempt(self, arguments: Sequence[Any], signature: Hashable) -> Any:
        """Returns the kernel's result, or None if it does not take these arguments or has failed its check."""
        if signature not in self._is_right:
            self._is_right[signature] = passes_check(self.plain.__name__, lambda: self._matches_plain(arguments))
        return self.kernel(*arguments) if self._is_right[signature] else None

    def _matches_plain(self, arguments: Sequence[Any]) -> bool:
        """Compares on random values, since the first call's may hide a fault: padding has no gradient, for example."""
        generator = torch.Generator().manual_seed(0)

        def random_like(tensor: Tensor) -> Tensor:
            shape = (_CHECKED_TOKENS, *tensor.shape[1:]) if tensor.dim() > 1 else tensor.shape
            return (4 * torch.rand(shape, generator=generator) - 2).to(tensor)

        random = [random_like(x) if isinstance(x, Tensor) else x for x in arguments]
        found = self.kernel(*random)
        return found is None or agree(found, self.plain(*random))


def mark_dynamic(tensor: Tensor, axes: int = 1) -> Tensor:
    """Tells torch.compile that the first ``axes`` axes of ``tensor`` vary in size, and returns the tensor.

    It must not be a view, since torch would specialise on the sizes of the view's base.
    """
    for axis in range(min(axes, tensor.dim())):
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def fusable(plain: Callable[..., Result], axes: int = 1) -> Callable[..., Result]:
    """Decorates a function so that it runs compiled, or as a `DeviceKernel`, where that works, and eagerly otherwise.

    The function must change no argument and need no gradient, and its first argument must be a tensor. It is compiled
    once for each combination of dtypes, sizes and other arguments, but for any size of the tensors' first ``axes``.
    """
    variants: dict[Hashable, Compiled[Result]] = {}

    @functools.wraps(plain)
    def call(*arguments: Any) -> Result:
        kernel = _device_kernels.get(call)
        # A size of 0 or 1 would be compiled as a special case.
        if not (kernel or compiles_on(arguments[0].device)) or min(arguments[0].shape[:axes]) < 2:
            return plain(*arguments)
        signature = tuple((x.dtype, x.shape[axes:]) if isinstance(x, Tensor) else x for x in arguments)
        result = kernel.attempt(arguments, signature) if kernel else run_compiled(arguments, signature)
        return plain(*arguments) if result is None else result

    def run_compiled(arguments: Sequence[Any], signature: Hashable) -> Result | None:
        compiled = variants.get(signature)
        if compiled is None:
            # With a flat index over two dynamic axes, a kernel would divide by the width for every element.
            compiled = variants[signature] = Compiled(plain.__name__, plain, {"triton.prefer_nd_tiling": axes > 1})
        if not compiled.is_on:
            return None
        marked = [mark_dynamic(x.detach(), axes) if isinstance(x, Tensor) else x for x in arguments]
        with torch.no_grad():
            return compiled.attempt(marked, lambda found: agree(found, plain(*marked)))

    return call


def fusable_in_tiles(plain: Callable[..., Result]) -> Callable[..., Result]:
    """Applies `fusable` to a function of matrix tiles, whose height and width both vary."""
    return fusable(plain, axes=2)
