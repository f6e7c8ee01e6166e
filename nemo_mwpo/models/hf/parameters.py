"""Lists a transformers model's parameters, and decides which of them LoRA can adapt."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from nemo_mwpo.models.lora.adapter import Parameter

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def parameters_of(model: "PreTrainedModel") -> Iterator[Parameter]:
    """Yields each parameter of ``model``, and marks those that LoRA can adapt."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    # Routers get no adapter. Mamba reads dt_proj and out_proj without calling them, so theirs would have no effect.
    # PEFT also refuses to adapt Mamba's out_proj.
    excluded: tuple[str, ...] = ("router", ".gate", ".dt_proj")
    if model.config.model_type in _MAMBA_TYPES:
        excluded += (".out_proj",)
    for owner, module in model.named_modules(remove_duplicate=False):
        is_conv = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        in_block = bool(re.search(r"\.\d+\.", f".{owner}")) and not owner.endswith(excluded)
        for name, value in module.named_parameters(recurse=False):
            is_experts = value.dim() == 3 and name in ("gate_up_proj", "up_proj", "down_proj")
            is_linear = name == "weight" and (is_conv or isinstance(module, torch.nn.Linear))
            yield Parameter(
                f"{owner}.{name}".removeprefix("."),
                tuple(value.shape),
                is_linear=in_block and (is_linear or is_experts) and uses[id(value)] == 1,
                transposed=is_conv or (is_experts and getattr(module, "is_transposed", False)),
                is_tied=uses[id(value)] > 1,
            )
