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

from nemo_mwpo.backends import ascend
from tests.support import attention, jobs

WHEEL = Path(sys.prefix, "torch-npu")
WITH_WHEEL = {"PYTHONPATH": os.pathsep.join([str(WHEEL), *filter(None, [os.environ.get("PYTHONPATH")])])}
CANN = ("hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")
needs_cpu_build = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="torch-npu loads only in torch's CPU build")


@pytest.fixture(scope="module")
def operators():
    return (WHEEL / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").read_text()


@pytest.fixture(scope="module")
def documented(operators):
    """An operator with the wheel's own schema, which on a CPU does what its documentation says."""
    schema = re.search(r"func: (npu_fusion_attention\(.*)", operators)[1]
    parameters = torch._C.parse_schema(schema).arguments

    def compute(*args, **kwargs):
        x = {p.name: p.default_value for p in parameters} | dict(zip([p.name for p in parameters], args, strict=False))
        x |= kwargs
        assert (x["input_layout"], x["sparse_mode"], x["head_num"]) == ("TND", 3, x["query"].size(1))
        assert x["atten_mask"].dtype == torch.bool and x["atten_mask"].equal(torch.ones(2048, 2048).triu(1).bool())
        assert x["keep_prob"] == 1 and len(x["actual_seq_qlen"]) <= 1000
        lengths = [[b - a for a, b in itertools.pairwise([0, *x[f"actual_seq_{side}len"]])] for side in ("q", "kv")]
        assert min(lengths[0]) > 0  # so the offsets have no leading zero
        output = attention.dense(x["query"], x["key"], x["value"], *lengths, x["scale"])
        return output, *[torch.empty(0)] * 3, 0, 0, 0

    library = torch.library.Library("documented", "DEF")
    library.define(schema)
    library.impl("npu_fusion_attention", compute, "CompositeImplicitAutograd")
    yield torch.ops.documented.npu_fusion_attention
    del library


@contextmanager
def backend_with(operator):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ascend, "_torch_npu", lambda: SimpleNamespace(npu_fusion_attention=operator))
        patch.setattr(ascend, "_fusion_is_right", functools.cache(ascend._fusion_is_right.__wrapped__))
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
        return documented(query, key, value, *arguments, **options)

    with backend_with(operator) as backend:
        for _ in range(2):
            attention.assert_is_dense(backend.attend, [(5, 3), (9, 0)])
    assert len(calls) == (1 if fault else 3)  # One is the check.
    assert capsys.readouterr().out.count("The fast path for fused attention is off") == bool(fault)


@pytest.mark.parametrize("name", ["_fused_adamw_", "_foreach_norm.Scalar", "silu_backward.grad_input", "lerp_.Scalar"])
def test_our_less_common_operations_have_kernels(operators, name):
    assert f"func: {name}(" in operators


@needs_cpu_build
def test_torch_npu_without_cann_gets_a_message(tmp_path):
    outcome = jobs.spawn(tmp_path, "-m", "nemo_mwpo", "doctor", environments=[WITH_WHEEL])
    outcome.refused("torch-npu is installed", "libhccl.so", "CANN")


AFTER_THE_REDIRECT = """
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
assert torch_npu.npu_fusion_attention and torch.ops.npu.npu_fusion_attention.default._schema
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
    jobs.spawn(tmp_path, "-c", AFTER_THE_REDIRECT, environments=[env]).succeeded()
