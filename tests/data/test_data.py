import gzip
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from nemo_mwpo import UserError, make_method
from nemo_mwpo.data import unusable
from nemo_mwpo.data.files.row import MAX_ROW_CHARACTERS
from nemo_mwpo.data.formats.strings import TextPair
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.data.tokens.pairs import ids_of
from nemo_mwpo.data.tokens.prepare import prepare
from nemo_mwpo.data.tokens.rules import Encoder, TokenRules
from nemo_mwpo.methods import Needs
from tests.support import tiny
from tests.support.chats import reply, user

GOOD = {"prompt": "The", "chosen": " cat", "rejected": " dog"}
TOKENIZER = HuggingFaceTokenizer(tiny.tokenizer())


def chat(chosen, rejected):
    return {"prompt": [user("cat")], "chosen": [reply(chosen)], "rejected": [reply(rejected)]}


@pytest.fixture
def read(tmp_path):
    def read(rows, tokenizer=None, **rules):
        path = tmp_path / "pairs.jsonl"
        path.write_bytes(rows) if isinstance(rows, bytes) else tiny.write_jsonl(path, rows)
        tokenizer = HuggingFaceTokenizer(tiny.tokenizer() if tokenizer is None else tokenizer)
        return prepare([str(path)], tokenizer, TokenRules(**{"max_length": 100} | rules))

    return read


def texts(pairs, index=0):
    example = pairs[index]
    return [TOKENIZER.decode(ids_of(part).tolist()) for part in (example.prompt, example.chosen, example.rejected)]


def test_a_space_that_merges_into_one_side_is_scored_on_both(read):
    row = {"prompt": "The answer is ", "chosen_response": "Paris", "rejected_response": "42"}
    assert texts(read([row])) == ["The answer is", " Paris", " 42"]
    assert texts(read([row], eos_after_verbatim=True)) == ["The answer is", " Paris<|end|>", " 42<|end|>"]


def test_trl_strings_get_one_eos_and_a_bos_only_where_the_tokenizer_adds_one(read):
    adding = tiny.tokenizer()
    adding.backend_tokenizer.post_processor = TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    for row in (GOOD, GOOD | {"prompt": "<|bos|>The", "chosen": " cat<|end|>"}):
        assert texts(read([row], adding)) == ["<|bos|>The", " cat<|end|>", " dog<|end|>"]
    assert texts(read([GOOD | {"chosen": " cat<|end|>\n"}]))[:2] == ["The", " cat<|end|>\n"]
    pairs = read([GOOD | {"prompt": "The" + " one" * 20}], adding, max_length=8, overlong="truncate")
    assert texts(pairs)[0] == "<|bos|> one one one"


def test_a_missing_reward_among_real_ones_is_never_the_default(tmp_path):
    (path := tmp_path / "pairs.csv").write_text(
        "prompt;chosen;rejected;chosen_reward;rejected_reward\nThe;a;b;2,125;-1,5\nThe;c;d;;0\n"
    )
    settings = DataSettings(train=str(path))
    pairs = settings.load(TOKENIZER, 100)["train"]
    np.testing.assert_equal(pairs.rewards(np.arange(2)), [[2.125, -1.5], [np.nan, 0]])
    pairs = settings.load(TOKENIZER, 100, make_method("rpo_sq").needs)["train"]
    assert (len(pairs), [(row.row, row.reason) for row in pairs.dropped]) == (1, [(2, unusable.NO_REWARD)])
    settings.train = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", [GOOD]))
    assert settings.load(TOKENIZER, 100, Needs(rewards=True))["train"].rewards(np.arange(1)).tolist() == [[1, 0]]


def test_a_chat_reply_scores_one_end_of_turn_and_gets_nothing_added(read):
    expected = ["<|start|>user\ncat<|end|>\n<|start|>assistant\n", "a<|end|>\n", "b<|end|>\n"]
    row = chat("a", "b")
    aligner = {"prompt": row["prompt"], "chosen_response": row["chosen"][0], "rejected_response": row["rejected"][0]}
    assert texts(read([row])) == texts(read([aligner])) == expected
    assert texts(read([row], tiny.tokenizer("{{ bos_token }}" + tiny.CHATML)))[0] == "<|bos|>" + expected[0]


def test_unusable_rows_are_listed_with_their_reason(read):
    trims = tiny.CHATML.replace("m.content", "m.content | trim")
    verbatim = {"prompt": "The", "chosen_response": " cat", "rejected_response": " dog"}
    rows = [
        GOOD,
        GOOD | {"rejected": " cat"},
        chat("cat", "cat "),
        verbatim | {"chosen_response": ""},
        GOOD | {"prompt": " "},
        verbatim | {"rejected_response": " dog" * 99},
        verbatim | {"rejected_response": " dog" * 100},
    ]
    pairs = read(rows, tiny.tokenizer(trims))
    assert pairs.index["row"].tolist() == [1, 6]
    assert {row.row: row.reason for row in pairs.dropped} == {
        2: unusable.EQUAL_SIDES,
        3: unusable.EQUAL_TOKENS,
        4: unusable.NOTHING_TO_SCORE,
        5: unusable.EMPTY_QUESTION,
        7: unusable.TOO_LONG,
    }


TEXT = st.lists(st.sampled_from([" ", "\n", "cat", "The", " The", "é", "🙂", "an", "swer"])).map("".join)


@given(TEXT, TEXT, TEXT)
def test_context_and_response_rebuild_each_whole_text(prompt, chosen, rejected):
    pair = TextPair(prompt, chosen, rejected, add_special_tokens=False)
    ids, encoder = TOKENIZER.encode([prompt, prompt + chosen, prompt + rejected]), Encoder(TOKENIZER, TokenRules(1000))
    with suppress(unusable.Unusable):
        split, _ = encoder.example(pair, encoder.texts(pair), ids)
        assert [[*split.prompt, *split.chosen], [*split.prompt, *split.rejected]] == ids[1:]
        assert split.prompt.tolist() == ids[0][: len(split.prompt)]


def test_files_as_people_save_them_give_the_same_pairs(read, tmp_path):
    rows = [GOOD | {"chosen": " 2024-01-01\u2028é"}, GOOD | {"id": 1, "chosen_reward": 2}]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    clean = read(rows)
    assert texts(clean)[1] == " 2024-01-01\u2028é<|end|>"
    messy = read(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    assert (messy.digest(), messy.index["row"].tolist()) == (clean.digest(), [1, 2])
    (tmp_path / "pairs.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert prepare([str(tmp_path / "pairs.jsonl.gz")], TOKENIZER, TokenRules(100)).digest() == clean.digest()
    assert read(rows[::-1]).digest() != clean.digest()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",', "not valid JSON"),
        (b"[1]", "holds a list"),
        (b'{"prompt": "a", "chosen": "b"}', "no value for rejected"),
        (b'{"prompt": "a", "chosen": 1.50, "rejected": "b"}', "chosen is the value 1.5, where text belongs"),
        (b'{"prompt": "a", "chosen": "\\ud83d", "rejected": "b"}', "half of a character"),
        (b'{"prompt": [{"content": "a"}], "chosen": "a", "rejected": "b"}', '"role"'),
        (b'{"prompt": "a", "chosen": "b", "rejected": "c", "chosen_reward": "high"}', "finite number"),
        (b"x" * (MAX_ROW_CHARACTERS + 1), "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named(read, line, message):
    with pytest.raises(UserError, match=rf"pairs.jsonl, row 2 \(line 3\): .*{message}"):
        read(json.dumps(GOOD).encode() + b"\n\n" + line)


def test_files_that_cannot_be_used(read):
    with pytest.raises(UserError, match="not UTF-8"):
        read(json.dumps(GOOD).encode("utf-16"))
    with pytest.raises(UserError, match="no usable pair"):
        read(b"").require_pairs()
    with pytest.raises(UserError, match=r"row 1: .*no chat template"):
        read([chat("a", "b")], tiny.tokenizer(template=None))
    with pytest.raises(UserError, match=r"no usable pair.*roles must alternate"):
        read([chat("a", "b")], tiny.tokenizer("{{ raise_exception('roles must alternate') }}")).require_pairs()
    with pytest.raises(UserError, match="not valid Jinja"):
        read([chat("a", "b")], tiny.tokenizer("{% for %}"))
    with pytest.raises(UserError, match=r"no data file nowhere\.jsonl"):
        prepare(["nowhere.jsonl"], TOKENIZER, TokenRules(100))


def test_the_example_is_clean_and_holds_its_prompts_out():
    train, validation = (prepare([f"example:{s}"], TOKENIZER, TokenRules(1000)) for s in ("train", "validation"))
    assert (len(train), len(validation), train.dropped, validation.dropped) == (72, 32, [], [])
    assert not set(train.index["prompt_key"]) & set(validation.index["prompt_key"])


def test_responses_score_their_own_tokens_whatever_the_prompts_length(read):
    row = {"chosen_response": " red cat", "rejected_response": " blue dog"}
    pairs = read([row | {"prompt": "The" + " one" * words} for words in (2, 8)])
    assert pairs.index["lengths"].tolist() == [[3, 2, 2], [9, 2, 2]]


def test_truncation_keeps_one_prompt_for_both_sides_or_drops_the_pair(read):
    def row(prompt, chosen, rejected):
        return {"prompt": "The" + prompt, "chosen_response": chosen, "rejected_response": rejected}

    rows = [
        row(" one" * 5 + " is", " cat", " dog"),  # It fits, so its long prompt stays.
        row(" one" * 9 + " is", " cat", " dog"),
        row(" one" * 5 + " is", " red" + " cat" * 20, " dog"),
        row("", " cat" * 20, " cat" * 19 + " dog"),
    ]
    pairs = read(rows, max_length=8, max_prompt_length=3, overlong="truncate")
    assert pairs.index["lengths"].tolist() == [[7, 1, 1], [3, 1, 1], [3, 5, 1]]
    assert texts(pairs, 2) == [" one one is", " red cat cat cat cat", " dog"]
    assert [(row.row, row.reason) for row in pairs.dropped] == [(4, unusable.EQUAL_WHEN_CUT)]
    assert "2 of them truncated" in pairs.account()


def test_tokens_are_made_once_and_again_for_any_change(read, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("NEMO_MWPO_CACHE", str(tmp_path / "cache"))

    def tokenised(*arguments, **rules):
        read(*arguments, **rules)
        return "Tokenising" in capsys.readouterr().err

    rows = [chat("once", "only")]
    assert tokenised(rows) and not tokenised(rows)
    assert tokenised([chat("once", "onlY")])
    assert tokenised(rows, max_length=99)
    assert tokenised(rows, tiny.tokenizer(tiny.CHATML + " "))


@pytest.mark.parametrize(("size", "least"), [(0.25, 10), (3, 3)])
def test_a_validation_set_splits_off_by_prompt(tmp_path, size, least):
    rows = [GOOD | {"prompt": f"The {number % 10}", "chosen": f" {number}"} for number in range(40)]
    settings = DataSettings(train=str(tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)), validation_size=size)
    train, held = (set(pairs.index["row"].tolist()) for pairs in settings.load(TOKENIZER, 100).values())
    assert sorted([*train, *held]) == list(range(1, 41)) and least <= len(held) < least + 4
    assert not {row % 10 for row in train} & {row % 10 for row in held}
