"""Every kind of call that the models make of the `fusable` functions, for any number of tokens."""

import torch

from nemo_mwpo.backends.kernels import elementwise
from nemo_mwpo.backends.kernels.recurrence import convolution
from nemo_mwpo.scoring import head

CLAMP = (1.702, 0.75)


def calls(tokens, dtype, device="cpu", size=64):
    """By name, a function and its arguments. A tile's width, and where its bias begins, vary with the tokens too."""
    generator, width = torch.Generator().manual_seed(tokens), size + 3 * tokens

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    cos, sin, wide = *random(2, tokens, 1, 32, dtype=torch.float32), random(2, tokens, dtype=torch.float32)
    heads, hidden, both = random(tokens, 4, 6, 64), random(tokens, 1, size), random(tokens, 1, 2 * size)
    gain, scale, slope = random(size, dtype=torch.float32), wide[0].abs().view(-1, 1, 1), random(tokens, 1, size)
    weights = wide[1, :, None].abs()
    logits, bias = random(tokens, width), random(tokens + width)[tokens:]
    labels = torch.randint(-width // 2, 2 * width, (tokens,), generator=generator).to(device)
    with_history, taps = random(tokens + 3, size), random(4, size, dtype=torch.float32)
    return {
        "rotate": (elementwise.rotate, heads[:, :, :4].flatten(1, 2), cos, sin, False, 1),
        "rotate, strided": (elementwise.rotate, heads[:, :, 4], cos, sin, False, -1),
        "rotate, a part in pairs": (elementwise.rotate, heads[:, :, 4], cos[..., :16], sin[..., :16], True, 1),
        "gated": (elementwise.gated, both, "silu"),
        "gated, GELU": (elementwise.gated, both, "gelu_tanh"),
        "weighted, clamped": (elementwise.weighted, both[:, 0], weights, "silu", CLAMP),
        "gated_backward": (elementwise.gated_backward, both, slope, "silu"),
        "gated_backward, GELU": (elementwise.gated_backward, both, slope, "gelu_tanh"),
        "weighted": (elementwise.weighted, both[:, 0], weights, "silu", None),
        "weighted_backward": (elementwise.weighted_backward, both[:, 0], weights, slope[:, 0], "silu", None),
        "weighted_backward, clamped": (elementwise.weighted_backward, both[:, 0], weights, slope[:, 0], "silu", CLAMP),
        "rms_norm": (elementwise.rms_norm, hidden, gain, 1e-6),
        "rms_norm_backward": (elementwise.rms_norm_backward, hidden, gain, scale, slope, True),
        "rms_norm_backward, frozen": (elementwise.rms_norm_backward, hidden, gain, scale, slope, False),
        "gated, squared ReLU": (elementwise.gated, hidden, "relu2"),
        "gated_backward, squared ReLU": (elementwise.gated_backward, hidden, slope, "relu2"),
        "convolve": (convolution.convolve, with_history, taps, None),
        "convolve_backward": (convolution.convolve_backward, with_history, taps, gain, slope[:, 0]),
        "tile_sums": (head.tile_sums, logits, None, labels, None, False),
        "tile_sums, with all": (head.tile_sums, logits, bias, labels, 3.0, True),
        "tile_gradients": (head.tile_gradients, logits, None, labels, None, wide[0] + 9, wide[1]),
        "tile_gradients, with all": (head.tile_gradients, logits, bias, labels, 3.0, wide[0] + 9, wide[1]),
    }


def assert_is_plain(function, *arguments):
    """And that it changes no argument."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    before, found = [x.clone() for x in tensors], function(*arguments)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    tolerance = 1e-5 if tensors[0].dtype == torch.float32 else 2e-2
    results = (x if isinstance(x, tuple) else (x,) for x in (found, function.__wrapped__(*arguments)))
    for ours, plain in zip(*results, strict=True):
        assert (ours is None) == (plain is None)
        if plain is not None:  # With other strides, even of an axis of one, the next product would be a slow bmm.
            largest = plain.abs().max().item()
            torch.testing.assert_close(ours, plain, rtol=tolerance, atol=tolerance * largest, check_stride=True)
