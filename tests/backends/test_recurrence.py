"""The convolution and the scan over a prefix tree equal a token-by-token recurrence on each of its sequences."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu

from nemo_mwpo.backends.kernels.recurrence.chunked_scan import chunked_scan
from nemo_mwpo.backends.kernels.recurrence.convolution import convolve_edges
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, scan_edges
from nemo_mwpo.backends.kernels.recurrence.scan_check import ScanSpec, matches_chunked

GROUPS, HEADS, KEY, VALUE = 2, 4, 5, 3
# Each branch's length, and where among the earlier tokens it forks. Some are shorter than a convolution, and some
# longer than a chunk.
BRANCHES = st.lists(st.tuples(st.sampled_from([1, 1, 2, 3, 7, 64, 70]), st.floats(0, 1)), min_size=1, max_size=6)


def tree_of(branches):
    """The token before each one, and the edges."""
    previous = []
    for length, place in branches:
        start = len(previous)
        previous += [round(place * start) - 1, *range(start, start + length - 1)]
    return previous, Edges.of_tree(np.array(previous), np.arange(len(previous)))


def random_inputs(tokens, decay=1.0, key=KEY, value=VALUE):
    torch.manual_seed(tokens)
    vectors = [torch.randn(tokens, *shape) for shape in ((GROUPS, key), (GROUPS, key), (HEADS, value))]
    tensors = *vectors, -decay * torch.rand(tokens, HEADS), torch.rand(tokens, HEADS)
    return ScanInputs(*(tensor.requires_grad_() for tensor in tensors))


def token_by_token(inputs, previous, is_delta):
    states, outputs = {-1: torch.zeros(HEADS, inputs.key.size(2), inputs.value.size(2)).double()}, []
    for token, (query, key, value, log_decay, strength) in enumerate(zip(*(x.double() for x in inputs), strict=True)):
        query, key = (x.repeat_interleave(HEADS // GROUPS, 0)[:, :, None] for x in (query, key))
        state = states[previous[token]] * log_decay.exp()[:, None, None]
        if is_delta:
            query, key = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
            query, value = query / key.size(1) ** 0.5, value - (key * state).sum(1)
        states[token] = state + key * (strength[:, None] * value)[:, None]
        outputs.append((query * states[token]).sum(1))
    return torch.stack(outputs).float()


def assert_same(found, expected, leaves):
    slope = torch.randn_like(expected)
    results = ([x, *torch.autograd.grad(x, leaves, slope)] for x in (found, expected))
    for ours, plain in zip(*results, strict=True):
        torch.testing.assert_close(ours, plain, rtol=0, atol=3e-5 * max(1, plain.abs().max().item()))


@pytest.mark.parametrize("is_delta", [True, False])
@settings(max_examples=20, deadline=None, derandomize=True)
@given(BRANCHES, st.sampled_from([16, 128, 2048]), st.sampled_from([0.01, 1, 10]))
def test_the_scan(is_delta, branches, block, decay):
    previous, edges = tree_of(branches)
    inputs = random_inputs(len(previous), decay)
    in_order = ScanInputs(*(tensor[edges.places] for tensor in inputs))
    found, _ = scan_edges(partial(chunked_scan, block=block), in_order, edges, None, is_delta)
    assert_same(found, token_by_token(inputs, previous, is_delta)[edges.places], inputs)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(BRANCHES, st.sampled_from([1, 16, 2048]), st.integers(1, 4))
def test_the_convolution(branches, block, taps):
    previous, edges = tree_of(branches)
    torch.manual_seed(0)
    leaves = inputs, weight, bias = [torch.randn(x, requires_grad=True) for x in ((len(previous), 6), (6, taps), (6,))]
    padded, before = torch.cat([inputs, torch.zeros(1, 6)]), np.array([*previous, -1])
    rows, total = np.arange(len(previous)), bias
    for tap in reversed(range(taps)):
        rows, total = before[rows], total + padded[rows] * weight[:, tap]
    found, _ = convolve_edges(inputs.view(-1, 2, 3), weight, bias, edges, None, [1, 2], block)
    assert_same(torch.cat(found, 2).flatten(1), silu(total)[edges.places], leaves)


@pytest.mark.parametrize("is_delta", [True, False])
def test_the_scan_saves_only_its_inputs_and_a_state_for_each_block(is_delta):
    inputs, saved = random_inputs(1024), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        chunked_scan(inputs, [1024], None, is_delta, block=128)
    assert sum(saved) == sum(x.numel() for x in inputs) + 8 * HEADS * KEY * VALUE


@pytest.mark.parametrize("is_delta", [True, False])
def test_the_check_passes_a_right_kernel_and_fails_one_that_gives_states_no_gradient(is_delta):
    def without_that_gradient(inputs, lengths, states, is_delta):
        return chunked_scan(inputs, lengths, None if states is None else states.detach() + 0 * states, is_delta, 64)

    spec = ScanSpec(torch.device("cpu"), torch.bfloat16, (GROUPS, 16), (HEADS, 16), is_delta)
    assert matches_chunked(partial(chunked_scan, block=32), spec)
    assert not matches_chunked(without_that_gradient, spec)
