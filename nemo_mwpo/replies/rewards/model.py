"""Scores replies with a Hugging Face reward model."""

import math
from collections.abc import Sequence
from itertools import count

import torch

from nemo_mwpo.backends import Backend
from nemo_mwpo.console import Progress
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hf.classes import transformers_errors
from nemo_mwpo.replies.files import prompt_key, turns_of
from nemo_mwpo.replies.pretrained import PretrainedFiles
from nemo_mwpo.replies.rewards.reward import Score

_Inputs = dict[str, list[int]]  # one sequence's input_ids, and for some models its token_type_ids


class RewardModel:
    """A sequence classifier with one score.

    It reads a conversation if it has a chat template, and otherwise the prompt and the reply as two text segments.
    """

    def __init__(self, name: str, trust_remote_code: bool, backend: Backend, batch_size: int) -> None:
        self.name, self.batch_size = name, batch_size
        files = PretrainedFiles(name, trust_remote_code)
        self.tokenizer = HuggingFaceTokenizer(files.tokenizer())
        # Scores in bf16 often tie, so a model that is stored in float32 stays in it.
        is_half_precision = (files.config.get("dtype") or files.config.get("torch_dtype")) in ("bfloat16", "float16")
        dtype = backend.matmul_dtype(torch.bfloat16) if is_half_precision else torch.float32
        self.model = files.load("AutoModelForSequenceClassification", dtype)
        labels = self.model.config.num_labels
        if labels != 1:
            raise UserError(f"{name} gives {labels} scores for a text, where a reward model gives one.")
        with transformers_errors(name, "does not fit its device"):
            self.model.to(backend.device)
        self.config = self.model.config.get_text_config()
        self.pad_id = self.config.pad_token_id
        positions = getattr(self.config, "max_position_embeddings", None) or math.inf
        self.max_length = min(positions, self.tokenizer.tokenizer.model_max_length)

    def scores(self, rows: Sequence[Json]) -> list[Score]:
        """Scores each distinct reply once. Nothing is truncated, so a reply that is too long gets no score."""
        keys = [(prompt_key(row), row["output"]) for row in rows]
        scores: dict[tuple[str, str], Score] = {}
        inputs: dict[tuple[str, str], _Inputs] = {}
        for key, row in dict(zip(keys, rows, strict=True)).items():
            try:
                inputs[key] = self._encode(row)
            except Unusable as reason:
                scores[key] = Score(None, str(reason))
        longest_first = sorted(inputs, key=lambda key: -len(inputs[key]["input_ids"]))
        with (
            Progress("Scoring", len(inputs), "replies") as progress,
            transformers_errors(self.name, "cannot score a reply"),
        ):
            for start in range(0, len(longest_first), self.batch_size):
                batch = longest_first[start : start + self.batch_size]
                for key, value in zip(batch, self._score_batch([inputs[key] for key in batch]), strict=True):
                    scores[key] = Score.of(value, "the reward model's score")
                progress.advance(len(batch))
        return [scores[key] for key in keys]

    def _encode(self, row: Json) -> _Inputs:
        """Tokenises the row's prompt and reply. Raises `Unusable` if they are too long for the model."""
        reply = row["output"]
        if self.tokenizer.template is None:
            has_types = getattr(self.config, "type_vocab_size", 0) > 1
            options = {"return_token_type_ids": has_types, "return_attention_mask": False, "verbose": False}
            # As a batch, since transformers takes a single empty reply for none.
            encoded = self.tokenizer.tokenizer([row["instruction"]], [reply], truncation=False, **options)
            inputs = {name: rows[0] for name, rows in encoded.items()}
        else:
            turns = [*turns_of(row), {"role": "assistant", "content": reply}]
            arguments = row.get("chat_template_kwargs") or {}
            text = self.tokenizer.render(turns, row.get("tools") or None, arguments, open_reply=False)
            inputs = {"input_ids": self.tokenizer.encode([text])[0]}
        if len(inputs["input_ids"]) > self.max_length:
            raise Unusable(f"the prompt and a reply are longer than the reward model's {self.max_length:,} tokens")
        # A decoder scores its last token that is not padding, and many pad with the token that ends a turn.
        while len(inputs["input_ids"]) > 1 and inputs["input_ids"][-1] == self.pad_id:
            inputs = {name: values[:-1] for name, values in inputs.items()}
        return inputs

    def _score_batch(self, batch: list[_Inputs]) -> list[float]:
        """Returns the score of each sequence, padded on the right. The longest must come first."""
        # transformers 4.46 takes the first pad token for the end, so it must be one that no text holds.
        used = {token for inputs in batch for token in inputs["input_ids"]}
        pad = self.pad_id if self.pad_id not in (None, *used) else next(token for token in count() if token not in used)
        self.model.config.pad_token_id = self.config.pad_token_id = pad
        rows = [inputs | {"attention_mask": [1] * len(inputs["input_ids"])} for inputs in batch]
        width = len(rows[0]["input_ids"])
        tensors = {}
        for name in rows[0]:
            fill = pad if name == "input_ids" else 0
            padded = [row[name] + [fill] * (width - len(row[name])) for row in rows]
            tensors[name] = torch.tensor(padded, device=self.model.device)  # [batch, width]
        with torch.inference_mode():
            logits = self.model(**tensors).logits  # [batch, 1]
        return logits[:, 0].float().tolist()
