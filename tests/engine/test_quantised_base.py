"""With lora.quantize=nf4, a run computes what PEFT does on the weights that bitsandbytes quantises."""

import math
import re
import subprocess
import sys

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from nemo_mwpo import UserError
from nemo_mwpo.backends import Ascend
from nemo_mwpo.config.settings import LoraSettings, TrainSettings
from nemo_mwpo.engine.lazy_weights import LazyWeight
from nemo_mwpo.engine.lora import starting_adapter
from nemo_mwpo.models.loading import open_model, open_transformers_model
from nemo_mwpo.models.lora import nf4
from tests.engine.conftest import GRADIENT_RUN, Job
from tests.engine.test_lora import OWN_CODE, SPLIT, assert_step
from tests.support import accelerated, any_model, families, jobs, plain, tiny

NF4 = ["lora.rank=3", "lora.alpha=48", "lora.quantize=nf4"]
SHARDED = "parallel.shard_weights=true"
# Two tensor-parallel ranks divide a block of each row-parallel matrix. The shared expert's 20 inputs make no block.
SIZES = {"hidden_size": 64, "intermediate_size": 192, "moe_intermediate_size": 64, "initializer_range": 0.1}
CASES = {
    "tensor and pipeline": ("llama", 4, [*SPLIT, "parallel.pipeline=2", "train.recompute=true"]),
    "shared heads": ("qwen2", 4, ["parallel.tensor=4"]),
    "experts": ("qwen2_moe", 4, ["parallel.tensor=2", "parallel.context=2", "parallel.expert=2"]),
    "transposed experts": (
        "gpt_oss",
        2,
        [*SPLIT, "parallel.expert_tensor=2", "lora.targets=[q_proj,k_proj,down_proj]"],
    ),
    "transformers": ("gpt_oss", 1, [OWN_CODE]),
    "sharded": ("gpt2", 3, [SHARDED]),
    "sharded experts": ("qwen3_moe", 2, [OWN_CODE, SHARDED, "train.recompute=true"]),
}


def save(folder, family):
    if family == "gpt2":
        return tiny.save_model(folder, family, **SIZES)
    sizes = SIZES | ({"moe_intermediate_size": 192} if family == "gpt_oss" else {})
    return families.save(folder, family, **sizes, num_hidden_layers=2)


def dequantised(folder, target):
    """Saves the model with the matrices of its blocks rounded by bitsandbytes, each in one piece."""
    model = plain.load(folder)
    for name, parameter in model.named_parameters():
        if re.search(r"\.\d+\.", name) and parameter.dim() > 1 and not re.search(r"router|\.gate\.|bias", name):
            is_transposed = model.config.model_type == "gpt2" or (
                model.config.model_type == "gpt_oss" and "experts" in name
            )
            matrix = parameter.data.mT if is_transposed else parameter.data
            if matrix.size(-1) % 64 == 0:
                matrix.copy_(
                    bnb.functional.dequantize_4bit(*bnb.functional.quantize_nf4(matrix.contiguous(), blocksize=64))
                )
    model.save_pretrained(target)
    return target


@pytest.mark.parametrize("case", CASES)
@pytest.mark.wide(but=["tensor and pipeline", "transposed experts", "sharded"])
def test_loss_gradients_replies_and_exports_are_pefts(tmp_path, case):
    family, ranks, layout = CASES[case]
    job, settings = Job(tmp_path, save(tmp_path / "model", family)), [*NF4, *GRADIENT_RUN, "train.epochs=2"]
    own = [x for x in layout if x.startswith(("lora.", "model."))]
    job.run(*settings, *own, "train.max_steps=2", function=_keeping_no_dequantised_weight).succeeded()
    job.run(*settings, *layout, "train.max_steps=3", ranks=ranks, function=_keeping_no_dequantised_weight).succeeded()
    assert job.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    job.model = dequantised(job.model, tmp_path / "dequantised")
    assert_step(job, job.output / "earlier" / "adapter-step-2", plain.load(job.model), 3)
    job.assert_replies_are_greedy({0: plain.load(job.model), 3: job.trained()})


def _keeping_no_dequantised_weight(*arguments):
    """Fails if a matrix is dequantised while an earlier one is in memory, or if a rank holds more than its bytes."""
    from torch.multiprocessing.reductions import StorageWeakRef

    from nemo_mwpo.engine.policy import Policy

    def run(self, *arguments, real=Policy.run, **options):
        last = []

        def dequantise(*arguments, real=nf4.Quantised.dequantise):
            assert all(storage.expired() for storage in last)
            values = real(*arguments)
            last[:] = [StorageWeakRef(values.untyped_storage())]
            return values

        packed = [x for chunk in self.chunks for name, x in chunk.named_parameters() if name.endswith("_packed")]
        assert packed and all(hasattr(x, "to_local") == bool(self.model.sharded) for x in packed)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nf4.Quantised, "dequantise", dequantise)
            return real(self, *arguments, **options)

    Policy.run = run
    jobs.command_line(*arguments)


def test_an_adapter_keeps_its_base_in_every_command(tmp_path):
    job = Job(tmp_path, save(tmp_path / "model", "llama"))
    job.run(*NF4[:2], command="evaluate").succeeded()  # Its stored scores must not serve the 4-bit base.
    run = [*NF4, "method=tr_dpo", "method.sync_steps=1", "train.sample_prompts=0"]
    job.run(*run).succeeded()
    assert job.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    job.run(*run, "lora.quantize=null").refused("another run", "+nf4")
    jobs.fork(tmp_path, "export", str(job.output), str(tmp_path / "export"), "--step", "last").succeeded()
    exported, written = (load_file(x / "model.safetensors") for x in (tmp_path / "export", job.output / "model"))
    torch.testing.assert_close(exported, written, rtol=0, atol=0)

    adapter = job.output / "adapter"
    generates = open_transformers_model(str(adapter), False).load(torch.float32)
    torch.testing.assert_close(generates.state_dict(), job.trained().state_dict(), rtol=0, atol=0)
    validated = job.metrics("validation")[-1]["chosen_logp"]
    merged, further = Job(tmp_path, adapter, "merged"), Job(tmp_path, adapter, "further")
    merged.run(command="evaluate").succeeded()
    further.run(
        "lora.rank=3", "train.max_steps=1", "optim.lr=0", OWN_CODE, function=_keeping_no_dequantised_weight
    ).succeeded()
    assert merged.metrics("validation")[0]["chosen_logp"] == pytest.approx(validated, rel=1e-5)
    assert further.metrics("validation")[0]["chosen_logp"] == pytest.approx(validated, rel=1e-5)
    assert (further.output / "adapter" / "base_quantization.txt").read_text() == "nf4"

    # QLoRA as PEFT's users load it, on bitsandbytes' own layers
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(job.model, quantization_config=config, dtype=torch.float32)
    qlora, tokens = PeftModel.from_pretrained(base, adapter).train(), torch.arange(40)[None]
    torch.testing.assert_close(qlora(tokens).logits, job.trained()(tokens).logits, rtol=0, atol=2e-5)


def test_in_bf16_both_implementations_have_the_base_of_float32(tmp_path):
    model = save(tmp_path / "model", "qwen3_moe")
    run = [*NF4, "train.precision=bf16", "optim.lr=0", "train.max_steps=1"]
    expected = plain.load(dequantised(model, tmp_path / "dequantised")).bfloat16().float().state_dict()
    for name, ranks, layout in (("native", 1, []), ("sharded", 2, [OWN_CODE, SHARDED])):
        job = Job(tmp_path, model, name)
        job.run(*run, *layout, ranks=ranks).succeeded()
        assert job.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        torch.testing.assert_close(job.trained().state_dict(), expected, rtol=0, atol=0)


def test_a_lazy_weight_computes_one_expert_alone_and_cannot_be_changed():
    values, asked = torch.randn(3, 4, 5), []
    weight = LazyWeight(values.to("meta"), values.device, lambda *x: asked.append(x) or values[x], is_stack=True)
    assert torch.equal(weight[torch.tensor(2)].T + 0, values[2].T) and asked == [(2,)]
    with pytest.raises(UserError, match="changes its own weights"):
        weight.div_(2)


def test_a_vision_tower_is_not_quantised(tmp_path):
    folder = any_model.save(tmp_path, "gemma3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nf4, "BLOCK", 8)
        names = open_transformers_model(str(folder), False).with_quantised_base().quantised
    assert all("language_model.layers" in name for name in names)


def test_what_cannot_have_a_4_bit_base_is_refused_by_name(job, monkeypatch):
    with pytest.raises(UserError, match=r"lora\.rank"):
        LoraSettings(quantize="nf4")
    with pytest.raises(UserError, match="not one of nf4"):
        LoraSettings(rank=1, quantize="int4")
    job.run(*NF4).refused("multiple of 64")

    job.model = save(job.folder / "model", "llama")
    job.run(*NF4, function=_without_bitsandbytes).refused("bitsandbytes", "[nf4]")
    model = open_model(str(job.model), "auto", False)[0].with_quantised_base()
    with pytest.raises(UserError, match="transformer_engine=false"):
        starting_adapter.check_quantised_base(model, TrainSettings(transformer_engine=True))
    monkeypatch.setattr(starting_adapter, "current_backend", lambda: Ascend)
    with pytest.raises(UserError, match="ascend"):
        starting_adapter.check_quantised_base(model, TrainSettings())


def _without_bitsandbytes(*arguments):
    nf4.library.cache_clear()
    sys.modules["bitsandbytes"] = None
    jobs.command_line(*arguments)


def test_importing_bitsandbytes_asks_the_hub_for_no_kernel(tmp_path):
    """Without the patch, this fails on a CPU with AVX512-BF16."""
    (tmp_path / "kernels.py").write_text("def get_kernel(*args, **kwargs):\n    raise SystemExit(1)\n")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from nemo_mwpo.models.lora import nf4; nf4.library()"
    found = subprocess.run([sys.executable, "-c", f"{code}; from kernels import get_kernel"], capture_output=True)
    assert (found.returncode, found.stderr) == (0, b"")


def test_sharded_bytes_survive_the_copy_that_cuda_makes_of_bf16(tmp_path):
    model = save(tmp_path / "model", "gpt2")
    run = [*NF4, "train.precision=bf16", "train.max_steps=1", "train.sample_prompts=0"]
    whole, sharded = Job(tmp_path / "whole", model), Job(tmp_path / "sharded", model)
    for job, others in ((whole, []), (sharded, [SHARDED])):
        job.folder.mkdir()
        job.run(*run, *others, ranks=2, function=_copying_as_cuda_does).succeeded()
    for name in ("chosen_logp", "grad_norm"):
        assert sharded.metrics()[0][name] == pytest.approx(whole.metrics()[0][name], rel=1e-5)


def _copying_as_cuda_does(*arguments):
    """Its fused copy goes through float32, which gives every NaN the same bits."""

    def copy(targets, sources, real=torch._foreach_copy_):
        real(targets, sources)
        for target in targets:
            if target.dtype == torch.bfloat16:
                target.view(torch.int16)[target.isnan()] = 0x7FFF

    torch._foreach_copy_ = copy
    jobs.command_line(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_bytes_are_those_of_bitsandbytes(dtype):
    """With values on and beside the midpoints between two levels, and with blocks that are tiny or zero."""
    levels = nf4.library().get_4bit_type("nf4", device="cpu")
    midpoints = (levels[:-1] + levels[1:]) / 2
    edges = torch.cat([levels, midpoints, midpoints.nextafter(levels[1:]), midpoints.nextafter(levels[:-1])])
    values = torch.randn(9000, 64, generator=torch.Generator().manual_seed(0))
    values[:4, : len(edges)], values[:4, len(edges) :] = edges, 0
    values[:4] *= torch.tensor([1, 0.3, 1e-39, 0])[:, None]
    codes, state = nf4.library().quantize_4bit(values.to(dtype).float(), blocksize=64, quant_type="nf4")
    assert nf4.quantise(values.to(dtype)).packed.equal(torch.cat([codes.flatten(), state.absmax.view(torch.uint8)]))


def without_grouping(*arguments):
    from nemo_mwpo.backends.kernels.grouped_matmul import GroupedMatmul

    GroupedMatmul.apply = None
    accelerated.command_line(*arguments)


def test_experts_with_a_matrix_in_4_bits_are_not_dequantised_together(tmp_path):
    """The second matrix's 32 inputs make no block."""
    model = families.save(tmp_path / "model", "qwen3_moe", **SIZES | {"moe_intermediate_size": 32})
    Job(tmp_path, model).run(*NF4, "train.sample_prompts=0", function=without_grouping).succeeded()
