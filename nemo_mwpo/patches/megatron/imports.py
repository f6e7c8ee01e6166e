"""Keeps Megatron-Core 0.16 to 0.21 from importing large libraries for parts of it that `train` does not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def light_imports() -> Iterator[None]:
    """Saves over a second when Megatron is imported within the block.

    Its own layers wrap small functions in ``torch.compile``, which imports Inductor, and its inference engine imports
    wandb if that is installed. Those functions stay uncompiled for the life of the process.
    """
    real_compile = torch.compile

    def compile_unless_megatrons(function: Any = None, **options: Any) -> Any:
        is_megatrons = getattr(function, "__module__", "").startswith("megatron.")
        return function if is_megatrons else real_compile(function, **options)

    modules: dict[str, Any] = sys.modules
    modules.setdefault("wandb", None)  # None makes its import fail.
    torch.compile = compile_unless_megatrons  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.compile = real_compile
        if modules["wandb"] is None:
            del modules["wandb"]
