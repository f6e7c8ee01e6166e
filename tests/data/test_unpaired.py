import pytest

from nemo_mwpo.data.inspection import inspect_set, render_pair
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.errors import UserError
from nemo_mwpo.methods import make_method
from tests.support import tiny

ROW = {"prompt": "The cat", "completion": " runs", "label": True}
PAIR = {"prompt": "The cat", "chosen": " runs", "rejected": " sleeps"}


@pytest.fixture
def load(tmp_path):
    def read(rows, method="kto", **settings):
        file = rows if isinstance(rows, str) else str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
        tokenizer = HuggingFaceTokenizer(tiny.tokenizer())
        return DataSettings(file, **settings).load(tokenizer, 99, make_method(method).needs)["train"]

    return read


def test_labels_are_read_as_logs_write_them(load, tmp_path):
    labels = [True, False, 1, 0, "TRUE", " false", "up", "down", 1.0, -1, None]
    pairs = load([ROW | {"label": label} for label in labels])
    assert pairs.index["label"].tolist() == [1, 0] * 5 and pairs.dropped[0].reason == "it has no label"
    assert len(load([ROW | {"label": label} for label in labels[:10]], "sft")) == 5
    (tmp_path / "log.csv").write_text("asked,said,thumbs\nThe cat, runs,up\nThe cat, runs,down\n")
    columns = {"prompt": "asked", "completion": "said", "label": "thumbs"}
    assert load(str(tmp_path / "log.csv"), columns=columns).index["label"].tolist() == [1, 0]


def test_inspect_counts_the_labels_and_finds_a_response_with_both(load):
    pairs = load([ROW, ROW | {"label": False}, ROW, ROW | {"completion": " sleeps"}])
    facts = inspect_set(pairs, make_method("mwpo"))
    assert (facts["desirable"], facts["duplicates"]["pairs"], facts["both_labels"]["pairs"]) == (3, 1, 3)
    assert list(render_pair(pairs, 1, HuggingFaceTokenizer(tiny.tokenizer()))) == ["place", "context", "rejected"]


def test_a_conversations_label_is_for_its_last_reply(load):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, tiny.WORDS, strict=False)]
    whole, split = load(
        [{"messages": turns, "label": 0}, {"prompt": turns[:3], "completion": turns[3:], "label": 0}]
    ).keys
    assert whole == split


def test_a_label_is_part_of_the_digest_and_pairs_stay_pairs(load):
    assert load([ROW]).digest() != load([ROW | {"label": False}]).digest()
    assert load([PAIR | {"label": 1}]).digest() == load([PAIR], "dpo").digest()
    assert not load([{"prompt": "The", "response_a": " red", "response_b": " blue", "label": "b"}]).is_unpaired


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROW, PAIR], "row 2: it is a pair, but the first row"),
        ([PAIR, ROW], "row 2: it is one completion with a label"),
        ([ROW | {"label": 4}], "row 1: its label is 4, where true or false belongs"),
    ],
)
def test_mistakes(load, rows, message):
    with pytest.raises(UserError, match=message):
        load(rows)
