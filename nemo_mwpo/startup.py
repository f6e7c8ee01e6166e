"""Sets up a command's process, and speeds up the import of large libraries."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def prepare_process() -> None:
    """Adjusts warnings, the environment and standard output. Call this before importing torch."""
    # Megatron-Core's dependencies install pynvml, which makes importing torch complain.
    warnings.filterwarnings("ignore", "The pynvml package is deprecated")
    # A device's extension that cannot load would break `import torch`. A backend imports its own, and says why not.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    # Huge pages for large tensors in host memory: filling new ones, and exiting, then take far fewer page faults.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():  # torch warns if the kernel has none.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a cluster whose locale is ASCII


@contextmanager
def gc_frozen() -> Iterator[None]:
    """Pauses garbage collection in the block, and exempts all existing objects from it afterwards.

    This is for imports, whose many objects live until the process ends.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(_unfreeze_for_triton)
        gc.enable()


def _unfreeze_for_triton() -> None:
    """Keeps Triton from listing its frozen objects as leaks. Collecting them all adds over a second to the exit."""
    if "triton" in sys.modules:
        gc.unfreeze()
