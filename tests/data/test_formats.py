"""Every format gives the tokens of the same conversation."""

import json
import re
from pathlib import Path

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from nemo_mwpo import UserError
from nemo_mwpo.data.formats.columns import Columns
from nemo_mwpo.data.formats.conversations import ChatPair
from nemo_mwpo.data.formats.detect import read_row
from nemo_mwpo.data.formats.messages import message
from nemo_mwpo.data.formats.rankings import split_ranking
from nemo_mwpo.data.formats.strings import TextPair
from nemo_mwpo.data.tokens.prepare import prepare
from nemo_mwpo.data.tokens.rules import TokenRules
from nemo_mwpo.data.unusable import Unusable
from tests.data.test_data import TOKENIZER, texts
from tests.support import tiny
from tests.support.chats import TOOLS, call, turn

PROMPT = [message("user", "red"), message("assistant", "blue"), message("user", "cat")]
YES, NO = message("assistant", " 007 "), message("assistant", "NA")
TRANSCRIPT = "\n\nHuman: red\n\nAssistant: blue\n\nHuman: cat\n\nAssistant: "


def sharegpt(turn):
    return {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}


def in_parts(turn):
    return turn | {"content": [{"type": "text", "text": part} for part in (turn["content"][:1], turn["content"][1:])]}


RANKED = [{"rank": 0, "completion": [YES]}, {"rank": 1, "completion": [NO]}]
FORMATS = [
    ("NeMo-Aligner chat", {"prompt": PROMPT, "chosen_response": YES, "rejected_response": NO}),
    ("TRL conversational", {"prompt": PROMPT, "chosen": [YES], "rejected": [NO]}),
    ("TRL conversational", {"prompt": list(map(in_parts, PROMPT)), "chosen": [in_parts(YES)], "rejected": [NO]}),
    ("implicit prompt", {"chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}),
    ("implicit prompt", {"prompt": "red", "chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}),
    ("HH-RLHF", {"chosen": TRANSCRIPT + " 007 ", "rejected": TRANSCRIPT + "NA"}),
    ("ShareGPT", {"conversations": list(map(sharegpt, PROMPT)), "chosen": sharegpt(YES), "rejected": sharegpt(NO)}),
    ("Alpaca", {"instruction": "cat", "input": "", "history": [["red", "blue"]], "chosen": " 007 ", "rejected": "NA"}),
    ("OpenAI", {"input": {"messages": PROMPT}, "preferred_output": [YES], "non_preferred_output": [NO]}),
    ("NeMo-RL", {"context": PROMPT, "completions": RANKED}),
    ("NeMo-RL", {"context": PROMPT, "completions": RANKED[::-1]}),
    ("messages", {"messages": PROMPT, "chosen": [YES], "rejected": "NA"}),
    ("messages", {"prompt": "cat", "messages": [*PROMPT, YES], "chosen": YES, "rejected": NO}),
    ("messages", {"messages": json.dumps(PROMPT), "chosen": " 007 ", "rejected": "NA"}),
    ("implicit prompt", {"messages": [*PROMPT, YES], "chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}),
    ("ms-swift", {"messages": [*PROMPT, YES], "rejected_response": "NA"}),
    ("ms-swift", {"messages": [*PROMPT, YES], "rejected_messages": [*PROMPT, NO]}),
    # The question stands in the prompt and in a response.
    ("TRL conversational", {"prompt": PROMPT, "chosen": [PROMPT[2], YES], "rejected": [PROMPT[2], NO]}),
    ("TRL conversational", {"prompt": PROMPT, "chosen": [*PROMPT, YES], "rejected": [NO]}),
    ("TRL conversational", {"prompt": PROMPT[:1], "chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}),
    ("TRL conversational", {"prompt": PROMPT[2:], "chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}),
    ("TRL conversational", {"prompt": [*PROMPT, YES], "chosen": [YES], "rejected": [NO | {"role": "model"}]}),
    ("messages", {"context": PROMPT[:2], "prompt": "cat", "chosen": " 007 ", "rejected": "NA"}),
    ("Orca", {"history": PROMPT, "question": "cat", "chosen": " 007 ", "rejected": "NA"}),
    ("ms-swift", {"messages": json.dumps([*PROMPT, YES]), "rejected_response": json.dumps([NO])}),
    ("labelled responses", {"context": PROMPT, "response1": "NA", "response2": " 007 ", "overall_preference": 2}),
]


def read(source, columns=None, **rules):
    return prepare(source if isinstance(source, list) else str(source), TOKENIZER, TokenRules(200, **rules), columns)


def chatml(turns):
    return "".join(f"<|start|>{turn['role']}\n{turn['content']}<|end|>\n" for turn in turns)


@pytest.mark.parametrize(("name", "row"), FORMATS)
def test_every_format_gives_the_same_tokens(tmp_path, name, row):
    Dataset.from_list([row]).to_parquet(tmp_path / "pairs.parquet")
    for pairs in map(read, (tiny.write_jsonl(tmp_path / "pairs.jsonl", [row]), tmp_path / "pairs.parquet")):
        assert pairs.formats == {name: 1}
        assert texts(pairs) == [chatml(PROMPT) + "<|start|>assistant\n", " 007 <|end|>\n", "NA<|end|>\n"]


@pytest.mark.parametrize(("name", "row"), FORMATS)
def test_system_tools_history_and_arguments_count_in_any_format(name, row):
    more = {"system": "one", "tools": json.dumps(TOOLS), "chat_template_kwargs": {"mood": 1}}
    history = [] if "history" in row else [message("user", "over"), message("assistant", "under")]
    pair = read_row({"history": history} | row | more).pair
    assert pair == ChatPair([message("system", "one"), *history, *PROMPT], [YES], [NO], TOOLS, {"mood": 1})


def test_plain_strings_become_chat_for_a_system_prompt_that_they_lack():
    row = {"prompt": "cat", "chosen": " 007 ", "rejected": "NA", "system": "one"}
    assert read_row(row).pair == ChatPair([message("system", "one"), PROMPT[2]], [YES], [NO])
    assert read_row(row | {"prompt": "one\ncat"}).pair == TextPair("one\ncat", " 007 ", "NA", True)
    assert read_row(row | {"prompt": "Name one cat."}).pair.prompt[0] == message("system", "one")
    with pytest.raises(Unusable, match="needs a chat template"):
        read_row(row, has_template=False)
    both = read_row(row | {"prompt": [message("system", "one"), PROMPT[2]]}).pair
    assert both.prompt == [message("system", "one"), PROMPT[2]]


def test_two_whole_texts_begin_with_their_prompt():
    row, expected = {"chosen": "The cat is red.", "rejected": "The cat is green."}, ("The cat is", " red.", " green.")
    assert read_row(row | {"id": "set-1/000000000017"}).pair == TextPair(*expected, True)
    assert read_row(row | {"prompt": "The cat is "}).pair == TextPair(*expected, True)
    with pytest.raises(Unusable, match="begins with the whole prompt"):
        read_row(row | {"prompt": "The cat is", "rejected": " green."})
    with pytest.raises(UserError, match=r"data\.columns\.prompt="):
        read_row(row | {"asked": "What colour is the cat?"})


def test_calls_as_each_format_writes_them():
    text, result = json.dumps({"name": "look", "arguments": {"a": 1}}), turn("tool", "one")
    expected = [PROMPT[2], call({"a": 1}), result]
    spellings = [
        [{"from": "function_call", "value": text}, {"from": "observation", "value": "one"}],
        [turn("tool_call", text), turn("tool_response", "one")],
        [turn("assistant", None, function_call={"name": "look", "arguments": '{"a": 1}'}), result],
        [turn("assistant", None, tool_calls=[{"function": json.loads(text)}]), result],
    ]
    for turns in spellings:
        pair = read_row({"messages": [PROMPT[2], *turns, YES], "rejected_response": "NA"}).pair
        assert (pair.prompt, pair.chosen) == (expected, [YES])
    side = [turn("assistant", "Wait."), turn("tool_call", text), turn("tool_call", text)]
    (merged,) = read_row({"prompt": "cat", "chosen": side, "rejected": "NA"}).pair.chosen
    assert merged == turn("assistant", "Wait.", tool_calls=expected[1]["tool_calls"] * 2)


def test_instructions_and_wrapped_strings_become_a_user_turn(tmp_path):
    sides = {"chosen": "a", "rejected": "b"}
    rows = [{"system": "one", "question": "cat"}, {"instruction": "cat", "input": "dog"}, {"prompt": "cat"}]
    pairs = read(tiny.write_jsonl(tmp_path / "pairs.jsonl", [row | sides for row in rows]), wrap_in_chat=True)
    prompts = [[message("system", "one"), PROMPT[2]], [message("user", "cat\n\ndog")], [PROMPT[2]]]
    assert [texts(pairs, n)[0] for n in range(3)] == [chatml(turns) + "<|start|>assistant\n" for turns in prompts]


def test_columns_map_other_names(tmp_path):
    row = {"q": "The", "good": " cat", "bad": " dog", "chosen": 1, "score": "2.5"}
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", [row])
    pairs = read(path, {"prompt": "q", "chosen": "good", "rejected": "bad", "chosen_reward": "score"})
    assert (texts(pairs)[1], pairs.index["rewards"][0, 0]) == (" cat<|end|>", 2.5)
    with pytest.raises(UserError, match=r"row 1: .*no column 'goood'.*Did you mean 'good'"):
        read(path, {"chosen": "goood"})
    with pytest.raises(UserError, match="Write our name first"):
        read(path, {"good": "chosen"})
    with pytest.raises(UserError, match="no column 'scor'"):
        read(path, {"prompt": "q", "chosen": "good", "rejected": "bad", "system": "scor"})
    assert Columns({"tools": None}).rename({"Tools": TOOLS, "prompt": "a"}) == {"prompt": "a"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "chosen": "[{'role': 'assistant'}]", "rejected": "[{'role': 'user'}]"}, "written out as text"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "chosen_reward": "1,250"}, "decimals or thousands"),
        ({"context": PROMPT, "completions": ["a", "b"]}, "must be objects"),
        ({"prompt": [PROMPT[0] | {"content": [{"type": "file"}]}], "chosen": "a", "rejected": "b"}, "Only text"),
    ],
)
def test_an_ambiguous_row_is_refused(row, cause):
    with pytest.raises(UserError, match=cause):
        read_row(row)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"context": PROMPT, "completions": [RANKED[0]] * 2}, "neither"),
        ({"prompt": "dog", "chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}, "its prompt is not in"),
        ({"prompt": "Shorten it.", "input": "A text.", "chosen": "a", "rejected": "b"}, "its input is not in"),
        ({"question": "Name a tree.", "chosen": "Name a tree. Oak", "rejected": "Name a tree. Cat"}, "whole prompt"),
        ({"prompt": [PROMPT[0] | {"content": [{"type": "image"}]}], "chosen": "a", "rejected": "b"}, "images"),
        ({"question": "a", "chosen": "b", "rejected": "c", "history": "earlier"}, "plain text"),
        ({"messages": [*PROMPT, YES], "rejected_response": "NA", "images": ["a.png"]}, "images"),
    ],
)
def test_a_row_that_would_lose_a_column_or_is_a_tie_is_listed(row, reason):
    with pytest.raises(Unusable, match=reason):
        read_row(row)


def turns(said):
    return [message(("user", "assistant")[number % 2], text) for number, text in enumerate(said)]


CONVERSATION = st.lists(st.sampled_from(["a", "a ", "a b", "\nb", ""]), min_size=1, max_size=5).map(turns)


@given(CONVERSATION, CONVERSATION, st.booleans())
def test_splitting_conversations_loses_nothing(chosen, rejected, as_transcripts):
    def written(side):
        speakers = {"user": "Human", "assistant": "Assistant"}
        return "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in side) if as_transcripts else side

    pair = read_row({"chosen": written(chosen), "rejected": written(rejected)}).pair
    assert (pair.prompt + pair.chosen, pair.prompt + pair.rejected) == (chosen, rejected)
    assert pair.chosen and pair.rejected
    assert pair.chosen[0] != pair.rejected[0] or 1 in (len(pair.chosen), len(pair.rejected))


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [("ab", "abcd"), ("ab", "cd"), ("abcd", "axyz")],
    ids=["one continues the other", "they differ at once", "they part early"],
)
def test_the_tokens_of_an_implicit_prompt_rebuild_each_conversation(tmp_path, chosen, rejected):
    pairs = read(tiny.write_jsonl(tmp_path / "pairs.jsonl", [{"chosen": turns(chosen), "rejected": turns(rejected)}]))
    context, *sides = texts(pairs)
    assert [context + side for side in sides] == [chatml(turns(chosen)), chatml(turns(rejected))]
    assert all(sides)


def test_the_manuals_example_rows_are_what_it_says():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    examples = re.findall(r"^\*\*([^*]+)[.,]\*\*.*?```json\n(.*?)\n```", manual, re.DOTALL | re.MULTILINE)
    found = [read_row(json.loads(row)) for _, row in examples[:-1]]
    assert len(split_ranking(json.loads(examples.pop()[1]), False)) == 3
    assert [x.format.lower() for x in found] == [title.lower() for title, _ in examples] and len(found) == 15
    assert all(x.pair == found[3].pair for x in found[3:])


def test_columns_and_roles_as_a_spreadsheet_spells_them():
    row = {"Prompt": [{"role": "User ", "content": "a"}], "CHOSEN": "b", "rejected": "c", "Chosen Reward": "2"}
    found = read_row(Columns({}).rename(row | {"Rejected": "a note"}))
    clean = {"prompt": [{"role": "user", "content": "a"}], "chosen": "b", "rejected": "c"}
    assert found.pair == read_row(clean).pair and found.rewards[0] == 2
    with pytest.raises(UserError, match="no value for instruction"):
        read_row({"instruction": None, "input": "a", "chosen": "b", "rejected": "c"})


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({"instruction": "cat", "context": "one"}, "cat\n\none"),
        ({"question": "cat", "input": "dog", "context": "one"}, "cat\n\ndog\n\none"),
        ({"instruction": "cat", "context": ""}, "cat"),
        ({"instruction": "one cat", "context": "one"}, "one cat"),
        ({"instruction": "cat", "context": "one", "system": "one"}, "cat"),
        ({"instruction": "cat", "context": "one", "messages": [message("user", "one cat")]}, "one cat"),
    ],
)
def test_a_passage_in_context_joins_its_question_once(columns, question):
    assert read_row(columns | {"chosen": "red", "rejected": "blue"}).pair.prompt[-1] == message("user", question)


@pytest.mark.parametrize("label", [True, 0, "false"])
def test_unpaired_rows_are_refused_as_such(tmp_path, label):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "cat", "completion": "red", "label": label}])
    with pytest.raises(UserError, match="method=kto and apo_zero train on such rows") as refusal:
        read(path)
    assert "data.columns" not in str(refusal.value)


@pytest.mark.parametrize("rejected", [True, False], ids=["pairs", "sft"])
@pytest.mark.parametrize("column", ["prompt", "Question"])
def test_a_row_without_the_prompt_that_its_file_has_is_listed(tmp_path, column, rejected):
    replies = {"chosen": "The cat is red", "rejected": "The cat is blue"}
    Dataset.from_dict({column: [None, "cat"]} | {x: [text] * 2 for x, text in replies.items()}).to_parquet(
        tmp_path / "pairs.parquet"
    )
    for path in (
        tmp_path / "pairs.parquet",
        tiny.write_jsonl(tmp_path / "a.jsonl", [replies, replies | {column: "cat"}]),
    ):
        assert [(row.row, row.reason) for row in read(path, rejected=rejected).dropped] == [
            (1, "the question is empty")
        ]
    tiny.write_jsonl(tmp_path / "b.jsonl", [replies])  # Whole texts, in a file of their own
    assert read(tmp_path / "*.jsonl", rejected=rejected).index[["source", "row"]].tolist() == [(0, 2), (1, 1)]


@pytest.mark.parametrize(
    ("question", "passage"), [("Translate this word into French", "word"), ("Summarize", "He said: Summarize it.")]
)
def test_a_passage_that_shares_words_with_its_question_is_kept(question, passage):
    row = {"instruction": question, "context": passage, "chosen": "red", "rejected": "blue"}
    assert read_row(row).pair.prompt == [message("user", f"{question}\n\n{passage}")]


@pytest.mark.parametrize("empty", [{"context": ""}, {"context": "", "instruction": None}, {"messages": []}])
def test_empty_columns_do_not_stand_for_a_missing_question(tmp_path, empty):
    replies = {"chosen": "It opened in 1871.", "rejected": "It opened in 1900."}
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [replies | empty, replies | {"instruction": "When?"}])
    assert [row.row for row in read(path).dropped] == [1]
