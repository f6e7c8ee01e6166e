"""Trees and their attention against plain sequences, with context-parallel ranks simulated in one process."""

from functools import partial
from itertools import combinations
from os.path import commonprefix

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_mwpo.backends import Segments
from nemo_mwpo.backends.cpu import CPU
from nemo_mwpo.backends.kernels.gathered_attention import COPIES_KEPT, attend_by_segment, attend_to_copies
from nemo_mwpo.data.batches.micro_batches import Cost, MicroBatcher, tokens_of
from nemo_mwpo.data.batches.needed_rows import needed_rows
from nemo_mwpo.data.batches.order import sharing_batches, training_batches
from nemo_mwpo.data.batches.packing import build_pack
from nemo_mwpo.data.batches.tree import Tree
from nemo_mwpo.data.tokens.pairs import INDEX, Example, PairSet, ids_of
from tests.support.attention import dense


def texts(tokens):
    return st.lists(st.sampled_from(tokens), min_size=1, max_size=7).map(np.array)


# With so few tokens, sequences begin alike, end inside each other and repeat. 257 begins with the byte that 1 does.
EXAMPLES = st.lists(st.builds(Example, texts([1, 257]), *[texts([1, 257, ~1])] * 2), max_size=8)
EXAMPLES |= st.lists(st.builds(Example, texts([1, 257]), texts([1, 257, ~1])), max_size=8)  # for SFT


def packs_of(examples, ranks, filler=1, switch=None):
    tree = Tree(examples, switch)
    length = -(-(tree.tokens + filler) // ranks) * ranks
    return [build_pack(tree, length, rank, ranks) for rank in range(ranks)]


def sequences(examples):
    sides = [(x.prompt, reply) for x in examples for reply in (x.chosen, x.rejected)]
    return [(prompt, reply, [*prompt, *ids_of(reply)] if len(reply) else []) for prompt, reply in sides]


def prefixes(examples):
    return {tuple(tokens[:end]) for *_, tokens in sequences(examples) for end in range(1, len(tokens))}


def contexts(pack, everyone):
    keys = np.split(everyone[pack.key_index], np.cumsum(pack.key_lengths))
    return [k[: len(k) - back] for k, n in zip(keys, pack.query_lengths, strict=False) for back in range(n)[::-1]]


@given(EXAMPLES, st.integers(1, 5), st.integers(1, 5), st.none() | st.integers(2, 12))
def test_every_scored_token_has_its_position_label_and_context(examples, ranks, filler, switch):
    packs, found = packs_of(examples, ranks, filler, switch), []
    everyone, lengths = (np.concatenate([getattr(x, name) for x in packs]) for name in ("tokens", "sequence_lengths"))
    for pack in packs:
        seen, ropes = contexts(pack, everyone), contexts(pack, lengths > (switch or 0))
        assert [context[-1] for context in seen] == pack.tokens.tolist()
        for response, row in zip(np.repeat(np.arange(len(pack.counts)), pack.counts), pack.picks, strict=True):
            place = pack.scored[row]
            found.append((response, pack.positions[place], pack.labels[row], seen[place].tolist(), set(ropes[place])))
    expected = [
        (number, end - 1, tokens[end], tokens[:end], {len(tokens) > (switch or 0)})
        for number, (prompt, reply, tokens) in enumerate(sequences(examples))
        for end in len(prompt) + np.flatnonzero(reply >= 0)
    ]
    assert sorted(found) == expected


@given(EXAMPLES, st.integers(1, 3), st.integers(1, 5), st.integers(1, 6))
def test_the_last_layer_keeps_each_scored_token_with_its_context_and_few_others(examples, ranks, filler, multiple):
    packs = packs_of(examples, ranks, filler)
    places = np.arange(ranks * len(packs[0].tokens))
    for pack in packs:
        needed, least = needed_rows(pack, multiple), needed_rows(pack, 1)
        assert needed.rows[needed.scored].tolist() == pack.scored.tolist()
        whole = contexts(pack, places)
        assert [x.tolist() for x in contexts(needed.segments, places)] == [whole[row].tolist() for row in needed.rows]
        assert len(needed.rows) == min(len(pack.tokens), -(-len(least.rows) // multiple) * multiple)
        if len(pack.scored):
            assert least.rows[0] == pack.scored[0]


def of_lengths(*pairs):
    """Pairs of random tokens, each given as the lengths of its prompt and its responses."""
    random = np.random.default_rng(0)
    return [Example(*(random.integers(10**6, size=length) for length in lengths)) for lengths in pairs]


def query_key_pairs(pack):
    return sum(n * keys - n * (n - 1) // 2 for n, keys in zip(pack.query_lengths, pack.key_lengths, strict=True))


LENGTHS = st.integers(1, 30) | st.integers(1, 3000)
LONG_EXAMPLES = st.lists(st.tuples(LENGTHS, LENGTHS, LENGTHS), min_size=1, max_size=9).map(lambda x: of_lengths(*x))


@given(EXAMPLES | LONG_EXAMPLES, st.integers(2, 9), st.integers(1, 70))
def test_context_ranks_have_equal_tokens_and_attention_from_two_cuts_each(examples, ranks, filler):
    packs = packs_of(examples, ranks, filler)
    assert len({len(pack.tokens) for pack in packs}) == 1
    work, longest = np.array([query_key_pairs(x) for x in packs]), max(max(x.key_lengths) for x in packs)
    assert np.abs(work - work.mean()).max() <= longest  # the work of one token
    whole = build_pack(Tree(examples), ranks * len(packs[0].tokens))
    assert work.sum() == query_key_pairs(whole)
    assert sum(len(pack.key_lengths) for pack in packs) <= len(whole.key_lengths) + 2 * (ranks - 1)


@pytest.mark.parametrize("ranks", [3, 4, 8])
def test_responses_of_unlike_lengths_load_the_ranks_alike_with_copies_that_are_kept(ranks):
    packs = packs_of(of_lengths((100, 96_000, 32_000)), ranks)
    for loads in ([query_key_pairs(pack) for pack in packs], [len(pack.scored) for pack in packs]):
        assert max(loads) < 1.01 * min(loads)
    assert all(len(pack.key_index) <= COPIES_KEPT * ranks * len(pack.tokens) for pack in packs)


def test_a_rank_copies_little_more_than_its_share_of_the_keys_of_many_short_pairs():
    examples = of_lengths(*np.random.default_rng(0).integers(20, 400, (60, 3)))
    (whole,) = packs_of(examples, 1)
    assert max(len(pack.key_index) for pack in packs_of(examples, 4)) < 1.2 * len(whole.key_index) / 4


@given(EXAMPLES)
def test_any_two_sequences_share_their_common_prefix(examples):
    tree = Tree(examples)
    for (first, one), (second, other) in combinations(enumerate(tree.inputs), 2):
        assert tree.shared_between(first, second) == len(commonprefix([one.tolist(), other.tolist()]))  # noqa: RUF071


@given(EXAMPLES, st.data())
def test_every_distinct_prefix_stands_once(examples, data):
    tree, pairs = Tree(examples), data.draw(st.permutations(range(len(examples))))[:4]
    assert tree.tokens == len(prefixes(examples))
    assert tokens_of(tree, pairs) == len(prefixes([examples[pair] for pair in pairs]))
    assert Tree(examples, shares=False).tokens == sum(len(tokens[1:]) for *_, tokens in sequences(examples))


@pytest.mark.parametrize("attend", [CPU().attend, partial(attend_to_copies, attend_by_segment)], ids=["cpu", "copies"])
@given(EXAMPLES, st.integers(1, 3), st.sampled_from([0, 40]))
def test_attention_and_its_gradients_are_the_dense_masks(attend, examples, ranks, system):
    packs = packs_of(
        [Example(np.r_[[5] * system, x.prompt].astype(int), x.chosen, x.rejected) for x in examples], ranks
    )
    torch.manual_seed(0)
    for pack in packs:
        shapes = (len(pack.tokens), 4, 8), *[(ranks * len(pack.tokens), 2, 8)] * 2
        inputs, lengths = [torch.randn(x, requires_grad=True) for x in shapes], (pack.query_lengths, pack.key_lengths)
        found = attend(*inputs, Segments(*lengths, key_index=pack.key_index), None)
        expected = dense(inputs[0], *(x[pack.key_index] for x in inputs[1:]), *lengths)
        torch.testing.assert_close(found, expected)
        slope = torch.randn_like(found)
        torch.testing.assert_close(*(torch.autograd.grad(output, inputs, slope) for output in (found, expected)))


@pytest.mark.parametrize("attend", [CPU().attend, partial(attend_to_copies, attend_by_segment)], ids=["cpu", "copies"])
def test_attention_keeps_no_copy_of_a_prompt_for_each_of_many_replies(attend):
    (pack,) = packs_of([Example(np.arange(300), np.array([n, 1]), np.array([99 + n, 1])) for n in range(40)], 1)
    inputs, kept = torch.randn(3, len(pack.tokens), 2, 8, requires_grad=True), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        attend(*inputs, Segments(pack.query_lengths, pack.key_lengths, key_index=pack.key_index), None)
    assert len(pack.key_index) > 50 * len(pack.tokens) and inputs.nbytes <= sum(kept.values()) < 1.1 * inputs.nbytes


@given(EXAMPLES.filter(bool), st.integers(1, 5), st.integers(1, 40), st.integers(1, 3))
def test_a_plan_has_every_pair_once_and_as_many_micro_batches_on_each_rank(examples, ranks, limit, multiple):
    plan = [
        MicroBatcher(ranks, limit, Cost(0.5, 0.1), multiple).micro_batches(Tree(examples), rank)
        for rank in range(ranks)
    ]
    parts = [part for rank in plan for part in rank]
    assert sorted(np.concatenate(parts)) == list(range(len(examples)))
    assert len({len(rank) for rank in plan}) == 1 and len(plan[0]) % multiple == 0
    assert all(len(part) == 1 or len(prefixes([examples[place] for place in part])) <= limit for part in parts)


def shuffled_prompts():
    """Four prompts of 100 tokens, after one of two system prompts, with three pairs each"""
    random = np.random.default_rng(0)
    prompts = [np.r_[[1 + n % 2] * 50, random.integers(1000, size=50)] for n in range(4)]
    return [Example(prompts[n % 4], *random.integers(10**6, size=(2, 11))) for n in random.permutation(12)]


@pytest.mark.parametrize(("ranks", "limit", "computed"), [(1, 170, 640), (4, 999, 640), (2, 999, 540), (1, 280, 540)])
def test_pairs_that_share_land_together(ranks, limit, computed):
    tree = Tree(shuffled_prompts())
    parts = [part for rank in range(ranks) for part in MicroBatcher(ranks, limit).micro_batches(tree, rank)]
    assert sum(tokens_of(tree, part) for part in parts) == computed


def test_scoring_regroups_pairs_by_how_their_prompts_begin():
    examples, index = shuffled_prompts(), np.zeros(12, INDEX)
    index["start"], index["lengths"] = 122 * np.arange(12), examples[0].lengths
    index["prompt_key"] = [x.prompt[-1] for x in examples]
    pairs = PairSet(
        [], index, np.concatenate([np.r_[x.prompt, x.chosen, x.rejected] for x in examples]), [], {}, [], []
    )
    assert [Tree(pairs.examples(batch)).tokens for batch in sharing_batches(pairs, np.arange(12), 7)] == [270, 270]


def test_each_epoch_has_every_pair_once_in_an_order_that_releases_keep():
    batches = [batch.tolist() for batch in training_batches(5, 3, 2, seed=0)]
    assert batches == [[2, 0, 3], [4, 1], [0, 1, 3], [2, 4]]
    grouped = [batch.tolist() for batch in training_batches(5, 3, 2, 0, np.array([7, 8, 7, 9, 8]))]
    assert grouped == [[3, 0, 2], [4, 1], [3, 2, 0], [1, 4]]


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30).map(np.array), st.integers(1, 9))
def test_grouping_keeps_a_prompts_pairs_in_one_step_that_can_hold_them(prompts, size):
    batches = training_batches(len(prompts), size, 1, 0, prompts)
    assert sorted(np.concatenate(batches)) == list(range(len(prompts))) and max(map(len, batches)) <= size
    for prompt in set(prompts):
        assert sum(prompt in prompts[batch] for batch in batches) == -(-(prompts == prompt).sum() // size)
