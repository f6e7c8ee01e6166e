"""Gets replies from a model on this machine's devices."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from nemo_mwpo.backends import use_backend
from nemo_mwpo.cluster.launch import require_devices
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import Progress, say
from nemo_mwpo.data.formats.detect import Pair
from nemo_mwpo.data.tokenizer import USES_PLAIN_TEMPLATE, HuggingFaceTokenizer
from nemo_mwpo.data.tokens.rules import Encoder, TokenRules
from nemo_mwpo.data.unusable import Unusable
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.hf.classes import transformers_errors
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.hub.files import ModelFiles, no_model_yet
from nemo_mwpo.models.hub.tokenizer_files import stop_tokens
from nemo_mwpo.models.loading import open_transformers_model
from nemo_mwpo.replies.files import PLAIN_TEXT
from nemo_mwpo.replies.generating.decoding import Decoder, Generation
from nemo_mwpo.replies.generating.devices import Batch, Extend, finished_replies
from nemo_mwpo.replies.generating.prompts import Prompt, read_prompts
from nemo_mwpo.replies.generating.replying import Request
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.journal import Journal
from nemo_mwpo.replies.pretrained import HAS_TRANSFORMERS_5, PretrainedFiles
from nemo_mwpo.runs.folder import CONFIG, MODEL

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The default number of replies in a batch. The samples of a prompt share their prefill, which needs the most memory.
GREEDY_BATCH_SIZE, SAMPLED_BATCH_SIZE = 32, 64


class LocalModel:
    """A Hugging Face model, a PEFT adapter or a run's final model. Its weights are loaded only by `generate`."""

    def __init__(self, name: str, settings: Settings, batch_size: int | None = None) -> None:
        self.name, self.settings, self.batch_size = name, settings, batch_size
        backend = use_backend(settings.backend)
        self.devices = settings.devices or backend.device_count() or 1
        require_devices(self.devices, backend.device_count())
        self.dtype = backend.matmul_dtype(torch.bfloat16) if settings.train.precision == "bf16" else torch.float32
        self.files, _, self.context_length = _open(name, settings.model.trust_remote_code)
        self.tokenizer = self.files.tokenizer()
        data = settings.data
        tokenizer = HuggingFaceTokenizer(self.tokenizer, data.chat_template)
        self._has_template = tokenizer.template is not None
        rules = TokenRules(
            sys.maxsize,
            wrap_in_chat=data.wrap_in_chat,
            chat_template_kwargs=data.chat_template_kwargs,
            system_prompt=data.system_prompt,
            add_bos=data.add_bos,
        )
        self._encoder = Encoder(tokenizer if self._has_template else tokenizer.with_plain_template(), rules)

    def read_prompts(self, name: str) -> list[Prompt]:
        prompts = read_prompts(name, self.settings.data, self._encode)
        is_plain = [bool(prompt.row.get(PLAIN_TEXT)) for prompt in prompts]
        if not self._has_template and not all(is_plain):
            say(f"{self.name} {USES_PLAIN_TEMPLATE}")
        if self._has_template and any(is_plain):
            say("Plain strings are continued as they stand, as in training. For questions, set data.wrap_in_chat=true.")
        return prompts

    def identity(self) -> object:
        files = self.files
        weights = files.digest() if isinstance(files, TransformersModel) else (files.file_digests(), files.config)
        return weights, files.tokenizer_digest, self.dtype, self._stop_ids()

    def generate(self, requests: Mapping[str, Request], sampling: Sampling, journal: Journal) -> Counter[str]:
        replies = []
        for key, request in requests.items():
            room = self.context_length - len(request.prompt.tokens)
            replies.append(Generation(request.prompt.tokens, min(sampling.max_new_tokens, room), request.seed, key))
        load = partial(_load, self.name, self.settings, self.dtype, sampling, self._stop_ids())
        batch_size = self.batch_size or (SAMPLED_BATCH_SIZE if sampling.samples > 1 else GREEDY_BATCH_SIZE)
        with Progress("Generating", len(replies), "replies") as progress:
            for finished in finished_replies(load, replies, batch_size, self.devices):
                journal.add({reply.key: self._columns(reply, requests[reply.key].prompt.row) for reply in finished})
                progress.advance(len(finished))
        return Counter()

    def _encode(self, pair: Pair) -> list[int]:
        texts = self._encoder.texts(pair)
        example, _ = self._encoder.example(pair, texts, self._encoder.tokenizer.encode(texts.wholes))
        if len(example.prompt) >= self.context_length:
            raise Unusable("the prompt fills the model's context")
        return example.prompt.tolist()

    def _stop_ids(self) -> list[int]:
        """Returns the model's own stop tokens, and those with which the template has ended a response so far."""
        own = [*stop_tokens(self.files.tokenizer_files()), self.tokenizer.eos_token_id]
        return sorted({token for token in (*own, *self._encoder.stop_ids()) if token is not None})

    def _columns(self, reply: Generation, row: Json) -> Json:
        text = self._decode(reply.tokens)
        if row.get(PLAIN_TEXT):
            # Some tokenizers drop the space with which a text begins, and leave a prompt's last one to the reply.
            prompt = self._decode(reply.prompt)
            whole = self._decode(reply.prompt + reply.tokens)
            text = whole[len(prompt) :] if whole.startswith(prompt) else text
            if row["instruction"].endswith(" ") and not prompt.endswith(" "):
                text = text.removeprefix(" ")
        return {"output": text, "tokens": len(reply.tokens), "stopped": reply.stopped}

    def _decode(self, tokens: list[int]) -> str:
        """Keeps the special tokens, which may mark reasoning or a tool call, except the BOS and the padding."""
        skipped = self.tokenizer.bos_token_id, self.tokenizer.pad_token_id
        kept = [token for token in tokens if token not in skipped]
        return self.tokenizer.decode(kept, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _open(name: str, trust_remote_code: bool) -> tuple[ModelFiles, Callable[[torch.dtype], "PreTrainedModel"], int]:
    """Returns the model's files, a function that loads it, and its context length."""
    files = PretrainedFiles(_resolve_model(name), trust_remote_code)
    # Training's loader also merges an adapter and reads a multimodal model, but needs transformers 5.
    if HAS_TRANSFORMERS_5 or files.is_adapter:
        source = open_transformers_model(files.name, trust_remote_code)
        return source, partial(_load_checked, source), source.positions
    context_length = files.config.get("max_position_embeddings") or files.config.get("n_positions") or sys.maxsize
    return files, partial(files.load, "AutoModelForCausalLM"), context_length


def _load(
    name: str, settings: Settings, dtype: torch.dtype, sampling: Sampling, stop_ids: list[int], device: int
) -> Extend:
    """Loads the model on the device with the number ``device``, in this process."""
    backend = use_backend(settings.backend)
    backend.attach(device)
    _, load, context_length = _open(name, settings.model.trust_remote_code)
    model = load(dtype)
    with transformers_errors(name, "does not fit its device", "A server can split it: see --endpoint."):
        decoder = Decoder(model.to(backend.device), sampling, frozenset(stop_ids), context_length)

    def extend(batch: Batch, may_hand_back: bool) -> None:
        with transformers_errors(name, "cannot generate", "If memory ran out, lower the batch size."):
            decoder.extend(batch, may_hand_back)

    return extend


def _load_checked(source: TransformersModel, dtype: torch.dtype) -> "PreTrainedModel":
    """Loads the model, after checking that an adapter has the base model on which it was trained."""
    source.check_base()
    return source.load(dtype)


def _resolve_model(name: str) -> str:
    """Returns the model/ within a run's folder. Any other name is returned as it is."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file() or not (folder / CONFIG).is_file():
        return name
    if not (folder / MODEL).is_dir():
        raise no_model_yet(name)
    return str(folder / MODEL)
