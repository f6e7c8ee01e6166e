"""`nemo-mwpo rounds`, with the real `train`. The tiny model stops within a few tokens, and is rewarded for an "e"."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from nemo_mwpo import api
from nemo_mwpo.commands import report
from nemo_mwpo.runs.rounds import Round, RoundsRecord
from tests.support import jobs, plain, tiny

REWARDS = "def es(row, reply):\n    return reply.count('e') / (len(reply) + 1)\n"
SETTINGS = [
    *("rounds.prompts=prompts.txt", "rounds.reward=own.es", "rounds.max_new_tokens=24", "rounds.held_out=24"),
    *("model.name=start", "rounds.samples=8", "rounds.count=2", "train.precision=fp32", "train.sample_prompts=0"),
    *("train.global_batch_size=8", "train.epochs=2", "optim.lr=2e-3", "cache_dir=cache"),
]


@pytest.fixture
def rounds(tmp_path):
    model = plain.load(tiny.save_model(tmp_path / "start", tie_word_embeddings=False))
    with torch.no_grad():  # One feature that every token has makes the stop token likely.
        model.model.embed_tokens.weight[:, 0] = 2
        model.model.norm.weight[0] = 1
        model.lm_head.weight[1, 0] = 1
    model.save_pretrained(tmp_path / "start")
    (tmp_path / "own.py").write_text(REWARDS)
    (tmp_path / "prompts.txt").write_text("".join(f"{a} {b}\n" for a in tiny.WORDS for b in tiny.WORDS[:5]))

    def run(*more, function=training_in_this_process):
        arguments = {argument.partition("=")[0]: argument for argument in [*SETTINGS, *more]}
        return jobs.fork(tmp_path, "rounds", *arguments.values(), function=function)

    run.folder = tmp_path / "outputs/rounds"
    return run


def training_in_this_process(*arguments):
    """Saves the start-up of a process for each round. The job's code is the same."""
    from tempfile import mkdtemp

    from nemo_mwpo.api import arguments as conversion
    from nemo_mwpo.api import caller, child

    def run_job(command, settings, sections, callbacks):
        folder = Path(mkdtemp(dir="."))
        call = {"command": command, "settings": conversion.dotted_settings(settings, sections), "began": None}
        (folder / caller.CALL).write_text(json.dumps(call))
        if not (process := os.fork()):
            (folder / "result").write_text(json.dumps(child._run_call(folder, lambda line: None)))
            os._exit(0)
        os.waitpid(process, 0)
        return json.loads((folder / "result").read_text())

    api.run_job = run_job
    jobs.command_line(*arguments)


def killed_after_one_more_file(*arguments):
    """Dies as soon as a stage has left its file, or a round its record."""
    from nemo_mwpo.rounds import loop

    def dying(function, is_new):
        def call(*given):
            was_new = is_new(*given)
            result = function(*given)
            if was_new:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    loop.write_rows = dying(loop.write_rows, lambda path, rows: True)
    loop.train_round = dying(loop.train_round, lambda *given: not (given[-1] / "model").exists())
    training_in_this_process(*arguments)


def test_rounds_raise_the_reward_and_a_kill_at_any_stage_changes_nothing(rounds, tmp_path, capsys):
    outcome = rounds(function=jobs.command_line).succeeded()
    assert "The best model is outputs/rounds/round-2/model. Its gain is beyond noise." in outcome.output
    assert "name: outputs/rounds/round-1/model" in (rounds.folder / "round-2/config.yaml").read_text()
    trained, held_out = (
        {row["instruction"] for row in tiny.read_jsonl(rounds.folder / "round-1" / name)}
        for name in ("replies.jsonl", "held_out_replies.jsonl")
    )
    assert (len(trained), len(held_out), len(trained | held_out)) == (46, 24, 70)

    kills = 0
    while (outcome := rounds("output_dir=killed", function=killed_after_one_more_file)).code == -signal.SIGKILL:
        kills += 1
    assert outcome.succeeded() and kills == 2 + 5 * 2
    assert RoundsRecord.read(tmp_path / "killed") == RoundsRecord.read(rounds.folder)

    report.main([str(rounds.folder), "--json", "-o", str(tmp_path / "report.html")])
    facts = json.loads(capsys.readouterr().out)
    replies = tiny.read_jsonl(rounds.folder / "round-2/held_out_replies.jsonl")
    mean = sum(row["output"].count("e") / (len(row["output"]) + 1) for row in replies) / len(replies)
    assert facts["best"] == facts["rounds"][2] and facts["best"]["reward"]["value"] == pytest.approx(mean)
    assert facts["best"]["tokens"] == pytest.approx(sum(row["tokens"] for row in replies) / len(replies))
    assert (tmp_path / "report.html").read_text().count("<svg") == 2

    rounds("optim.lr=1e-3").refused("their optim.lr is 0.002", "another output_dir")
    rounds("rounds.samples=4").refused("their rounds.samples is 8")
    (tmp_path / "own.py").write_text(REWARDS.replace("return ", "return -"))
    shutil.rmtree(rounds.folder / "round-1/checkpoints")
    output = rounds().succeeded().output
    assert "scored again" in output and "did not rise in round 1" in output and "No round has improved" in output


def test_a_round_that_collapses_is_not_recommended(rounds):
    output = rounds("optim.lr=0.5").succeeded().output
    assert "Round 1 collapsed. The chosen log-probability has fallen" in output and "No round has improved" in output
    assert not (rounds.folder / "round-2").exists()
    shutil.copy(rounds.folder / "round-0/held_out_replies.jsonl", rounds.folder / "round-1")  # as if from that model
    output = rounds("train.restart=true", "rounds.count=1").succeeded().output
    assert "The best model is" in output and "round-1/replies.jsonl" not in output


def test_the_best_step_is_exported_if_it_is_not_the_last(rounds, tmp_path):
    tiny.write_jsonl(tmp_path / "own.jsonl", [{"q": x} for x in (tmp_path / "prompts.txt").read_text().splitlines()])
    # The chosen responses' log-probability falls from the first step on.
    rounds(
        "rounds.prompts=own.jsonl",
        "data.columns.instruction=q",
        "rounds.count=1",
        "train.validation_interval=2",
        "train.best_metric=chosen_logp",
        "optim.lr=5e-3",
    ).succeeded()
    assert RoundsRecord.read(rounds.folder).rounds[1].model == "round-1/best-model"


def test_a_reward_model_and_lora(rounds, tmp_path):
    scorer = AutoModelForSequenceClassification.from_pretrained(tmp_path / "start", num_labels=1)
    scorer.save_pretrained(tmp_path / "scorer")
    tiny.tokenizer().save_pretrained(tmp_path / "scorer")
    rounds("rounds.reward=null", "rounds.reward_model=./absent").refused("absent")
    rounds("rounds.reward=null", "rounds.reward_model=scorer", "rounds.count=1", "lora.rank=2").succeeded()
    pair = tiny.read_jsonl(rounds.folder / "round-1/training_pairs.jsonl")[0]
    text = tiny.tokenizer().apply_chat_template(pair["prompt"] + pair["chosen"], tokenize=False)
    score = scorer(torch.tensor([tiny.tokenizer().encode(text)])).logits.item()
    assert pair["chosen_reward"] == pytest.approx(score, abs=1e-4) and (rounds.folder / "round-1/adapter").is_dir()


def test_a_reward_that_ties_ends_the_rounds_and_a_time_limit_pauses_them(rounds, tmp_path):
    assert "Stopped in time" in rounds("train.max_time=0").succeeded().output
    (tmp_path / "own.py").write_text("def es(row, reply):\n    return 1\n")
    assert "In round 1, no prompt gave a pair." in rounds().succeeded().output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("rounds.samples=1", "must be at least 2"),
        ("rounds.sample=2", "Did you mean"),
        ("rounds.reward_model=x", "one of rounds.reward and rounds.reward_model"),
        ("rounds.held_out=70", "too few to hold out 70"),
        ("reference.name=./absent", "absent"),
        ("data.train=pairs.jsonl", "takes no data.train"),
    ],
)
def test_mistakes(rounds, argument, message):
    rounds(argument).refused(message)
    assert not rounds.folder.exists()


def test_a_round_is_compared_on_the_prompts_that_both_have_scored():
    start, later = Round(0, "", [1, None, 9], 0, 0), Round(1, "", [2, -50, None], 0, 0)
    assert later.rises_above(start) and not start.rises_above(later) and not start.rises_above(start)
