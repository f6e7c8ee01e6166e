"""A model merged from LoRA adapters scores as the adapted model did in NeMo."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from nemo_mwpo.models.nemo.convert import convert
from tests.aligner.conftest import BETA, SGD, VALIDATION, Job
from tests.aligner.test_layouts import PP, TP
from tests.support import jobs, plain, tiny, untrained
from tests.support.convertible import CONVERTIBLE

CASES = {
    "fused-tp-pp": ("llama-biases", 4, [TP, PP], {"target_modules": "[all]", "alpha": 6, "layer_selection": "[1,2,4]"}),
    "unfused-tp": ("qwen2", 2, [TP], {"target_modules": "[attention_qkv,mlp]", "variant": "canonical"}),
    "experts": ("mixtral", 1, [], {"target_modules": "[attention_dense,mlp_fc1,mlp_fc2]", "alpha": 10.5}),
}


@pytest.mark.parametrize(("name", "ranks", "layout", "tuning"), CASES.values(), ids=CASES)
@pytest.mark.wide(but=["unfused-tp", "experts"])
def test_the_merged_model_scores_as_in_nemo(tmp_path, name, ranks, layout, tuning):
    shape = CONVERTIBLE[name] | {"num_hidden_layers": 4 if PP in layout else 2}
    base = tiny.save_model(tmp_path / "base", name.partition("-")[0], **shape)
    job = Job(tmp_path, tmp_path / "base.nemo")
    convert(str(base), job.model)
    # B starts far from zero, so that every adapter shows in the scores.
    tuning = tuning | {"adapter_dim": 4, "row_init_method": "xavier"}
    lora = ["model.peft.peft_scheme=lora", *(f"++model.peft.lora_tuning.{key}={x}" for key, x in tuning.items())]
    job.run("method=dpo", f"method.beta={BETA}", *SGD, *lora, *layout, ranks=ranks).succeeded()

    start = plain.load(base)
    with torch.no_grad():
        expected, before = (plain.evaluate(x, start, VALIDATION, "dpo", BETA)[1] for x in (job.trained(), start))
    assert max(abs(expected[key] - before[key]) for key in ("chosen_logp", "rejected_logp")) > 0.3
    plain.assert_metrics(job.metrics("validation")[-1], expected)


@pytest.mark.wide
def test_sequence_parallelism_changes_no_gradient(job):
    lora = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.target_modules=[all]", TP, *SGD]
    lora += ["model.peft.lora_tuning.adapter_dim=4", "model.peft.lora_tuning.row_init_method=xavier"]
    merged = []
    for job.name in ("false", "true"):
        job.run(*lora, f"model.sequence_parallel={job.name}", ranks=2).succeeded()
        merged.append(job.trained().state_dict())
    torch.testing.assert_close(*merged)


@pytest.mark.parametrize(("tied", "layout"), [(True, PP), (False, TP)])
def test_an_untrained_stop_token_is_refused_by_name(tmp_path, tied, layout):
    job = Job(tmp_path, tmp_path / "base.nemo")
    convert(str(untrained.save_model(tmp_path / "base", tie_word_embeddings=tied)), job.model)
    outcome = job.run("model.peft.peft_scheme=lora", layout, ranks=2, train=untrained.CHATS)
    outcome.refused("<|end|>", "15 other tokens", "peft_scheme=none")


def _replacing_the_start(*arguments):
    from nemo_mwpo.aligner.resume.saved_model import SavedModel

    def set_aside(self, *arguments, real=SavedModel.set_aside):
        shutil.copy(Path(self.model.restored_from).with_name("other.nemo"), self.model.restored_from)
        real(self, *arguments)

    SavedModel.set_aside = set_aside
    jobs.command_line(*arguments)


def test_the_saved_model_keeps_its_tokenizer_if_the_start_is_replaced_during_the_run(nemo, tmp_path):
    tiny.tokenizer("{{ messages }}").save_pretrained(other := tiny.save_model(tmp_path / "other", seed=1))
    convert(str(other), tmp_path / "other.nemo")
    job = Job(tmp_path, shutil.copy(nemo, tmp_path / "base.nemo"))
    jobs.fork(tmp_path, "aligner", *job.arguments(), function=_replacing_the_start).succeeded()
    convert(str(job.saved), tmp_path / "exported")
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").chat_template == tiny.CHATML
