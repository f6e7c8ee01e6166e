import pytest

from nemo_mwpo import UserError
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.config.overrides import expand_sweep
from nemo_mwpo.config.recipe import recipes
from nemo_mwpo.config.settings import OptimSettings, seconds
from nemo_mwpo.methods import method_names


def test_the_defaults_are_the_papers():
    settings = read_settings([])
    assert (settings.train.epochs, settings.train.global_batch_size, settings.train.precision) == (1, 128, "bf16")
    optim = settings.optim
    assert (settings.default_rate(), optim.schedule, optim.warmup_ratio, optim.clip_grad) == (5e-7, "cosine", 0.1, 1)


@pytest.mark.parametrize("name", method_names())
def test_every_method_can_be_chosen(name):
    assert read_settings([f"method={name}"]).method == {"name": name}


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_is_complete(recipe):
    settings = read_settings([f"recipe={recipe}"])
    assert settings.model.name and settings.data.train and settings.data.validation
    assert bool(settings.reference.name) == recipe.startswith("hypo")


def test_the_command_line_beats_a_recipe_whose_method_settings_are_for_its_method():
    recipe = "recipe=hypo_llama3_base"
    assert read_settings([recipe, "method=hypo", "method.margin=1"]).method == {
        "name": "hypo",
        "smoothing": 0.1,
        "margin": 1,
    }
    settings = read_settings(["method=dpo", recipe, "optim.lr=1e-5"])
    assert (settings.method, settings.optim.lr, settings.data.max_prompt_length) == ({"name": "dpo"}, 1e-5, 1800)


def test_a_recipe_of_ones_own(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfmethod: hypo\r\noptim:\r\n  lr: 1e-6\r\n")
    settings = read_settings([f"recipe={tmp_path / 'mine.yaml'}"])
    assert (settings.method, settings.optim.lr) == ({"name": "hypo"}, 1e-6)


def test_the_runs_folder_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_settings(["output_dir=~/run"]).output_dir == f"{tmp_path}/run"


def test_text_stays_text():
    settings = read_settings(["output_dir=2024_01", "data.train=org/set:train[:10%]", "data.validation=[é/a,lr=1/b]"])
    assert (settings.output_dir, settings.data.train) == ("2024_01", "org/set:train[:10%]")
    assert settings.data.validation == ["é/a", "lr=1/b"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+method.alpha=1", "dpo has no setting 'alpha'"),
        ("optim.rl=1", "Did you mean 'optim.lr'"),
        ("+trainer.epochs=2", "no setting trainer"),
        ("train.epochs=two", "train.epochs"),
        ("train.epochs=0", "at least 1"),
        ("train.precision=fp16", "bf16, fp32"),
        ("train.max_time=soon", "not a length of time"),
        ("parallel.sequence=true", "parallel.tensor"),
        ("recipe=hypo_lama3_base", "Did you mean 'hypo_llama3_base'"),
        ("model=llama", "model.name=llama"),
    ],
)
def test_mistakes(argument, message):
    with pytest.raises(UserError, match=message):
        read_settings([argument])


def test_the_schedule():
    def rates(schedule):
        return [OptimSettings(lr=1, schedule=schedule, warmup_ratio=0.3).rate(step, 6) for step in range(1, 7)]

    assert rates("linear") == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.8535534, 0.5, 0.1464466])
    assert OptimSettings(lr=1).rate(1, 1) == 1


def test_lengths_of_time():
    texts = ("90", "1.5m", "4h", "03:50:00", "1-00:00:10", "01:00:00:10")
    assert [seconds("key", text) for text in texts] == [90, 90, 14400, 13800, 86410, 86410]


def test_a_sweep_keeps_text_and_lists_as_typed():
    arguments = ["data.train=2024_01,données/é", "optim.betas=[0.9,0.95]", "train.seed=range(1,3)", "x={{ a, b }}"]
    runs = expand_sweep(arguments, ())
    assert len(runs) == 4 and all("/" not in name for name in runs)
    assert runs["data.train=2024_01,train.seed=2"] == ["data.train=2024_01", arguments[1], "train.seed=2", arguments[3]]
    with pytest.raises(UserError, match="the limit is"):
        expand_sweep(["train.seed=range(1000000000000)"], ())
