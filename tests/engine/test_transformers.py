"""Models that their own transformers code computes, through the real commands."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine.conftest import BETA, GRADIENT_RUN, TRAIN, Job
from tests.support import any_model, jobs, own_code, plain, tiny

TRANSFORMERS = "model.implementation=transformers"
ONE_STEP = ["method=cpo", *GRADIENT_RUN, "data.validation=null"]


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def test_gpt2_as_the_hub_has_it(tmp_path, llama):
    """With dropout, a stored mask, no prefix on its names, no padding token, and here a native reference."""
    model = any_model.save(tmp_path / "gpt2", "gpt2", resid_pdrop=0.5)
    mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    rewrite(model, lambda tensors: {name.removeprefix("transformer."): x for name, x in tensors.items()} | mask)
    own_code.change(model / "tokenizer_config.json", pad_token=None)
    job = Job(tmp_path, model)
    output = job.run("method=mwpo", *GRADIENT_RUN, f"reference.name={llama}", ranks=2).succeeded().output
    assert "in the transformers implementation (gpt2 is not a native family)" in output
    assert f"Reference: {llama}, in the megatron implementation" in output
    assert "runs on packed pairs, with the tiled output head" in output
    job.assert_matches_plain("mwpo", reference=llama)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, job.output / "model"))
    assert before.keys() == after.keys()
    assert torch.equal(after["h.0.attn.bias"], mask["h.0.attn.bias"])


def test_a_native_type_gives_the_native_result_and_does_not_resume_as_it(tmp_path):
    noisy = {"router_jitter_noise": 0.5, "output_router_logits": True, "router_aux_loss_coef": 1.0}
    model = tiny.save_model(tmp_path / "mixtral", "mixtral", num_local_experts=4, sliding_window=12, **noisy)
    native, job = Job(tmp_path, model, "native"), Job(tmp_path, model)
    native.run(*GRADIENT_RUN).succeeded()
    job.run(*GRADIENT_RUN, TRANSFORMERS, "train.recompute=true").succeeded()
    for found, expected in zip(job.metrics(), native.metrics(), strict=True):
        plain.assert_metrics(found, {name: expected[name] for name in ("loss", "grad_norm", "chosen_logp")})
    exports = [load_file(run.output / "model/model.safetensors") for run in (job, native)]
    torch.testing.assert_close(*exports, rtol=0, atol=1e-5)
    assert "in the transformers implementation (the run began so)" in job.run(*GRADIENT_RUN).succeeded().output
    native.run(*GRADIENT_RUN, TRANSFORMERS).refused("trained with the megatron implementation")


def test_experts_of_any_size_train_in_bf16_through_transformers(tmp_path):
    job = Job(tmp_path, tiny.save_model(tmp_path / "mixtral", "mixtral", num_local_experts=4, intermediate_size=20))
    job.run(TRANSFORMERS, "train.precision=bf16", "train.max_steps=1").succeeded()
    assert job.metrics()[0]["loss"] == pytest.approx(math.log(2), abs=0.02) and job.metrics()[0]["grad_norm"] > 0


def test_tr_dpo_resumes_on_padded_rows_at_another_size(tmp_path):
    job = Job(tmp_path, any_model.save(tmp_path / "bloom", "bloom"))
    overrides = [
        "method=tr_dpo",
        f"method.sync_steps={plain.SYNC_STEPS}",
        *GRADIENT_RUN,
        "optim.lr=10",
        "train.epochs=2",
    ]
    assert "runs on padded rows" in job.run(*overrides, "train.max_time=0", ranks=2).succeeded().output
    job.run(*overrides).succeeded()
    job.assert_matches_plain("tr_dpo", epochs=2, lr=10)


def test_bf16_with_parameters_that_stay_in_float32(tmp_path):
    model = any_model.save(tmp_path / "model", "deepseek_v2")
    job = Job(tmp_path, model)
    job.run("train.precision=bf16", "optim.lr=1e-5", "train.max_steps=1", "data.validation=null", ranks=2).succeeded()
    before, after = (load_file(folder / "model.safetensors") for folder in (model, job.output / "model"))
    assert {name for name in after if after[name].dtype == torch.float32} == {x for x in after if "mlp.gate." in x}
    assert json.loads((job.output / "model/config.json").read_text())["dtype"] == "bfloat16"
    for name, tensor in after.items():
        torch.testing.assert_close(tensor, before[name].to(tensor.dtype), rtol=2**-7, atol=2e-5)
        assert tensor.dtype == torch.bfloat16 or not torch.equal(tensor, before[name])


def test_all_but_the_language_model_passes_through(tmp_path):
    kind = "llava"
    job = Job(tmp_path, any_model.save(tmp_path / kind, kind))
    (job.model / "preprocessor_config.json").write_text('{"size": 8}')
    job.run(*ONE_STEP, train=TRAIN[2:5]).succeeded()
    any_model.assert_same_step(job, kind, any_model.plain_step(job.model, kind, TRAIN[2:5]))
    assert load_file(job.model / "model.safetensors").keys() == load_file(job.output / "model/model.safetensors").keys()
    for name in ("preprocessor_config.json", "chat_template.jinja"):
        assert (job.output / "model" / name).read_bytes() == (job.model / name).read_bytes()


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    """Its experts are modules. One gets tokens on a single rank and only in the first step, and one never does."""
    mark = tmp_path / "ran"
    job = Job(tmp_path, own_code.save(tmp_path / "own", mark, [" cat", "user", "assistant"]))
    rows = [TRAIN[0] | {"prompt": "user"}, *TRAIN[1:]]
    job.run(train=rows).refused("code of its own", "model.trust_remote_code=true")
    job.run(command="inspect").refused("code of the model's own", "model.trust_remote_code=true")
    assert not mark.exists()
    job.run(*GRADIENT_RUN, "model.trust_remote_code=true", train=rows, ranks=2, function=trusting).succeeded()
    jobs.fork(tmp_path, job, rows, function=compare_own_code).succeeded()
    mark.unlink()
    jobs.fork(tmp_path, "train", f"recipe={job.output / 'config.yaml'}").refused("model.trust_remote_code=true")
    assert not mark.exists()


def trusting(*arguments):
    keep_modules_here()
    jobs.command_line(*arguments)


def keep_modules_here():
    from pathlib import Path

    from transformers import dynamic_module_utils

    dynamic_module_utils.HF_MODULES_CACHE = str(Path("modules").absolute())


def compare_own_code(job, rows):
    from nemo_mwpo.data.batches.order import training_batches
    from tests.engine.conftest import LIKE_SGD

    keep_modules_here()
    start, trained = (
        AutoModelForCausalLM.from_pretrained(x, trust_remote_code=True) for x in (job.model, job.output / "model")
    )
    reference = AutoModelForCausalLM.from_pretrained(job.model, trust_remote_code=True)
    adam = torch.optim.AdamW(start.parameters(), weight_decay=0, **LIKE_SGD)
    for batch in training_batches(len(rows), 8, 1, 0):
        adam.zero_grad()
        plain.evaluate(start, reference, [rows[number] for number in batch], "dpo", BETA)[0].backward()
        adam.step()
    torch.testing.assert_close(trained.state_dict(), start.state_dict(), rtol=0, atol=1e-5)
    moved = [
        not torch.equal(a.weight, b.weight) for a, b in zip(trained.extra.experts, reference.extra.experts, strict=True)
    ]
    assert moved == [True, True, False]
    assert type(AutoTokenizer.from_pretrained(job.output / "model", trust_remote_code=True)).__name__ == "OwnTokenizer"


def test_conversations_with_no_template_and_no_limit_on_positions(tmp_path):
    model = any_model.save(tmp_path / "mamba", "mamba", num_hidden_layers=1)
    (model / "chat_template.jinja").unlink()
    turns = {"prompt": ("user", " cat" * 150), "chosen": ("assistant", "red"), "rejected": ("assistant", "blue dog")}
    rows = [{key: [{"role": role, "content": text}] for key, (role, text) in turns.items()}]
    job = Job(tmp_path, model)
    assert "has no chat template" in job.run(train=rows, validation=rows).succeeded().output
    text = AutoTokenizer.from_pretrained(job.output / "model").apply_chat_template(rows[0]["chosen"], tokenize=False)
    assert text == "Assistant: red<|end|>"
    assert "Assistant:\n── chosen" in job.run(command="inspect", train=rows, validation=rows).succeeded().output
    trained, job.name = job.metrics("validation")[-1], "evaluation"
    overrides = [f"model.name={tmp_path / 'run/model'}", f"reference.name={model}"]
    job.run(*overrides, command="evaluate", validation=rows).succeeded()
    assert job.metrics("validation")[0]["reward_margin"] == pytest.approx(trained["reward_margin"], abs=1e-5)


def test_single_rows_and_the_models_own_head(tmp_path):
    """RainbowPO needs the reference's entropy too."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    settings = {"rope_scaling": rope, "original_max_position_embeddings": 32, "pad_token_id": None}
    job = Job(tmp_path, tiny.save_model(tmp_path / "model", "phi3", **settings))
    overrides = ["method=rainbowpo", *GRADIENT_RUN, "method.beta=10", TRANSFORMERS]
    output = job.run(*overrides, function=with_a_hidden_head).succeeded().output
    assert "runs on one row at a time" in output and "its own output head" in output
    job.assert_matches_plain("rainbowpo", beta=10)


def with_a_hidden_head(*arguments):
    from transformers import Phi3ForCausalLM

    Phi3ForCausalLM.get_output_embeddings = lambda self: None
    jobs.command_line(*arguments)
