"""The KV cache, filled a few tokens at a time, against attention over whole sequences."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_mwpo.backends import CPU, Segments
from nemo_mwpo.backends.kernels.cached_attention import KVCache, Span


def cache_for(inputs, rows, length):
    cache = KVCache(CPU().attend)
    cache.attend(0, *(x[:1] for x in inputs), Segments([], []), None)
    cache.allocate(rows, length)
    return cache


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize(("cap", "has_sinks"), [(None, False), (1.5, True)])
def test_prefill_and_steps_attend_as_whole_sequences_do(window, cap, has_sinks):
    torch.manual_seed(0)
    inputs = torch.randn(30, 4, 8), torch.randn(30, 2, 8), torch.randn(30, 2, 6)
    sinks, scores = torch.randn(4) if has_sinks else None, Segments([], [], window=window, scale=0.5, cap=cap)
    expected = CPU().attend(*inputs, replace(scores, query_lengths=[20, 10], key_lengths=[20, 10]), sinks)
    cache = cache_for(inputs, 2, 20)
    assert cache.token_bytes() == [4 * 2 * (8 + 6)]
    prefill = [[(0, 0, 1)], [(0, 1, 11)], [(0, 11, 18), (1, 0, 3)], [(1, 3, 4)], [(1, 4, 8)]]
    for spans in [*prefill, [(0, 18, 19), (1, 8, 9)], [(0, 19, 20), (1, 9, 10)]]:
        places = [20 * row + position for row, start, stop in spans for position in range(start, stop)]
        cache.move_to([Span(*span) for span in spans])
        found = cache.attend(0, *(x[[*places, 0]] for x in inputs), scores, sinks)  # with a token of padding
        torch.testing.assert_close(found[:-1], expected[places])
        assert not found[-1].any()


def test_a_long_pass_holds_no_score_for_each_query_and_key():
    inputs, sizes = torch.randn(3, 4096, 1, 8), []
    cache = cache_for(inputs, 1, 4096)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    cache.move_to([Span(0, 0, 4096)])
    with Sizes():
        cache.attend(0, *inputs, Segments([], []), None)
    assert max(sizes) <= CPU.attention_block * 4096
