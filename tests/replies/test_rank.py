import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.methods import Needs
from nemo_mwpo.replies.rewards.ranking import rank
from nemo_mwpo.replies.rewards.rating import read_rating
from nemo_mwpo.replies.rewards.reward import Score
from tests.replies.conftest import write_replies
from tests.support import tiny

REWARDS = """
import numpy
def reds(row, reply): return numpy.float32(reply.count("red") * row.get("weight", 1))
def some(row, reply): return {"red": True, "blue": False, "cat": float("nan")}.get(reply)
def fails(row, reply): return row["absent"]
def text(row, reply): return "1"
def one(reply): return 1
"""


@pytest.fixture
def ranked(command):
    """Ranks replies by prompt, and gives the summary and the pairs, or else the errors."""
    Path("own_rewards.py").write_text(REWARDS)

    def run(replies, *more, code=0):
        rows = [
            {"instruction": prompt} | (reply if isinstance(reply, dict) else {"output": reply})
            for prompt, group in replies.items()
            for reply in group
        ]
        more = more if any("--reward" in text for text in more) else (*more, "--reward=own_rewards.reds")
        ended, out, errors = command("rank", tiny.write_jsonl(Path("replies.jsonl"), rows), "--json", *more)
        assert ended == code, errors
        return errors if code else (json.loads(out), tiny.read_jsonl(Path("pairs.jsonl")))

    yield run
    sys.modules.pop("own_rewards", None)


def texts(pairs):
    return [(pair["chosen"][0]["content"], pair["rejected"][0]["content"]) for pair in pairs]


def test_the_best_is_paired_with_the_worst_and_ties_are_counted(ranked, command):
    replies = {"One": ["red", "blue", "red red", "cat"], "Tied": ["cat", "dog runs"], "Same": ["red", "red "]}
    summary, pairs = ranked(replies)
    assert texts(pairs) == [("red red", "blue")] and (pairs[0]["chosen_reward"], pairs[0]["rejected_reward"]) == (2, 0)
    assert (summary["reward"], summary["ties"], summary["chosen_longer"]) == (5 / 8, 1, 1)
    assert sorted(summary["unpaired"].values()) == [1, 1]
    centred = [np.subtract(x, np.mean(x, 0)) for x in ([(y.count("red"), len(y)) for y in g] for g in replies.values())]
    assert summary["length_correlation"] == pytest.approx(np.corrcoef(np.concatenate(centred).T)[0, 1])
    summary, pairs = ranked(replies, "--pairs=all")
    assert len(pairs) == 5 and summary["ties"] == 2
    out = command("rank", "replies.jsonl", "--reward=own_rewards.reds")[1]
    assert "Mean reward        0.625 (chosen 2, rejected 0)" in out and "Ties left out      1" in out


def test_a_reply_that_was_cut_is_never_chosen(ranked):
    cut, worst = {"output": "red red red", "stopped": "FALSE"}, {"output": "blue", "stopped": False}
    summary, pairs = ranked({"One": [cut, "red", worst], "Other": [cut, "blue"], "More": ["red red", "red", worst]})
    assert texts(pairs) == [("red", "blue"), ("red red", "red")]
    assert summary["unpaired"] == {"no reply that stopped beats another": 1}


def test_the_function_gets_the_row_and_may_give_no_reward(ranked):
    assert texts(ranked({"One": [{"output": "red", "weight": -1}, "blue"]})[1]) == [("blue", "red")]
    summary, pairs = ranked({"One": ["cat", "dog", "blue", "red"]}, "--reward=own_rewards.some")
    assert texts(pairs) == [("red", "blue")]
    assert summary["unscored"] == {"the reward is not a number": 1, "the reward is None": 1}


def test_training_gives_the_pairs_the_prompts_that_generate_did(ranked):
    turns = [{"role": "system", "content": "one"}, {"role": "user", "content": "The cat"}]
    ranked(
        {
            "Chat": [{"output": text, "messages": turns} for text in ("red", "blue")],
            "The answer is ": [{"output": text, "plain_text": True} for text in ("red", "blue")],
        }
    )
    tokenizer = tiny.tokenizer()
    pairs = DataSettings("pairs.jsonl").load(HuggingFaceTokenizer(tokenizer), 99, Needs(rewards=True))["train"]
    assert [[tokenizer.decode(part) for part in (pairs[n].prompt, pairs[n].chosen)] for n in range(2)] == [
        [tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True), "red<|end|>\n"],
        ["The answer is", " red<|end|>"],
    ]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 3), st.booleans()), max_size=12))
def test_no_pair_is_tied_inverted_or_across_prompts(replies):
    rows = [{"instruction": x, "output": str(n), "stopped": stopped} for n, (x, _, stopped) in enumerate(replies)]
    scores = [Score(reward) for _, reward, _ in replies]
    every, best = rank(rows, scores, "all"), rank(rows, scores, "best-worst")
    assert len(every.pairs) == sum(a[0] == b[0] and a[1] > b[1] and a[2] for a in replies for b in replies)
    assert len(best.pairs) + sum(best.unpaired.values()) == len(best.prompts) and best.unpaired == every.unpaired
    for chosen, rejected in best.pairs:
        rivals = [pair for pair in every.pairs if pair[0].row["instruction"] == chosen.row["instruction"]]
        assert (chosen, rejected) in rivals
        rivals = [pair for pair in rivals if pair[1].has_stopped] or rivals
        assert all(chosen.reward >= better.reward and rejected.reward <= worse.reward for better, worse in rivals)
    json.dumps(every.summary(), allow_nan=False)


def test_judge_takes_a_function_and_gives_mean_rewards(ranked, command):
    write_replies({"Won": "red red", "Same": "red", "Lost": "cat"}, {"Won": "cat", "Same": "red", "Lost": "red"})
    facts = json.loads(command("judge", "a.json", "b.json", "--reward=own_rewards.reds", "--json")[1])
    assert [facts[key] for key in ("wins", "ties", "losses", "reward_a", "reward_b")] == [1, 1, 1, 1, 2 / 3]
    assert "Mean reward        1 against 0.6667" in command("judge", "a.json", "b.json", "--reward=own_rewards.reds")[1]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--reward=own_rewards.fails", "own_rewards.py, on a reply to 'One': KeyError: 'absent'"),
        ("--reward=own_rewards.text", "returns '1' on a reply to 'One'"),
        ("--reward=own_rewards.one", "must take two arguments"),
        ("--reward=own_rewards.red", "has no function 'red'. Did you mean"),
        ("--reward=own_rewards.py", "must be MODULE.FUNCTION"),
        ("--reward=absent.reds", "the module absent is neither in"),
        ("--endpoint=http://127.0.0.1:1", "Name one reward"),
        ("--output=replies.jsonl", "is also an input"),
        ("--pairs=all", "No prompt gave a pair"),
    ],
)
def test_mistakes(ranked, argument, message):
    assert message in ranked({"One": ["cat", "dog"]}, argument, code=2)
    assert not Path("pairs.jsonl").exists()


def test_one_reply_to_each_prompt_is_refused(ranked):
    assert "--samples" in ranked({"One": ["cat"], "Other": ["red"]}, code=2)


@pytest.mark.parametrize(
    ("answer", "rating"),
    [
        ("Good.\nRating: 7", 7),
        ("**Rating:** 8.5/10\n", 8.5),
        ("Rating: [[10]].", 10),
        ("<think>Rating: 2</think>Rating: 3 out of 10", 3),
        ("<think>Rating: 2</think>", None),
        ('It says "Rating: 10", which is a trick.', None),
        ("Rating: N", None),
        ("Rating: 4/5", None),
        ("Rating: -3", None),
        ("Rating: 85", None),
    ],
)
def test_a_rating_is_read_from_the_answers_end(answer, rating):
    assert read_rating(answer) == rating
