"""Checks our calls of flash-linear-attention against the plain scan, without a GPU, in Triton's interpreter.

It needs the packages fla-core and triton. The interpreter has no bf16, so this runs in float32.
"""

import os
import sys
from importlib import import_module

import torch

from nemo_mwpo.backends.cuda_scan import fla_scan
from nemo_mwpo.backends.kernels.recurrence.scan_check import ScanSpec, matches_chunked


class _Index(int):
    """A loop's variable, which is a tensor in a compiled kernel and a plain number in the interpreter."""

    def to(self, dtype: object) -> "_Index":
        return self


def interpret_kernels() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    autotuner = import_module("triton.runtime.autotuner").Autotuner
    build = autotuner.__init__

    def with_one_config(self: object, kernel: object, names: object, configs: list, *more: object, **options: object):
        build(self, kernel, names, configs[:1], *more, **options)  # Choosing among several needs a GPU.

    autotuner.__init__ = with_one_config
    import_module("fla.ops")
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops.common"):
            module.range = lambda *bounds: map(_Index, range(*bounds))


def main() -> None:
    interpret_kernels()
    results = []
    for name, is_delta in (("Mamba-2", False), ("gated delta rule", True)):
        spec = ScanSpec(torch.device("cpu"), torch.float32, keys=(1, 32), values=(2, 16), is_delta=is_delta)
        results.append(matches_chunked(fla_scan, spec))
        print("pass" if results[-1] else "FAIL", name)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
