"""LoRA computes what PEFT does, and PEFT loads what it writes."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

from nemo_mwpo import UserError
from nemo_mwpo.data.batches.order import training_batches
from nemo_mwpo.models.loading import open_model
from tests.engine.conftest import BETA, GRADIENT_RUN, LIKE_SGD, TRAIN, Job
from tests.models.test_convert import TOKENS
from tests.support import any_model, families, jobs, plain, tiny

SPLIT = ["parallel.tensor=2", "parallel.sequence=true"]
OWN_CODE = "model.implementation=transformers"
CASES = {
    "one rank": ("mistral", 1, []),
    "tensor": ("qwen3", 2, ["parallel.tensor=2", "lora.targets=[q_proj,v_proj,up_proj]", "lora.alpha=20.5"]),
    "pipeline": ("qwen3", 4, [*SPLIT, "parallel.pipeline=2", "train.recompute=true"]),
    "shared heads": ("qwen3", 4, ["parallel.tensor=4", "parallel.sequence=true", "lora.targets=[q_proj,v_proj]"]),
    "joined, shared heads": ("phi3", 4, ["parallel.tensor=4"]),
    "joined": ("phi3", 4, ["parallel.tensor=2", "parallel.context=2"]),
    "experts": ("qwen2_moe", 4, [*SPLIT, "parallel.expert=2"]),
    "split experts": ("qwen2_moe", 4, [*SPLIT, "parallel.expert=2", "parallel.expert_tensor=2"]),
    "renamed experts": ("mixtral", 2, ["parallel.expert=2", "lora.targets=[o_proj,gate_proj,up_proj,down_proj]"]),
    "transposed experts": ("gpt_oss", 2, ["parallel.tensor=2", "parallel.expert_tensor=2"]),
    "a stage with nothing to train": ("deepseek_v3", 3, ["parallel.pipeline=3", "lora.targets=[gate_up_proj]"]),
    "latent": ("deepseek_v3", 2, SPLIT),
    "delta net": ("qwen3_5_moe_text", 2, SPLIT),
    "delta net by groups": ("qwen3_next", 2, ["parallel.tensor=2"]),
    "mamba": ("nemotron_h", 2, [*SPLIT, "parallel.expert=2"]),
    "experts beside the MLP": ("gemma4_text", 2, ["parallel.tensor=2"]),
    "transformers": ("gpt2", 2, ["train.recompute=true"]),
    "recurrent": ("mamba2", 1, []),
    "sharded": ("mamba2", 3, ["parallel.shard_weights=true", "train.recompute=true"]),
    "sharded experts": ("qwen3_moe", 2, [OWN_CODE, "parallel.shard_weights=true"]),
    "experts in transformers": ("qwen3_moe", 1, [OWN_CODE]),
}


def save(folder, family):
    return {"gpt2": tiny.save_model, "mamba2": any_model.save}.get(family, families.save)(folder, family)


def in_peft(model, adapter):
    return PeftModel.from_pretrained(plain.load(model), adapter, is_trainable=True).eval()


def assert_step(job, start, reference, step):
    """That ``job``'s last step took the adapter ``start`` where PEFT's gradient does."""
    policy, trained = in_peft(job.model, start), in_peft(job.model, job.output / "adapter")
    rows = [TRAIN[number] for number in training_batches(len(TRAIN), 8, 2, 0)[step - 1]]
    loss, metrics = plain.evaluate(policy, reference, rows, "dpo", BETA)
    loss.backward()
    adapters = {name: parameter for name, parameter in policy.named_parameters() if parameter.requires_grad}
    assert len(adapters) == len(load_file(job.output / "adapter" / "adapter_model.safetensors"))
    norm = torch.cat([parameter.grad.flatten() for parameter in adapters.values()]).norm().item()
    plain.assert_metrics(job.metrics()[-1], metrics | {"grad_norm": norm})
    for name, parameter in adapters.items():
        largest = parameter.grad.abs().max().item()
        assert largest > 1e-5, f"{name} hardly moved, so this proves nothing"
        step = LIKE_SGD["lr"] * parameter.grad / (LIKE_SGD["eps"] + parameter.grad.abs())
        torch.testing.assert_close(trained.get_parameter(name), parameter - step, rtol=0, atol=5e-8 + 1e-5 * largest)
    torch.testing.assert_close(job.trained()(TOKENS).logits, trained(TOKENS).logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.wide(but=["one rank", "tensor", "pipeline", "experts", "mamba", "sharded experts"])
def test_loss_gradients_and_exports_are_pefts(tmp_path, case):
    family, ranks, layout = CASES[case]
    job, settings = Job(tmp_path, save(tmp_path / "model", family)), ["lora.rank=3", "lora.alpha=24", "train.epochs=2"]
    own = [x for x in layout if x.startswith(("lora.", "model."))]
    # B starts as zeros, so A has a gradient only later. The run goes on at the layout under test.
    job.run(*settings, *GRADIENT_RUN, *own, "train.max_steps=2").succeeded()
    job.run(*settings, *GRADIENT_RUN, *layout, "train.max_steps=3", ranks=ranks).succeeded()
    assert_step(job, job.output / "earlier" / "adapter-step-2", plain.load(job.model), 3)


def test_a_seed_gives_one_adapter_at_any_layout_and_checkpoints_hold_it_alone(job):
    settings = ["lora.rank=4", "method=tr_dpo", "method.sync_steps=2", "train.epochs=2", "optim.eps=1e-3"]
    job.run(*settings).succeeded()
    split = Job(job.folder, job.model, "split")
    split.run(*settings, *SPLIT, "parallel.pipeline=2", ranks=8).succeeded()
    split.assert_same_run(job)
    state = json.loads((job.output / "checkpoints" / "step-000004" / "state.json").read_text())
    assert len(state["pieces"]) == 2 * 7 * 2 * 4  # layers, matrices, factors and fields
    config = json.loads((job.output / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], "k_proj" in config["target_modules"]) == (4, 8, True)
    job.run(*settings[1:]).refused("its adapter is", "rank 4")
    job.run(*settings, "lora.alpha=4").refused("alpha 8")


def test_in_bf16_only_the_adapter_has_gradients_and_optimizer_state(job):
    job.run("lora.rank=4", "train.precision=bf16", function=_check_frozen).succeeded()
    assert job.metrics()[0]["loss"] == pytest.approx(0.693147, abs=1e-5)


def _check_frozen(*arguments):
    from nemo_mwpo.engine.optimizer.base import Optimizer

    def step(self, *arguments, real=Optimizer.step):
        for name, parameter in self.policy.chunks[0].named_parameters():
            assert parameter.dtype == torch.bfloat16 and parameter.grad is None
            assert hasattr(parameter, "main_grad") == hasattr(parameter, "main_param") == name.startswith("lora.")
        return real(self, *arguments)

    Optimizer.step = step
    jobs.command_line(*arguments)


def peft_adapter(job, **settings):
    torch.manual_seed(1)
    model = get_peft_model(plain.load(job.model), LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **settings))
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(job.folder / "start")
    return job.folder / "start"


PATTERNS = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 5}}


@pytest.mark.parametrize(
    ("family", "layout"), [("llama", "parallel.tensor=2"), ("llama", OWN_CODE), ("mixtral", "parallel.expert=2")]
)
def test_an_adapter_is_trained_further(tmp_path, family, layout):
    job = Job(tmp_path, save(tmp_path / "model", family))
    start = peft_adapter(job, target_modules="all-linear", **PATTERNS)
    job.run(f"model.name={start}", "lora.rank=4", *GRADIENT_RUN, "train.max_steps=1", layout, ranks=2).succeeded()
    assert job.metrics()[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    assert_step(job, start, in_peft(job.model, start), 1)


@pytest.mark.parametrize(
    ("family", "layout", "saved"),
    [
        ("phi3", "parallel.tensor=2", ["lm_head", "norm"]),
        ("gpt_oss", "parallel.expert=2", None),
        ("gpt2", OWN_CODE, ["ln_f"]),
    ],
)
@pytest.mark.wide(but=["gpt_oss-parallel.expert=2-None"])
def test_an_adapter_is_merged_and_trained_in_full(tmp_path, family, layout, saved):
    job = Job(tmp_path, save(tmp_path / "model", family))
    experts = ["experts.gate_up_proj", "experts.down_proj"] if family == "gpt_oss" else None
    start = peft_adapter(job, target_modules="all-linear", modules_to_save=saved, target_parameters=experts)
    job.run(f"model.name={start}", *GRADIENT_RUN, layout, ranks=2).succeeded()
    merged = in_peft(job.model, start).merge_and_unload()
    merged.config.tie_word_embeddings &= family != "phi3"
    merged.save_pretrained(tmp_path / "merged")
    job.model = tmp_path / "merged"
    job.assert_matches_plain("dpo")


def test_what_cannot_be_followed_is_refused_by_name(job):
    job.run("lora.rank=4", "lora.targets=[qproj]").refused("qproj", "q_proj")
    start = peft_adapter(job, target_modules=["q_proj"], modules_to_save=["norm"])
    job.run(f"model.name={start}", "lora.rank=8").refused("lora.rank=4")
    job.run(f"model.name={start}", "lora.rank=4").refused("modules_to_save")
    config = (start / "adapter_config.json").read_text()
    for changes, phrase in [
        ({"use_dora": True}, "use_dora=true"),
        ({"lora_alpha": None}, "must be numbers"),
        ({"alpha_pattern": {"*q_proj": 3}}, "cannot be read"),
        ({"r": 8}, "at rank 4"),
        ({"target_modules": ["v_proj"]}, "q_proj"),
        ({"layers_to_transform": [0]}, "layers.1"),
    ]:
        (start / "adapter_config.json").write_text(json.dumps(json.loads(config) | changes))
        with pytest.raises(UserError, match=phrase):
            open_model(str(start), "auto", False)


def test_an_adapter_is_refused_once_its_base_has_changed(tmp_path):
    job = Job(tmp_path, tiny.save_model(tmp_path / "model"))
    job.run("lora.rank=2").succeeded()
    other = Job(tmp_path, job.output / "adapter", "other")
    other.run(command="evaluate").succeeded()
    tiny.save_model(job.model, seed=1)
    other.run(command="evaluate").refused("other weights")


@pytest.mark.parametrize("rank", [4, "null"])
def test_an_adapter_keeps_what_text_does_not_reach(tmp_path, rank):
    job = Job(tmp_path, any_model.save(tmp_path / "model", "gemma3"))
    start = peft_adapter(job, target_modules=["q_proj"])
    job.run(f"model.name={start}", f"lora.rank={rank}", "train.max_steps=1").succeeded()
    expected = in_peft(job.model, start).merge_and_unload().model.vision_tower.state_dict()
    torch.testing.assert_close(job.trained().model.vision_tower.state_dict(), expected)
