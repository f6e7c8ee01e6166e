"""Computes the statistics of a tokenised data set that the ``inspect`` command shows."""

from collections import Counter
from dataclasses import asdict

import numpy as np
import torch

from nemo_mwpo.data.batches.micro_batches import fill
from nemo_mwpo.data.batches.mixing import Mix
from nemo_mwpo.data.batches.order import training_batches
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokenizer import Tokenizer
from nemo_mwpo.data.tokens.pairs import PairSet, ids_of
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods.mwpo import MWPO

Facts = Json
PERCENTILES = {"min": 0, "p25": 25, "median": 50, "p75": 75, "p95": 95, "p99": 99, "max": 100}
_BINS = 10
_EXAMPLES = 5
_SAMPLED_PAIRS = 4096


def inspect_set(pairs: PairSet, mwpo: MWPO) -> Facts:
    """Returns a set's counts, lengths, duplicates, contradictory labels and length bias."""
    facts = {
        "sources": list(pairs.sources),
        "formats": pairs.formats,
        "rows": len(pairs) + len(pairs.dropped),
        "kept": len(pairs),
        "truncated": int(pairs.index["truncated"].sum()),
        "reasons": dict(Counter(row.reason for row in pairs.dropped).most_common()),
        "dropped": [asdict(row) for row in pairs.dropped],
    }
    if not len(pairs):
        return facts
    prompt = pairs.index["lengths"][:, 0]
    chosen, rejected = pairs.index["scored"].T
    columns = {"prompt": prompt, "chosen": chosen, "rejected": rejected, "sequence": pairs.sequence_lengths}
    is_repeat = np.ones(len(pairs), bool)
    labels = pairs.index["label"]
    for label in np.unique(labels):
        numbers = np.flatnonzero(labels == label)
        is_repeat[numbers[np.unique(pairs.keys[numbers], return_index=True)[1]]] = False
    facts |= {
        "lengths": {name: _percentiles(column) for name, column in columns.items() if column.any()},
        "histogram": _histogram(pairs.sequence_lengths),
        "duplicates": _count_and_examples(pairs, is_repeat),
    }
    if pairs.is_unpaired:
        has_both = np.isin(pairs.keys, np.intersect1d(pairs.keys[labels == 0], pairs.keys[labels == 1]))
        return facts | {"desirable": int(labels.sum()), "both_labels": _count_and_examples(pairs, has_both)}
    if not rejected.any():
        return facts
    return facts | {
        "length_bias": _length_bias(rejected - chosen, mwpo),
        "both_labels": _count_and_examples(pairs, np.isin(pairs.keys, pairs.index["swapped_key"])),
    }


def epoch_shares(pairs: PairSet, mix: Mix) -> list[Facts]:
    """Returns each source's pairs in the first epoch, and its share of the scored tokens over many epochs."""
    counts = mix.counts()
    seen = mix.seen(1)
    tokens = np.bincount(mix.sources, pairs.index["scored"].sum(1), len(seen)) * mix.weights
    return [
        {
            "source": name,
            "pairs": counts[source],
            "weight": mix.weights[source],
            "pairs_in_epoch": seen[source],
            "share": seen[source] / sum(seen),
            "share_of_scored_tokens": float(tokens[source] / tokens.sum()),
        }
        for source, name in enumerate(pairs.entries)
    ]


def sharing(pairs: PairSet, mix: Mix, batch_size: int, limit: int) -> Facts:
    """Returns the fraction of the sequences' tokens that one rank computes, with each way to share prefixes.

    ``limit`` is the number of tokens in a micro-batch. The fractions for prefix trees come from a sample of the steps.
    """

    def computed_fraction(prompts: np.ndarray | None) -> float:
        batches = training_batches(len(pairs), batch_size, 1, 0, prompts, mix)[: max(1, _SAMPLED_PAIRS // batch_size)]
        trees = [Tree(pairs.examples(batch)) for batch in batches]
        computed = sum(part.tokens for tree in trees for part in fill(tree, tree.by_prompt(), limit))
        return computed / sum(len(inputs) for tree in trees for inputs in tree.inputs)

    prompt, chosen, rejected = pairs.index["lengths"].sum(0, dtype="i8")
    with_prompt_once = prompt + chosen + rejected - len(pairs)
    second_prompt = prompt - len(pairs) if rejected else 0
    return {
        "global_batch_size": batch_size,
        "micro_batch_tokens": limit,
        "prompt_once": float(with_prompt_once / (with_prompt_once + second_prompt)),
        "tree": computed_fraction(None),
        "grouped_by_prompt": computed_fraction(pairs.index["prompt_key"]),
    }


def shared_prompts(train: PairSet, validation: PairSet) -> Facts:
    """Counts the validation pairs whose prompt is also in the training set."""
    return _count_and_examples(validation, np.isin(validation.index["prompt_key"], train.index["prompt_key"]))


def render_pair(pairs: PairSet, number: int, tokenizer: Tokenizer) -> Facts:
    """Returns a pair's context and responses as text and as tokens, and which parts are scored."""
    example = pairs[number]
    facts: Facts = {"place": pairs.place(number)}
    is_undesirable = pairs.index["label"][number] == 0
    chosen, rejected = (example.rejected, example.chosen) if is_undesirable else (example.chosen, example.rejected)
    parts = {"context": example.prompt, "chosen": chosen, "rejected": rejected}
    for name, tokens in parts.items():
        if not len(tokens):
            continue
        ids = ids_of(tokens).tolist()
        facts[name] = {"text": tokenizer.decode(ids), "tokens": ids}
        if (tokens < 0).any():
            runs = np.split(tokens, np.flatnonzero(np.diff(tokens < 0)) + 1)
            facts[name]["parts"] = [
                {"text": tokenizer.decode(ids_of(run).tolist()), "scored": bool(run[0] >= 0)} for run in runs
            ]
    return facts


def _percentiles(values: np.ndarray) -> dict[str, int]:
    found = np.percentile(values, list(PERCENTILES.values()), method="nearest")
    return dict(zip(PERCENTILES, found.tolist(), strict=True))


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    least = int(lengths.min())
    width = (int(lengths.max()) - least) // _BINS + 1
    counts = np.bincount((lengths - least) // width).tolist()
    return [
        {"from": least + number * width, "to": least + (number + 1) * width - 1, "pairs": count}
        for number, count in enumerate(counts)
    ]


def _length_bias(saved_tokens: np.ndarray, mwpo: MWPO) -> Facts:
    """``saved_tokens``, ``[pairs]``, is how many tokens shorter the chosen response is than the rejected one."""
    weight = mwpo.log_length_weight(torch.tensor(saved_tokens, dtype=torch.float64))
    longer = torch.tensor(saved_tokens < 0)
    return {
        "chosen_longer": longer.double().mean().item(),
        "mean_extra_tokens": -float(saved_tokens.mean()),
        "mean_length_weight": weight.exp().mean().item(),
        # At the start every pair's margin is 0, so MWPO's weights differ by this factor alone.
        "weight_of_chosen_longer": ((1 - mwpo.alpha) * weight).softmax(0)[longer].sum().item(),
        "alpha": mwpo.alpha,
        "length_lambda": mwpo.length_lambda,
    }


def _count_and_examples(pairs: PairSet, marked: np.ndarray) -> Facts:
    return {"pairs": int(marked.sum()), "first": [pairs.place(n) for n in np.flatnonzero(marked)[:_EXAMPLES]]}
