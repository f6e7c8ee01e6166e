"""What can be checked of the Ascend backend without an NPU, against the real torch-npu wheel.

None of this proves numerics on one: `nemo-mwpo doctor` does. scripts/install unpacks the wheel beside the
environment's packages, since among them it would break `import torch`.
"""

import functools
import itertools
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nemo_mwpo.backends import ascend, ascend_kernels
from nemo_mwpo.backends.kernels import elementwise, fusion
from tests.support import attention, fusables, jobs

WHEEL = Path(sys.prefix, "torch-npu")
WITH_WHEEL = {"PYTHONPATH": os.pathsep.join([str(WHEEL), *filter(None, [os.environ.get("PYTHONPATH")])])}
CANN = ("hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
needs_cpu_build = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="torch-npu loads only in torch's CPU build")


@pytest.fixture(scope="module")
def operators():
    return (WHEEL / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").read_text()


def fusion_attention(x):
    assert (x.input_layout, x.sparse_mode, x.head_num) == ("TND", 3, x.query.size(1))
    assert x.atten_mask.dtype == torch.bool and x.atten_mask.equal(torch.ones(2048, 2048).triu(1).bool())
    assert x.keep_prob == 1 and len(x.actual_seq_qlen) <= 1000
    lengths = [[b - a for a, b in itertools.pairwise([0, *ends])] for ends in (x.actual_seq_qlen, x.actual_seq_kvlen)]
    assert min(lengths[0]) > 0  # so the offsets have no leading zero
    return attention.dense(x.query, x.key, x.value, *lengths, x.scale), *[torch.empty(0)] * 3, 0, 0, 0


def rms_norm(x):
    assert x.self.dtype == x.gamma.dtype and x.self.dim() >= 2
    rstd = (x.self.float().square().mean(-1, keepdim=True) + x.epsilon).rsqrt()
    return (x.self * rstd * x.gamma).to(x.self.dtype), rstd


def rms_norm_backward(x):
    assert x.rstd.dtype == torch.float32
    scaled = x.dy.float() * x.gamma
    grad = x.rstd * (scaled - x.self * x.rstd**2 * (scaled * x.self).mean(-1, keepdim=True))
    return grad.to(x.self.dtype), (x.self * x.rstd * x.dy).flatten(0, -2).sum(0)


def rotary_mul(x):
    _, tokens, _, size = x.self.shape
    assert x.r1.shape == x.r2.shape == (1, tokens, 1, size) and x.self.dtype == x.r1.dtype == x.r2.dtype
    if x.rotary_mode == "half":
        turned = torch.cat([-x.self[..., size // 2 :], x.self[..., : size // 2]], -1)
    else:
        assert x.rotary_mode == "interleave"
        turned = torch.stack([-x.self[..., 1::2], x.self[..., ::2]], -1).flatten(-2)
    return x.r1 * x.self + x.r2 * turned


def swiglu(x):
    gate, up = x.self.chunk(2, x.dim)
    return gate * gate.sigmoid() * up


def swiglu_backward(x):
    gate, up = x.self.float().chunk(2, x.dim)
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([x.grad_output * up * slope, x.grad_output * gate * gate.sigmoid()], x.dim).to(x.self.dtype)


def grouped_matmul(x):
    (left,), (right,) = x.x, x.weight
    assert x.group_list.dtype == torch.int64 and x.group_list_type == 0 and x.split_item in (2, 3)
    groups = [slice(*ends) for ends in itertools.pairwise([0, *x.group_list.tolist()])]
    if x.group_type == 0:
        return [torch.cat([left[rows] @ matrix for rows, matrix in zip(groups, right, strict=True)])]
    assert x.group_type == 2 and left.T.is_contiguous()  # Only MindSpeed documents this mode.
    return [torch.stack([left[:, rows] @ right[rows] for rows in groups])]


DOCUMENTED = (fusion_attention, rms_norm, rms_norm_backward, rotary_mul, swiglu, swiglu_backward, grouped_matmul)


@pytest.fixture(scope="module")
def documented(operators):
    """Operators with the wheel's own schemas, which on a CPU do what its documentation says."""
    library = torch.library.Library("documented", "DEF")

    def define(compute):
        name = f"npu_{compute.__name__}"
        schema = re.search(rf"func: ({name}\(.*)", operators)[1]
        defaults = {p.name: p.default_value for p in torch._C.parse_schema(schema).arguments}

        def call(*args, **kwargs):
            return compute(SimpleNamespace(**defaults | dict(zip(defaults, args, strict=False)) | kwargs))

        library.define(schema)
        library.impl(name, call, "CompositeImplicitAutograd")
        return name, getattr(torch.ops.documented, name)

    yield SimpleNamespace(**dict(map(define, DOCUMENTED)))
    library._destroy()


@contextmanager
def backend_with(documented, **changed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ascend_kernels, "torch_npu", lambda: SimpleNamespace(**vars(documented) | changed))
        for name in ("_fusion_is_right", "_grouped_matmul_is_right"):
            patch.setattr(ascend, name, functools.cache(getattr(ascend, name).__wrapped__))
        patch.setattr(fusion, "_device_kernels", {})
        fusion.use_device_kernels(ascend_kernels.ELEMENTWISE)
        yield object.__new__(ascend.Ascend)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=4))
def test_our_arguments_fit_the_schema_and_ask_for_the_dense_mask(documented, segments):
    with backend_with(documented):
        attention.assert_is_dense(ascend.fusion_attention, segments)


def test_more_segments_than_one_call_takes(documented):
    with backend_with(documented):
        attention.assert_is_dense(ascend.fusion_attention, [(1, n % 2) for n in range(1003)])


@pytest.mark.parametrize("fault", [None, "scale", "gradient", "error"])
def test_the_operator_is_taken_only_if_it_equals_the_plain_path(documented, capsys, fault):
    calls = []

    def operator(query, key, value, *arguments, **options):
        calls.append(len(query))
        if fault == "error":
            raise RuntimeError("call aclnnFlashAttentionVarLenScore failed")
        if fault == "scale":
            del options["scale"]
        if fault == "gradient":
            key = 2 * key - key.detach()
        return documented.npu_fusion_attention(query, key, value, *arguments, **options)

    with backend_with(documented, npu_fusion_attention=operator) as backend:
        for _ in range(2):
            attention.assert_is_dense(backend.attend, [(5, 3), (9, 0)])
    assert len(calls) == (1 if fault else 3)  # One is the check.
    assert capsys.readouterr().out.count("The fast path for fused attention is off") == bool(fault)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_elementwise_operators_serve_every_call_that_they_can(documented, capsys, dtype):
    served = set()
    with backend_with(documented):
        for name, (function, *arguments) in fusables.calls(9, dtype).items():
            if name.startswith("rms_norm"):
                fusables.assert_is_plain(function, *arguments)  # with a float32 weight, as Gemma has
                arguments[1] = arguments[1].to(dtype)
            fusables.assert_is_plain(function, *arguments)
            kernel = ascend_kernels.ELEMENTWISE.get(function)
            if kernel and kernel(*arguments) is not None:
                served.add(name)
    left = [name for name in fusables.calls(2, dtype) if name not in served]
    assert all(re.search("GELU|clamped|ReLU|convolve|tile", name) for name in left), left
    assert not capsys.readouterr().out


def test_a_wrong_operator_is_left_though_the_first_call_would_not_show_it(documented, capsys):
    def swapped(grad_output, gate_up, dim):
        return documented.npu_swiglu_backward(grad_output, gate_up, dim).roll(8, dim)

    with backend_with(documented, npu_swiglu_backward=swapped):
        for grad_output in (torch.zeros(5, 8), torch.ones(5, 8)):
            fusables.assert_is_plain(elementwise.gated_backward, torch.randn(5, 16), grad_output, "silu")
    assert capsys.readouterr().out.count("The fast path for gated_backward is off") == 1


def test_the_grouped_matmul_is_taken_only_if_it_equals_the_loop(documented, capsys):
    def doubled(*arguments, **options):
        return [2 * documented.npu_grouped_matmul(*arguments, **options)[0]]

    weight = torch.empty(16, 8, dtype=torch.bfloat16)
    with backend_with(documented) as backend:
        assert backend.grouped_kernel(weight, 2) and not backend.grouped_kernel(weight, 1)
    with backend_with(documented, npu_grouped_matmul=doubled) as backend:
        assert not backend.grouped_kernel(weight, 2)
    assert capsys.readouterr().out.count("The fast path for experts is off") == 1


@pytest.mark.parametrize("name", ["_fused_adamw_", "_foreach_norm.Scalar", "silu_backward.grad_input", "lerp_.Scalar"])
def test_our_less_common_operations_have_kernels(operators, name):
    assert f"func: {name}(" in operators


@needs_cpu_build
def test_torch_npu_without_cann_gets_a_message(tmp_path):
    outcome = jobs.spawn(tmp_path, "-m", "nemo_mwpo", "doctor", environments=[WITH_WHEEL])
    outcome.refused("torch-npu is installed", "libhccl.so", "CANN")


AFTER_THE_REDIRECT = """
import sys

import torch
from megatron.core.tensor_parallel import random  # before the redirect, as a user's program might

from nemo_mwpo import backends
from nemo_mwpo.engine.megatron_setup import set_up_megatron

assert not backends.Ascend.present()  # The wheel loads, and finds no device.
backends._current = backends.Ascend()
set_up_megatron()

import torch_npu
from megatron.core import utils
from megatron.core.optimizer import distrib_optimizer

assert "hccl" in torch.distributed.Backend.backend_list
assert torch.distributed.gather_object.__module__.startswith("torch_npu")
assert all(callable(getattr(torch_npu, f"npu_{name}")) for name in sys.argv[1:])
assert distrib_optimizer.torch.cuda.current_device is torch_npu.npu.current_device
assert random.device_ctx_manager is torch_npu.npu.device
assert eval("torch.zeros(1).type()", vars(distrib_optimizer)) == "torch.cuda.FloatTensor"
utils.torch.cuda.nvtx.range_push("range")
torch.save(torch.ones(1), "cuda.pt")
assert torch.load("cuda.pt") == 1
assert not backends.CUDA.present()
"""


@needs_cpu_build
@pytest.mark.wide
def test_the_real_wheel_loads_and_its_redirect_is_mended(tmp_path):
    """CANN's libraries are stood in for by empty ones."""

    def build(symbols):
        (tmp_path / "cann.c").write_text("".join(f"int {symbol}() {{ return 0; }}\n" for symbol in symbols))
        for name in CANN:
            subprocess.run(["gcc", "-shared", "-fPIC", "cann.c", "-o", f"lib{name}.so"], cwd=tmp_path, check=True)

    build([])
    env = WITH_WHEEL | {"LD_LIBRARY_PATH": f"{tmp_path}:{torch.__path__[0]}/lib", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    listing = subprocess.check_output(["ldd", "-r", *WHEEL.glob("torch_npu/_C*.so")], env=os.environ | env, text=True)
    build(set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", listing)))
    jobs.spawn(tmp_path, "-c", AFTER_THE_REDIRECT, *(x.__name__ for x in DOCUMENTED), environments=[env]).succeeded()
