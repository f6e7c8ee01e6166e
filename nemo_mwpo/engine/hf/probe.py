"""Probes a transformers model before training, to find the fastest way to run it that equals its plain forward pass.

Packing changes some models' scores, and no config says so: a recurrent layer carries one pair into the next, ALiBi
counts positions in the pack, and LongRoPE depends on the longest sequence in the batch.

The probe runs every layer, in float32, with noise added to the weights. Without the noise, a gate that starts at zero
or nearly uniform attention would hide a difference that training later brings out. With it, the weights' own values
hardly matter, so the layers can share their memory, as `ProbeModel` has them do.
"""

import gc
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nemo_mwpo.backends import current_backend
from nemo_mwpo.backends.out_of_memory import is_out_of_memory
from nemo_mwpo.cluster.world import World
from nemo_mwpo.data.batches.packing import Pack, build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import Example, PairSet
from nemo_mwpo.engine.hf.attention import use_pack_attention
from nemo_mwpo.engine.hf.forward import PackForward, ScoredSequence, logits_of, replacing_head, unpack
from nemo_mwpo.engine.hf.layers import LayerTrace
from nemo_mwpo.engine.hf.probe_model import ProbeModel
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.hf.classes import RanOutOfMemory, transformers_errors
from nemo_mwpo.models.hf.generate import generate_greedily
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.hf.probe_results import BatchFormat, LinearHead, ProbeResults
from nemo_mwpo.runs.memory import within_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOLERANCE = 1e-3  # for a token's log-probability. Rounding errors reach about 1e-4 over 30 layers.
_SHORT_LENGTH = 12  # tokens in a short test sequence
_NEW_TOKENS = 3  # in a test of generation
_SCORED_AT_ENDS = 4  # tokens scored at each end of a test response
# The ways to batch sequences, fastest first, as the user is told of them
_BATCHINGS: dict[BatchFormat, str] = {
    "packed": "on packed pairs",
    "padded": "on padded rows, since packing would change its scores or fail",
    "single": "on one row at a time, since packing and padding would change its scores",
}


def probed(
    source: TransformersModel, data: Collection[PairSet], micro_batch_tokens: int, world: World
) -> TransformersModel:
    """Returns ``source`` with the probe's results. One rank runs the probe, so that all agree."""
    results = world.on_rank_zero(partial(probe, source, data, micro_batch_tokens))
    gc.collect()
    return source.with_probe_results(results)


def describe_results(source: TransformersModel) -> Iterator[str]:
    """Yields the lines that tell the user how the model will run."""
    found = source.probe_results
    head = "the tiled" if found.head else "its own"
    yield f"{source.name} runs {_BATCHINGS[found.batching]}, with {head} output head."
    frozen = found.parameters - sum(math.prod(shape) for shape in found.trained.values())
    if frozen:
        yield f"Text does not reach {frozen:,} of its {found.parameters:,} parameters. They stay as they are."


def probe(source: TransformersModel, data: Collection[PairSet], micro_batch_tokens: int) -> ProbeResults:
    """Finds how to run the model and which parameters it trains. Raises `UserError` if it cannot be trained."""
    longest = max(int(pairs.sequence_lengths.max()) for pairs in data)
    tokens = np.unique(np.concatenate([pairs.token_ids for pairs in data]))
    source = source.as_stored()
    probe_model = ProbeModel(source)
    model = probe_model.model
    advice = f"The longest sequence has {longest:,} tokens; data.max_length sets a limit."
    size = sum(parameter.nbytes for parameter in probe_model.read.values())
    memory_advice = (
        f"It takes {size / 2**30:.1f} GiB of float32 weights, and a micro-batch of {micro_batch_tokens:,} tokens. "
        "Lower train.micro_batch_tokens or data.max_length, or use a larger device."
    )
    with (
        transformers_errors(source.name, "cannot be run on text", advice),
        within_memory(f"The probe of {source.name}", memory_advice),
        torch.enable_grad(),
    ):
        probe_model.move_to_device()
        prober = _Prober(source, model, tokens, longest)
        prober.check_dynamic_rope()
        trained = prober.trained_parameters()
        prober.check_stored_values(trained, probe_model.read)
        prober.check_evaluation_mode(trained)
        with torch.no_grad():
            probe_model.add_noise()
            prober.check_causal()
            batching, head = prober.fastest_forward(micro_batch_tokens)
            cannot_generate = prober.try_generating(batching)
    return ProbeResults(
        batching=batching,
        head=head,
        trained={name: tuple(model.get_parameter(name).shape) for name in trained},
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        layers=prober.regular_layers(),
        used_elsewhere=prober.trace.used_elsewhere,
        sample=prober.sample,
        cannot_generate=cannot_generate,
    )


@dataclass
class _Prober:
    """Runs the probe's tests on a loaded model, with random sequences of the data's own tokens."""

    source: TransformersModel
    model: "PreTrainedModel"
    tokens: np.ndarray  # the distinct token ids in the data
    longest: int  # the length of the data's longest sequence

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.short = min(_SHORT_LENGTH, self.longest)
        self.sample = self._random_tokens(self.short).tolist()
        self.trace = LayerTrace(self.model)
        self._layer_calls: list[Counter[str]] = []  # in each forward pass that was traced

    def check_dynamic_rope(self) -> None:
        rope_types = (getattr(module, "rope_type", "") for module in self.model.modules())
        if self.longest > self.source.positions and any("dynamic" in str(rope_type) for rope_type in rope_types):
            raise self._refusal(
                f"has dynamic RoPE, so beyond {self.source.positions:,} tokens a score depends on the texts before "
                f"it. Set data.max_length={self.source.positions}"
            )

    def trained_parameters(self) -> list[str]:
        """Returns the names of the parameters that get a gradient from text, which a vision tower's do not."""
        patterns: set[str] = set()
        for length in (self.short, self.longest):
            with self.trace.recording():
                patterns |= self._patterns_with_gradient(length)
            self._layer_calls.append(self.trace.calls)
        if not patterns:
            raise self._refusal("computes no gradients")
        return [name for name, _ in self.model.named_parameters() if _name_pattern(name) in patterns]

    def regular_layers(self) -> list[str]:
        """Returns the layers that are called equally often whatever the input, which an expert is not."""
        short, long = self._layer_calls
        return [name for name in self.trace.layers if short[name] == long[name] and "expert" not in name]

    def check_stored_values(self, trained: Sequence[str], loaded: Mapping[str, Tensor]) -> None:
        """Checks the export, and the stored weights that the probe does not run."""
        if not self.source.check_stored_values(trained, loaded):
            raise self._refusal("gives scores that are not finite")

    def try_generating(self, batching: BatchFormat) -> str | None:
        """Returns a message if the model's ``generate`` fails. That does not keep it from being trained."""
        lengths = [self.longest, self.short] if batching == "packed" else [self.longest]
        prompts = [self._random_tokens(max(1, length - _NEW_TOKENS)) for length in lengths]
        try:
            with transformers_errors(self.source.name, "cannot generate"), self.trace.recording():
                generate_greedily(self.model, prompts, _NEW_TOKENS, ())
        except RanOutOfMemory:  # A job that generates will say so itself, and any other need not care.
            return None
        except UserError as error:
            return str(error)
        return None

    def check_evaluation_mode(self, trained: Sequence[str]) -> None:
        """Checks that the model can be trained in evaluation mode, where some take a fast path without gradients."""
        logits = logits_of(self.model, self._random_input(self.short))
        try:
            torch.autograd.grad(logits.sum(), self.model.get_parameter(trained[0]), allow_unused=True)
        except (AssertionError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise self._refusal(
                f"has no backward pass in evaluation mode, which turns dropout off ({error})"
            ) from error
        in_training_mode = set()
        with _may_fail():  # Not every model runs in training mode on tokens alone.
            self.model.train()
            in_training_mode = self._patterns_with_gradient(self.short)
        self.model.eval()
        missing = in_training_mode - {_name_pattern(name) for name in trained}
        if missing:
            raise self._refusal(f"gives {min(missing)} a gradient only in training mode, which has dropout")

    def check_causal(self) -> None:
        """Checks that replacing the second half of a sequence leaves the first half's scores unchanged."""
        for length in {self.short, self.longest}:
            half = length // 2
            original = self._random_tokens(length)
            changed = np.r_[original[:half], self._random_tokens(length - half)]
            scored = np.arange(half)[-_SHORT_LENGTH:]
            before = self._plain_log_probs(ScoredSequence(original, scored))
            after = self._plain_log_probs(ScoredSequence(changed, scored))
            if not _agree(before, after):
                raise self._refusal("is not a causal language model: a token's score depends on the tokens after it")

    def fastest_forward(self, micro_batch_tokens: int) -> tuple[BatchFormat, LinearHead | None]:
        """Returns the fastest batching and head whose scores equal those of the plain forward pass."""
        pack = self._random_pack(micro_batch_tokens)
        expected = torch.cat([self._plain_label_log_probs(sequence) for sequence in unpack(pack)])
        if not expected.isfinite().all():
            raise self._refusal("gives scores that are not finite")
        linear_head = None
        with _may_fail():
            linear_head = self._find_linear_head()
        heads = [linear_head, None] if linear_head else [None]
        for head in heads:
            for batching in _BATCHINGS:
                restore_attention = use_pack_attention(self.model) if batching == "packed" else None
                agrees = False
                with _may_fail():  # The model was not written to be run in this way.
                    agrees = _agree(PackForward(self.model, batching, head)(pack, min_fill=0)[0], expected)
                if restore_attention:
                    restore_attention()
                if agrees:
                    return batching, head
        raise self._refusal("gives other scores each time that it runs")

    def _find_linear_head(self) -> LinearHead | None:
        """Returns the scale and soft cap that follow the last linear layer, or None if anything else follows it.

        The layer's output is replaced with known numbers, because real logits may never come near the cap.
        """
        layer = self.model.get_output_embeddings()
        tokens = self._random_input(self.short)
        if type(layer) is not torch.nn.Linear:
            return None
        given = torch.linspace(-100, 100, self.short * layer.out_features, device=tokens.device).view(1, self.short, -1)
        given[0, 0, :2] = torch.tensor([2.0**-20, 2.0**40])  # The tiny number shows the scale, and the huge the cap.
        with replacing_head(self.model, lambda hidden: given.clone()):
            found = logits_of(self.model, tokens)
        tiny, huge = found[0, 0, :2].tolist()
        is_capped = huge < tiny * 2**59
        head = LinearHead(vocabulary=found.size(2), scale=tiny * 2**20, cap=huge if is_capped else None)
        expected = given[..., : head.vocabulary] * head.scale
        if head.cap:
            expected = head.cap * (expected / head.cap).tanh()
        return head if torch.allclose(found, expected, rtol=1e-5, atol=1e-5) else None

    def _random_pack(self, micro_batch_tokens: int) -> Pack:
        """Returns a pack of short and long pairs that is longer than any pack of the run."""
        short, long = self.short, self.longest
        pairs = [self._random_pair(short, short), self._random_pair(long, long), self._random_pair(long, short)]
        while sum(sum(pair.lengths) - 2 for pair in pairs) < micro_batch_tokens + 2 * long:
            pairs.append(self._random_pair(long, long))
        return build_pack(Tree(pairs))

    def _random_pair(self, *lengths: int) -> Example:
        """Returns a pair in which only the ends of each response are scored, since a difference shows most there."""
        prompt_length = max(1, min(lengths) // 3)
        responses = [self._random_tokens(length - prompt_length) for length in lengths]
        middle = slice(_SCORED_AT_ENDS, -_SCORED_AT_ENDS)
        for response in responses:
            response[middle] = ~response[middle]  # A token that is not scored is stored as ~id.
        return Example(self._random_tokens(prompt_length), *responses)

    def _random_tokens(self, length: int) -> np.ndarray:
        tokens = self.random.choice(self.tokens, length)
        padding = getattr(self.source.text_config, "pad_token_id", None)
        if padding in self.tokens:  # Some models skip the padding token when they count positions.
            tokens[1:2] = padding
        return tokens

    def _random_input(self, length: int) -> Tensor:
        """Returns random tokens on the device, as ``[1, length]``."""
        return current_backend().put(self._random_tokens(length))[None]

    def _plain_log_probs(self, sequence: ScoredSequence) -> Tensor:
        """Returns the plain forward pass's log-probabilities, ``[scored tokens, vocabulary]``."""
        put = current_backend().put
        logits = logits_of(self.model, put(sequence.tokens)[None])
        if logits.shape[:-1] != (1, len(sequence.tokens)):
            raise self._refusal("is not a causal language model: it does not give one row of logits for each token")
        return logits[0, put(sequence.scored)].float().log_softmax(1)

    def _plain_label_log_probs(self, sequence: ScoredSequence) -> Tensor:
        """Returns the plain forward pass's log p(next token), ``[scored tokens]``."""
        labels = current_backend().put(sequence.tokens[sequence.scored + 1])
        return self._plain_log_probs(sequence).gather(1, labels[:, None])[:, 0]

    def _patterns_with_gradient(self, length: int) -> set[str]:
        """Returns the `_name_pattern` of each parameter in the autograd graph of a sequence of this length."""
        # Only the graph is needed, so the saved activations are dropped.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            logits = logits_of(self.model, self._random_input(length))
        leaves = {id(leaf) for leaf in _graph_leaves(logits)}
        return {_name_pattern(name) for name, parameter in self.model.named_parameters() if id(parameter) in leaves}

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{self.source.name}, of the type {self.source.config.get('model_type')!r}, {reason}.")


@contextmanager
def _may_fail() -> Iterator[None]:
    """Ignores errors from a call that the model may not support. Running out of memory is still raised."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


def _agree(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=_TOLERANCE, equal_nan=True)


def _name_pattern(name: str) -> str:
    """Returns a parameter's name with ``*`` for each index after the layer's.

    All experts of a layer then share a pattern, so one that gets a token stands for those that get none.
    """
    layer = re.search(r"(?<!experts)\.\d+\.", name)
    end = layer.end() if layer else 0
    return name[:end] + re.sub(r"(?<=[._])\d+(?=\.)", "*", name[end:])


def _graph_leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the leaf tensors of ``tensor``'s autograd graph."""
    seen = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            yield node.variable
