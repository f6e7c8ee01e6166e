"""Generates the policy's replies to a few prompts, at the start of a run and at each validation."""

import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import torch

from nemo_mwpo.console import say
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.loaded_model import CannotReply
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.memory import within_memory
from nemo_mwpo.runs.texts import Decoder


class Sampler:
    """Generates replies of up to ``limit`` tokens to the same ``count`` prompts of ``pairs`` each time."""

    def __init__(self, pairs: PairSet, count: int, limit: int, stops: Iterable[int], decoder: Decoder) -> None:
        self.pairs = pairs
        self.limit = limit
        self.decoder = decoder
        self.indices = evenly_spaced_pairs(pairs, count)
        self.prompts = [pairs[index].prompt for index in self.indices]
        self.stops = {*stops, *pairs.stop_ids}

    def run(self, policy: Policy, step: int) -> list[Json]:
        """Returns the lines for samples.jsonl, or none if the model cannot generate. Every rank calls it."""
        if not self.indices:
            return []
        try:
            with within_memory("Generating replies", "Lower train.sample_prompts, or set it to 0."):
                replies = greedy_replies(policy, self.prompts, self.limit, self.stops)
        except CannotReply as error:
            say(f"{error} The run goes on without sample replies.")
            self.indices = []
            return []
        lines = []
        for index, prompt, reply in zip(self.indices, self.prompts, replies, strict=True):
            stopped = bool(reply) and reply[-1] in self.stops
            tokens = reply[:-1] if stopped else reply
            texts = {"prompt": self.decoder.of(prompt), "reply": self.decoder.of_reply(prompt, tokens)}
            _, row = self.pairs.origin(index)
            lines.append({"step": step, "row": row, **texts, "tokens": len(tokens), "stopped": stopped})
        return lines


def evenly_spaced_pairs(pairs: PairSet, count: int) -> list[int]:
    """Returns the indices of up to ``count`` pairs with distinct prompts, from all over the set and its sources."""
    _, first_of_each_prompt = np.unique(pairs.index["prompt_key"], return_index=True)
    candidates: Sequence[int] = sorted(first_of_each_prompt.tolist())
    count = min(count, len(candidates))
    return [candidates[number * len(candidates) // count] for number in range(count)]


@torch.no_grad()
def greedy_replies(
    policy: Policy, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]
) -> list[list[int]]:
    """Returns greedy replies of up to ``limit`` tokens, on every rank. A reply includes its stop token."""
    for chunk in policy.chunks:
        chunk.train(False)
    replies: list[list[int]] = [[] for _ in prompts]
    for batch in _generation_batches(policy, prompts, limit):
        new_tokens = _max_new_tokens(policy, prompts[batch[0]], limit)
        generated = policy.model.generate([prompts[index] for index in batch], new_tokens, stops)
        for index, tokens in zip(batch, generated, strict=True):
            length = next((count for count, token in enumerate(tokens, 1) if token in stops), limit)
            replies[index] = tokens[:length]
    return replies


def _generation_batches(policy: Policy, prompts: Sequence[np.ndarray], limit: int) -> list[list[int]]:
    """Returns batches of indices into ``prompts``, longest first. Each fits the KV caches, and has one limit."""
    # A KV cache of this many tokens takes about as much memory as a micro-batch's activations.
    kv_cache_tokens = policy.batcher.tokens // policy.parallel.context * (1 if policy.recomputes else 8)
    replicas = policy.batcher.ranks * policy.parallel.context  # They share a batch's prompts.
    batches = []
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    for new_tokens, indices in itertools.groupby(order, lambda index: _max_new_tokens(policy, prompts[index], limit)):
        if new_tokens <= 0:
            continue
        waiting = list(indices)
        while waiting:
            count = replicas * max(1, kv_cache_tokens // (len(prompts[waiting[0]]) + new_tokens))
            batches.append(waiting[:count])
            del waiting[:count]
    return batches


def _max_new_tokens(policy: Policy, prompt: np.ndarray, limit: int) -> int:
    """Returns how many tokens can be generated after ``prompt``, up to ``limit``."""
    switch = policy.source.rope_switch
    if switch and len(prompt) <= switch:
        # Beyond this length LongRoPE changes its frequencies, which would invalidate the KV cache.
        # The last token is never an input, and so does not count.
        return min(limit, switch + 1 - len(prompt))
    return min(limit, policy.source.positions - len(prompt))
