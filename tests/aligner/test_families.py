"""What converts is computed by NeMo as by ``transformers``, with experts at any layout."""

import pytest
import torch

from nemo_mwpo.models.nemo.archive import Archive
from nemo_mwpo.models.nemo.convert import convert
from tests.aligner import entry
from tests.aligner.conftest import BETA, LR, SGD, TRAIN, Job
from tests.aligner.test_layouts import CP, PP, TP
from tests.aligner.test_no_code import with_settings
from tests.support import jobs, plain
from tests.support.convertible import CONVERTIBLE, save_convertible

EP = "model.expert_model_parallel_size=2"
MWPO = ["method=mwpo", f"method.beta={BETA}", *SGD]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for name in CONVERTIBLE:
        convert(str(save_convertible(folder / name, name)), folder / f"{name}.nemo")
    return folder


@pytest.fixture
def mixtral(models, tmp_path):
    return Job(tmp_path, models / "mixtral.nemo")


def test_nemo_without_the_plugin_computes_the_same_logits(models):
    jobs.fork(models, *models.glob("*.nemo"), function=entry.plain_gpt_logits).succeeded()
    for name in CONVERTIBLE:
        tokens, logits = torch.load(models / f"{name}.logits")
        torch.testing.assert_close(logits, plain.load(models / name)(tokens).logits, rtol=0, atol=1e-5, msg=name)


def test_the_norm_before_experts_has_the_name_that_transformer_engine_gives_it(models):
    assert b"layers.pre_mlp_layernorm.weight" in Archive(models / "mixtral.nemo").read("model_weights/.metadata")


@pytest.mark.parametrize(("name", "layout"), [("glm", [CP]), ("llama-biases", [TP, "model.sequence_parallel=true"])])
@pytest.mark.wide
def test_other_ropes_and_biases_across_ranks(models, tmp_path, name, layout):
    job = Job(tmp_path, models / f"{name}.nemo")
    job.run(*MWPO, *layout, ranks=2).succeeded()
    job.assert_matches_plain(models / name, "mwpo")


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, []), (4, [EP, PP]), (4, [EP, CP]), (4, [EP, TP, "model.sequence_parallel=true"])],
    ids=["one", "ep-pp", "ep-cp-dp", "ep-tp"],
)
@pytest.mark.wide(but=["one", "ep-cp-dp"])
def test_experts_get_the_plain_gradients_whatever_balanced_them_before(models, mixtral, ranks, layout):
    saved = {"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1, "moe_expert_capacity_factor": 0.5}
    saved["moe_token_dispatcher_type"] = "allgather"
    mixtral.model = with_settings(mixtral.model, mixtral.folder / "pretrained.nemo", **saved)
    mixtral.run(*MWPO, *layout, ranks=ranks).succeeded()
    mixtral.assert_matches_plain(models / "mixtral", "mwpo")


def test_all_ranks_clip_by_the_whole_norm_beside_a_dense_reference(models, mixtral):
    arguments = ["trainer.dpo.gradient_clip_val=0.5", "trainer.dpo.max_steps=1", f"reference.name={models}/llama.nemo"]
    mixtral.run(*MWPO, *arguments, EP, ranks=2).succeeded()
    model = plain.load(models / "mixtral")
    plain.evaluate(model, plain.load(models / "llama"), TRAIN, "mwpo", BETA)[0].backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.6
    torch.optim.SGD(model.parameters(), LR).step()
    plain.assert_same_gradients(plain.load(models / "mixtral"), mixtral.trained(), model, LR)


def test_replicas_of_experts_reduce_small_buckets_during_the_backward_pass(models, mixtral):
    overlap = ["model.optim.overlap_grad_sync=true", "+model.optim.ddp_bucket_size=1500"]
    arguments = [f"method.beta={BETA}", "trainer.precision=bf16", "model.optim.name=mcore_distributed_optim", *overlap]
    mixtral.run("method=dpo", *arguments, EP, "trainer.dpo.max_steps=1", ranks=4).succeeded()
    model = plain.load(models / "mixtral")
    plain.evaluate(model, plain.load(models / "mixtral"), TRAIN, "dpo", BETA)[0].backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    assert mixtral.metrics()[0]["grad_norm"] == pytest.approx(norm.item(), rel=0.03)


@pytest.mark.parametrize("optimizer", ["adamw", "mcore_distributed_optim"])
@pytest.mark.wide(but=["mcore_distributed_optim"])
def test_bf16_experts_keep_their_scale_and_resume_at_their_own_size(models, mixtral, optimizer):
    arguments = ["method=dpo", f"method.beta={BETA}", "trainer.precision=bf16", f"model.optim.name={optimizer}"]
    mixtral.run(*arguments, EP, "trainer.dpo.max_steps=1", ranks=2).succeeded()
    _, (exact,), _ = plain.train(
        models / "mixtral", [TRAIN], TRAIN, "dpo", BETA, lambda model: torch.optim.SGD(model.parameters(), LR)
    )
    assert mixtral.metrics()[0]["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.03)
    mixtral.run(*arguments).refused("resumes only with model.expert_model_parallel_size=2")
    assert "Resuming after step 1" in mixtral.run(*arguments, EP, ranks=2).succeeded().output


@pytest.mark.parametrize(
    ("name", "ranks", "overrides", "phrase"),
    [
        ("llama", 2, [EP], "has no experts"),
        ("mixtral", 1, [EP], "needs a multiple of 2 ranks"),
        ("mixtral", 2, [TP], "model.sequence_parallel=true"),
    ],
)
def test_a_layout_that_experts_cannot_take(models, tmp_path, name, ranks, overrides, phrase):
    assert "Loading" not in Job(tmp_path, models / f"{name}.nemo").run(*overrides, ranks=ranks).refused(phrase).output
