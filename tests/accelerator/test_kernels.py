"""Every kind of attention on the device, and the other kernels, against the plain ones."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from nemo_mwpo.backends import Segments, base, cuda, current_backend
from nemo_mwpo.backends.cuda_scan import fla_scan
from nemo_mwpo.backends.kernels import fusion, self_check
from nemo_mwpo.backends.kernels.blocked_attention import BlockedAttention
from nemo_mwpo.backends.kernels.recurrence.scan import ScanInputs, scan_edges
from nemo_mwpo.doctor.numerics import attention_of, worst_error
from tests.accelerator.conftest import has_every_path
from tests.backends.test_recurrence import random_inputs, token_by_token, tree_of
from tests.support import fusables

LENGTHS = [150, 37, 1, 260], [150, 90, 20, 300]
# Each kind's segments and tensors, and CUDA's kernel for it in bf16
KINDS = {
    "plain": (Segments(*LENGTHS), {}, "flash"),
    "scale": (Segments(*LENGTHS, scale=0.05), {}, "flash"),
    "window": (Segments(*LENGTHS, window=70), {}, "flash"),
    "window of two": (Segments(*LENGTHS, window=2), {}, "flash"),
    "window that hides one key": (Segments(*LENGTHS, window=299), {}, "flash"),
    "window that hides none": (Segments(*LENGTHS, window=300), {}, "flash"),
    "single queries": (Segments([1, 1, 1], [5, 1, 200]), {}, "flash"),
    "single queries in a window": (Segments([1, 1, 1], [5, 1, 200], window=4), {}, "flash"),
    "heads of 256": (Segments(*LENGTHS, window=70), {"head_size": 256, "value_size": 256}, "flash"),
    "heads of 12": (Segments(*LENGTHS), {"head_size": 12, "value_size": 12}, None),
    "narrow values": (Segments(*LENGTHS), {"head_size": 192, "value_size": 128}, "flash"),
    "wide values": (Segments(*LENGTHS), {"value_size": 96}, "flex"),
    "cap": (Segments(*LENGTHS, window=70, cap=1.5), {}, "flex"),
    "sinks": (Segments(*LENGTHS, scale=0.05), {"has_sinks": True}, "flash"),
    "sinks in a window": (Segments(*LENGTHS, window=3), {"has_sinks": True}, "flash"),
    "sinks of single queries": (Segments([1, 1, 1], [5, 1, 200]), {"has_sinks": True}, "flash"),
    "sinks under a cap": (Segments(*LENGTHS, cap=1.5), {"has_sinks": True}, "flex"),
}


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_attention_is_the_dense_mask(kind, dtype, limit, monkeypatch, capsys):
    segments, tensors, wanted = KINDS[kind]
    kernels, attend = [], base.attend_to_copies
    monkeypatch.setattr(base, "attend_to_copies", lambda *given: kernels.append(given[0]) or attend(*given))
    assert attention_of(segments, dtype, **tensors) < limit
    assert "The fast path" not in capsys.readouterr().out
    if has_every_path():
        used = ["flash" if x is cuda.flash_attention else "flex" for x in kernels]
        assert used == ([] if wanted is None else [wanted if dtype == torch.bfloat16 else "flex"])


@pytest.mark.parametrize("cap", [None, 1.5], ids=["flash", "flex"])
@pytest.mark.parametrize("replies", [2, 40])
def test_replies_that_share_a_prompts_keys(replies, cap):
    """With many, the keys' copies are made again in the backward pass, on autograd's thread."""
    backend, own = current_backend(), 300 + np.arange(9 * replies).reshape(replies, 9)
    index = np.concatenate([np.arange(300), *(np.r_[:300, keys] for keys in own)])
    segments = Segments([300, *[9] * replies], [300, *[309] * replies], cap=cap, key_index=index)
    torch.manual_seed(0)
    inputs = [torch.randn(300 + own.size, n, 64).to(backend.device, torch.bfloat16).requires_grad_() for n in (4, 2, 2)]
    outputs = backend.attend(*inputs, segments), BlockedAttention.apply(*inputs, segments, None, 64)
    assert self_check.agree(*([x, *torch.autograd.grad(x, inputs, inputs[0].detach().cos())] for x in outputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_element_wise_work_is_compiled_once_for_any_length(dtype, monkeypatch, capsys):
    graphs, compile_graph = [], fusion.compile_graph
    compiles = fusion.compiles_on(device := current_backend().device)
    assert compiles or not has_every_path()
    monkeypatch.setattr(fusion, "compile_graph", lambda *given: graphs.append(given[0]) or compile_graph(*given))
    for tokens in (1000, 2, 333, 2048):
        for call in (calls := fusables.calls(tokens, dtype, device, 256)).values():
            fusables.assert_is_plain(*call)
    assert "The fast path" not in capsys.readouterr().out
    assert compiles * len(calls) // 2 <= len(graphs) <= len(calls)  # Other tests may have compiled some.


@pytest.mark.parametrize("shape", [(4096, 2048, 3072), (77, 100, 33), (1, 64, 64), (0, 64, 64)])
def test_a_product_is_added_to_its_sum(shape):
    backend, (tokens, rows, columns) = current_backend(), shape
    left, right = (torch.randn(tokens, size, device=backend.device).bfloat16() for size in (rows, columns))
    total = torch.randn(rows + 3, columns, device=backend.device)
    expected = total.cpu().double()
    expected[3:] += left.T.cpu().double() @ right.cpu().double()
    backend.add_matmul(total[3:], left.T, right)
    assert worst_error([(total, expected)]) < (1e-4 if has_every_path() else 1e-2)  # The product is never rounded.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_backward_pass_drops_what_the_forward_pass_did(dtype):
    """The output is linear in the values, so the sum of value · gradient is the output's own."""
    backend = current_backend()
    query, key = torch.randn(2, 200, 2, 64, device=backend.device, dtype=dtype)
    value = torch.eye(200, 64, device=backend.device, dtype=dtype)[:, None].repeat(1, 2, 1).requires_grad_()
    output = backend.attend(query, key, value, Segments([200], [200], dropout=0.5))
    assert 0.4 < (output[64:] == 0).float().mean() < 0.6
    (gradient,) = torch.autograd.grad(output.sum(), value)
    torch.testing.assert_close((gradient * value).float().sum((0, 1)), output.float().sum((0, 1)), rtol=0.02, atol=0)


@pytest.mark.parametrize("gains", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("size", [256, 10])
def test_the_norm_of_bf16_heads_that_are_part_of_a_larger_tensor(gains, size):
    def results(norm, hidden, weight, slope):
        inputs = hidden.requires_grad_(), weight.requires_grad_()
        output = norm(hidden[:, :3], weight, 0.1)
        return [output.detach(), *torch.autograd.grad(output, inputs, slope)]

    def plain(hidden, weight, epsilon):
        return hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight

    torch.manual_seed(0)
    given = torch.randn(70, 5, size).bfloat16(), torch.randn(size).to(gains), torch.randn(70, 3, size).bfloat16()
    expected = results(plain, *(tensor.double() for tensor in given))
    found = results(current_backend().rms_norm, *(tensor.to(current_backend().device) for tensor in given))
    assert [tensor.dtype for tensor in found] == [torch.bfloat16, torch.bfloat16, gains]
    assert worst_error(list(zip(found, expected, strict=True))) < 2**-8  # Each is rounded once.


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("is_delta", [True, False], ids=["delta", "mamba"])
def test_the_scan_of_a_tree_is_the_recurrence(is_delta, dtype, limit):
    backend, (previous, edges) = current_backend(), tree_of([(150, 0), (2, 0.5), (70, 1), (1, 0.3), (64, 0.9)])
    plain = random_inputs(len(previous), decay=0.1, key=128, value=64)
    dtypes = dtype, dtype, dtype, torch.float32, torch.float32
    inputs = ScanInputs(*(x[edges.places].to(backend.device, kind) for x, kind in zip(plain, dtypes, strict=True)))
    kernel = backend.scan_kernel(inputs, is_delta)
    assert (kernel is fla_scan) == (backend.name == "cuda" and dtype == torch.bfloat16 and bool(find_spec("fla")))
    found = scan_edges(kernel, inputs, edges, None, is_delta)[0].cpu().float()
    expected = token_by_token(plain, previous, is_delta)[edges.places]
    results = ([x, *torch.autograd.grad(x, plain, expected.detach())] for x in (found, expected))
    assert all((ours - right).norm() < limit * right.norm() for ours, right in zip(*results, strict=True))
