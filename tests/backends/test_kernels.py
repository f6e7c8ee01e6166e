"""What the model families ask of the kernels beyond Llama's needs, against the eager code of `transformers`."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN

from nemo_mwpo import UserError
from nemo_mwpo.backends import Segments
from nemo_mwpo.backends.ascend import Ascend
from nemo_mwpo.backends.cpu import CPU
from nemo_mwpo.backends.kernels.elementwise import GatedActivation, RoPE, WeightedActivation


def modeling(family):
    """gpt-oss marks a `transformers` in which the families' eager code stands in functions."""
    pytest.importorskip("transformers.models.gpt_oss")
    return pytest.importorskip(f"transformers.models.{family}.modeling_{family}")


def assert_same(ours, theirs, inputs, **tolerances):
    outputs = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(*outputs, **tolerances)
    slope = torch.randn_like(outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, slope) for output in outputs), **tolerances)


def eager(segments, query, key, value, sinks=None):
    from transformers.masking_utils import sliding_window_causal_mask_function

    lengths = zip(segments.query_lengths, segments.key_lengths, strict=True)
    sees = sliding_window_causal_mask_function(segments.window or len(key))
    allowed = torch.block_diag(*(sees(0, 0, torch.arange(k - q, k)[:, None], torch.arange(k)) for q, k in lengths))
    layer = SimpleNamespace(num_key_value_groups=query.size(1) // key.size(1), sinks=sinks, training=False)
    heads = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    attend = modeling("gemma2" if sinks is None else "gpt_oss").eager_attention_forward
    scale = segments.scale or query.size(2) ** -0.5
    return attend(layer, *heads, allowed.float().log()[None, None], scaling=scale, softcap=segments.cap)[0][0]


def attention_inputs(segments, value_size=8, has_sinks=False):
    torch.manual_seed(0)
    queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
    shapes = [(queries, 6, 8), (keys, 2, 8), (keys, 2, value_size), *[(6,)] * has_sinks]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_is_eager(attend, segments, **options):
    modeling("gpt_oss")
    inputs = attention_inputs(segments, **options)
    assert_same(lambda *x: attend(*x[:3], segments, *x[3:]), partial(eager, segments), inputs, rtol=1e-5, atol=3e-5)


class SmallBlocks(CPU):
    attention_block = 5


@pytest.mark.parametrize(("cap", "has_sinks"), [(None, False), (1.5, False), (None, True)])
@given(
    lengths=st.lists(st.tuples(st.integers(1, 17), st.integers(0, 9)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 27),
    scale=st.sampled_from([None, 0.6]),
    value_size=st.sampled_from([8, 5]),
)
def test_attention_is_the_eager_one(cap, has_sinks, lengths, window, scale, value_size):
    segments = Segments([n for n, _ in lengths], [sum(both) for both in lengths], window=window, scale=scale, cap=cap)
    assert_is_eager(SmallBlocks().attend, segments, value_size=value_size, has_sinks=has_sinks)


@pytest.mark.parametrize(
    ("kind", "options"), [({"window": 70}, {}), ({"cap": 2.0}, {}), ({}, {"has_sinks": True}), ({}, {"value_size": 4})]
)
def test_ascend_leaves_its_operator_for_all_but_plain_attention(kind, options):
    assert_is_eager(object.__new__(Ascend).attend, Segments([300, 9], [300, 90], **kind), **options)


def test_sinks_far_from_the_scores_take_all_or_nothing():
    segments = Segments([9], [9])
    inputs, sinks = attention_inputs(segments), torch.tensor([1e4] * 3 + [-1e4] * 3, requires_grad=True)
    output = CPU().attend(*inputs, segments, sinks)
    assert not output[:, :3].any() and not torch.autograd.grad(output.sum(), sinks)[0].any()
    torch.testing.assert_close(output[:, 3:], CPU().attend(*inputs, segments)[:, 3:])


def test_under_a_window_the_work_and_what_is_kept_grow_with_the_length_alone():
    def cost(length):
        segments, kept = Segments([length], [length], window=50, cap=2.0), []
        inputs = attention_inputs(segments, has_sinks=True)
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
        with FlopCounterMode(display=False) as counter, hooks:
            CPU().attend(*inputs[:3], segments, inputs[3]).sum().backward()
        assert sum(kept) == sum(tensor.numel() for tensor in inputs) + 6 * length  # and a normaliser for each head
        return counter.get_total_flops()

    assert cost(960) < 2.2 * cost(480)


def test_autocast_does_not_round_the_scores():
    segments = Segments([20], [20], window=5)
    attend = partial(CPU().attend, *attention_inputs(segments), segments)
    assert torch.autocast("cpu")(lambda: attend())().equal(attend())


def test_dropout_is_refused_where_it_would_be_left_out():
    segments = Segments([9], [9], dropout=0.1, window=4)
    with pytest.raises(UserError, match="cannot have dropout"):
        CPU().attend(*attention_inputs(segments), segments)


@pytest.mark.parametrize("turned", [12, 4])
@pytest.mark.parametrize(("family", "interleaved"), [("phi3", False), ("glm4", True)])
def test_rotation_of_a_part_and_in_pairs(family, interleaved, turned):
    torch.manual_seed(0)
    angles, rotate = torch.randn(5, 1, turned // 2), modeling(family).apply_rotary_pos_emb
    cos, sin = 1.2 * angles.cos(), 1.2 * angles.sin()  # YaRN has such a gain.
    assert_same(
        lambda heads: RoPE.apply(heads, cos, sin, interleaved),
        lambda heads: rotate(heads, heads, cos[:, 0].repeat(1, 2), sin[:, 0].repeat(1, 2))[0],
        [torch.randn(5, 3, 12, requires_grad=True)],
    )


@pytest.mark.parametrize("rows", [7, 0])
def test_geglu_is_gemmas(rows):
    torch.manual_seed(0)
    both = (3 * torch.randn(rows, 10)).requires_grad_()
    assert_same(
        lambda x: GatedActivation.apply(x, "gelu_tanh"),
        lambda x: ACT2FN["gelu_pytorch_tanh"](x[:, :5]) * x[:, 5:],
        [both],
    )


@pytest.mark.parametrize("rows", [50, 0])
def test_clamped_swiglu_is_that_of_gpt_oss(rows):
    torch.manual_seed(0)
    both = (4 * torch.randn(rows, 10)).round().div(2).requires_grad_()  # Some are at the limit.
    theirs = partial(modeling("gpt_oss").GptOssExperts._apply_gate, SimpleNamespace(alpha=1.702, limit=2.0))
    assert_same(
        lambda x: WeightedActivation.apply(x, torch.ones(rows, 1), "silu", (1.702, 2.0)),
        lambda x: theirs(torch.stack(x.chunk(2, 1), 2).flatten(1)),
        [both],
    )
