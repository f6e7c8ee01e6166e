"""Runs transformers' ``generate`` on one batch, whatever the model's own ``generation_config`` says."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Prompts = Sequence[Sequence[int] | np.ndarray]
_PAD_ID = 0  # Any token will do, since the attention mask hides it.


def generate_greedily(
    model: "PreTrainedModel",
    prompts: Prompts,
    max_new_tokens: int,
    stop_ids: Collection[int],
    stopping_criteria: Sequence[Callable[..., Tensor]] = (),
) -> list[list[int]]:
    """Returns the new tokens after each prompt. All rows are equally long: padding follows a row's stop token."""
    width = max(len(prompt) for prompt in prompts)
    return run_generate(model, prompts, width, max_new_tokens, stop_ids, stopping_criteria)[:, width:].tolist()


def run_generate(
    model: "PreTrainedModel",
    prompts: Prompts,
    width: int,
    max_new_tokens: int,
    stop_ids: Collection[int],
    stopping_criteria: Sequence[Callable[..., Tensor]] = (),
    **options: object,
) -> Any:
    """Returns what ``generate`` does with ``options``, when it takes the highest score at each step.

    The prompts are padded on the left to ``width``, so the model must ignore masked tokens unless none needs padding.
    This replaces the model's ``generation_config``.
    """
    from transformers import GenerationConfig, StoppingCriteriaList

    input_ids = torch.full((len(prompts), width), _PAD_ID)
    attention_mask = torch.zeros_like(input_ids)
    for row, prompt in enumerate(prompts):
        input_ids[row, width - len(prompt) :] = torch.from_numpy(np.array(prompt, np.int64))
        attention_mask[row, width - len(prompt) :] = 1
    # The model's own config would fill in whatever an argument leaves out. It may sample, or penalise repetition, for
    # which the padding would count too.
    model.generation_config = GenerationConfig(
        do_sample=False,
        max_new_tokens=max_new_tokens,
        eos_token_id=sorted(stop_ids) or None,
        pad_token_id=_PAD_ID,
        disable_compile=True,
    )
    return model.generate(
        input_ids.to(model.device),
        attention_mask=attention_mask.to(model.device),
        stopping_criteria=StoppingCriteriaList(stopping_criteria),
        **options,
    )
