"""Defines the ``data`` settings, and loads the training and validation sets that they describe."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from nemo_mwpo.data.batches.mixing import Mix
from nemo_mwpo.data.batches.order import training_batches
from nemo_mwpo.data.files.sources import as_list
from nemo_mwpo.data.tokenizer import Tokenizer
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.data.tokens.prepare import prepare, starts_unpaired
from nemo_mwpo.data.tokens.rules import TokenRules
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import Needs
from nemo_mwpo.urls import hiding_secrets

# The settings that NeMo-Aligner has no key of its own for, and so takes as model.data.<name>.
SHARED_DATA_KEYS = (
    "validation_size",
    "max_prompt_length",
    "overlong",
    "truncation",
    "wrap_in_chat",
    "chat_template",
    "chat_template_kwargs",
    "columns",
    "system_prompt",
    "add_bos",
    "add_eos",
)
_MAX_WEIGHT = 1000
_PLAIN_PAIRS = Needs()


@dataclass
class DataSettings:
    """The settings under ``data``."""

    # OmegaConf has no `object`, and no union of a string and a list: hence `Any`.
    train: Annotated[Any, "The training pairs: a file, pattern, folder, URL, OWNER/NAME:SPLIT, or a list"] = None
    weights: Annotated[Any, "How often each source of data.train is seen in an epoch: [1,0.25]"] = None
    validation: Annotated[Any, "The held-out pairs, named in the same way"] = None
    validation_size: Annotated[float | None, "Hold out this share, or this many, of the training pairs"] = None
    group_by_prompt: Annotated[bool, "Keep a prompt's pairs in one step, which then computes it once"] = False
    max_length: Annotated[int | None, "Tokens in a prompt and one response. If null, the model's context."] = None
    max_prompt_length: Annotated[int | None, "Tokens that a truncated prompt keeps. If null, half the limit."] = None
    overlong: Annotated[str, "What to do with a pair that is too long: drop or truncate"] = TokenRules.overlong
    truncation: Annotated[str | None, "fit, keep_system, keep_end or cap_prompt. If null, the run's, or fit."] = None
    wrap_in_chat: Annotated[bool, "Make plain strings a user's turn and a response"] = TokenRules.wrap_in_chat
    chat_template: Annotated[str | None, "Jinja text, or a file of it. If null, the tokenizer's."] = None
    chat_template_kwargs: Annotated[dict[str, Any], "An argument for the template"] = field(default_factory=dict)
    system_prompt: Annotated[str | None, "A system turn, which may be empty, for a conversation without one"] = None
    add_bos: Annotated[bool, "Put a BOS before a prompt that lacks it"] = TokenRules.add_bos
    add_eos: Annotated[bool, "Put an EOS after a response that ends in any other token"] = TokenRules.add_eos
    columns: Annotated[dict[str, Any], "Your column for our NAME, or a list; null ignores it"] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        # From here on, whatever prints or stores the settings sees a URL without its secrets.
        self.train, self.validation = _hiding_secrets(self.train), _hiding_secrets(self.validation)

    def batches(self, pairs: PairSet, size: int, epochs: int, seed: int) -> list[np.ndarray]:
        """Returns the numbers of the pairs in each training step."""
        prompts = pairs.index["prompt_key"] if self.group_by_prompt else None
        return training_batches(len(pairs), size, epochs, seed, prompts, self.mix(pairs))

    def mix(self, pairs: PairSet) -> Mix:
        """Returns the sources of ``pairs`` with their weights."""
        return Mix(pairs.entry_numbers, self.weights or [1.0] * len(pairs.entries))

    def identity(self) -> dict[str, object]:
        """Returns the settings that decide `batches`, and so must not change in a run. A default is given as None."""
        is_weighted = any(weight != 1 for weight in self.weights or ())
        weights = self.weights if is_weighted else None
        return {"group_by_prompt": self.group_by_prompt or None, "data.weights": weights}

    def load(
        self,
        tokenizer: Tokenizer,
        context: int,
        needs: Needs = _PLAIN_PAIRS,
        append_eod: tuple[bool, bool] = (False, False),
    ) -> dict[str, PairSet]:
        """Returns the tokenised sets that the settings name, under "train" and "validation". They may be empty.

        ``append_eod`` says whether NeMo-Aligner ends its verbatim strings, and its chat, with an EOS.
        """
        if self.validation_size is not None and (self.validation or not self.train or self.validation_size <= 0):
            raise UserError("data.validation_size must be positive. It needs data.train, and replaces data.validation.")
        if self.train and self.weights is not None:
            _check_weights(self.weights, len(as_list(self.train)))
        unpaired = needs.accepts_unpaired and starts_unpaired(self.train or self.validation, self.columns)
        rules = TokenRules(
            max_length=context if self.max_length is None else self.max_length,
            overlong=self.overlong,
            max_prompt_length=self.max_prompt_length,
            truncation=self.truncation or TokenRules.truncation,
            wrap_in_chat=self.wrap_in_chat,
            chat_template_kwargs=self.chat_template_kwargs,
            eos_after_verbatim=append_eod[0],
            eos_after_chat=append_eod[1],
            rejected=needs.rejected and not unpaired,
            unpaired=unpaired,
            system_prompt=self.system_prompt,
            add_bos=self.add_bos,
            add_eos=self.add_eos,
        )
        sets = {"train": prepare(self.train, tokenizer, rules, self.columns)} if self.train else {}
        if self.validation:  # It may come from only some of the training sources.
            sets["validation"] = prepare(
                self.validation, tokenizer, rules, self.columns, has_all_columns=not self.train
            )
        if needs.rewards:
            sets = {split: pairs.without_missing_rewards() for split, pairs in sets.items()}
        if self.validation_size:
            sets["train"], sets["validation"] = sets["train"].require_pairs().split(self.validation_size)
        if sets.get("train") and not any(self.mix(sets["train"]).seen(1)):
            raise UserError(
                "data.weights leaves nothing to train on: no source with a weight above 0 has a usable pair."
            )
        return sets


def _hiding_secrets(names: object) -> object:
    if isinstance(names, list):
        return list(map(_hiding_secrets, names))
    return hiding_secrets(names) if isinstance(names, str) else names


def _is_weight(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _MAX_WEIGHT


def _check_weights(weights: object, sources: int) -> None:
    if not isinstance(weights, list) or not all(map(_is_weight, weights)):
        raise UserError(f"data.weights={weights} must be a list of numbers from 0 to {_MAX_WEIGHT}, as in [1,0.25].")
    if len(weights) != sources:
        raise UserError(
            f"data.weights needs one number for each source in data.train, so {sources}, and has {len(weights)}. "
            "A pattern is one source, however many files it has."
        )
