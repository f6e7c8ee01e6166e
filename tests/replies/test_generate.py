import json
import shutil
from pathlib import Path

import pytest
from tokenizers import decoders
from transformers import AutoModelForCausalLM

from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.methods import Needs
from nemo_mwpo.replies.generating.decoding import Decoder, Generation
from nemo_mwpo.replies.generating.local import LocalModel
from tests.replies.conftest import alone
from tests.support import own_code, tiny

EXACT = ("train.precision=fp32", "--max-new-tokens=6")
TURNS = [
    {"role": "system", "content": "one"},
    {"role": "user", "content": "The cat"},
    {"role": "assistant", "content": "runs"},
    {"role": "user", "content": "The dog"},
]


def said(text):
    return [{"role": "assistant", "content": text}]


def written(name="model_outputs.json"):
    return json.loads(Path(name).read_text())


def expected(folder, text):
    tokens, _ = alone(AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer().encode(text), {1}, 6)
    return tiny.tokenizer().decode([token for token in tokens if token != 0])


@pytest.mark.parametrize("wrap", [False, True])
def test_prompts_have_the_tokens_of_training(tmp_path, wrap):
    tool = {"type": "function", "function": {"name": "over", "parameters": {}}}
    pairs = [
        {"prompt": "The answer is ", "chosen": "red", "rejected": "blue"},  # The space goes with the response.
        {"prompt": TURNS, "chosen": said("red"), "rejected": said("blue")},
        {"chosen": TURNS[1:] + said("red"), "rejected": TURNS[1:] + said("blue")},
        {"prompt": TURNS[1:2], "tools": [tool], "chosen": said("red"), "rejected": said("blue")},
        {"chosen": "\n\nHuman: one\n\nAssistant: red", "rejected": "\n\nHuman: one\n\nAssistant: blue"},
        {"instruction": "under", "input": "over", "chosen": "red", "rejected": "blue"},
        {"prompt": "green", "response_a": " red", "response_b": " blue", "label": "b"},
        {"prompt": "Paris", "responses": [" red", " blue", " cat"], "scores": [1, 1, 2]},
        tiny.rows(1)[0],
    ]
    file = str(tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs * 2))
    template = tmp_path / "template.jinja"
    template.write_text("{{ tools | tojson if tools }}" + tiny.CHATML)
    settings = read_settings([f"data.wrap_in_chat={wrap}", f"data.chat_template={template}", "data.system_prompt=red"])
    tokenizer = HuggingFaceTokenizer(tiny.tokenizer(template.read_text()))
    trained = DataSettings(file, wrap_in_chat=wrap, system_prompt="red").load(tokenizer, 999, Needs())["train"]
    wanted = list(dict.fromkeys(tuple(trained[number].prompt) for number in range(len(trained))))
    model = LocalModel(str(tiny.save_model(tmp_path / "model", max_position_embeddings=999)), settings)
    assert [tuple(prompt.tokens) for prompt in model.read_prompts(file)] == wanted
    assert len(wanted) == len(pairs)


def test_lines_and_alpaca_evals_rows_give_its_file(command, llama):
    questions = ["The cat", "The answer is red green blue"]
    Path("lines.txt").write_bytes(b"\xef\xbb\xbfThe cat\r\n\r\nThe answer is red green blue\r\nThe cat\r\n")
    Path("rows.json").write_text(json.dumps([{"instruction": x, "output": "a", "dataset": "koala"} for x in questions]))
    replies = [expected(llama, f"<|start|>user\n{x}<|end|>\n<|start|>assistant\n") for x in questions]
    for file, dataset in (("lines.txt", "lines"), ("rows.json", "koala")):
        code, out, _ = command("generate", llama, file, *EXACT)
        assert code == 0 and "2 replies of 6.0 tokens" in out and "2 did not stop" in out
        rest = {"dataset": dataset, "generator": str(llama), "tokens": 6, "stopped": False}
        rest |= {"original_output": "a"} if file == "rows.json" else {}
        assert written() == [{"instruction": x, "output": y} | rest for x, y in zip(questions, replies, strict=True)]


def test_a_runs_model_replies_to_conversations(command, llama):
    shutil.copytree(llama, "run/model")
    Path("run/config.yaml").touch()
    rows = [{"messages": TURNS + said("red")}, {"instruction": " "}, {"instruction": "The cat " * 200}]
    code, out, _ = command("generate", "run", tiny.write_jsonl(Path("chat.jsonl"), rows), *EXACT)
    assert code == 0 and "is empty (row 2)" in out and "fills the model's context (row 3)" in out
    (row,) = written()
    assert row["instruction"] == "System: one\n\nUser: The cat\n\nAssistant: runs\n\nUser: The dog"
    text = tiny.tokenizer().apply_chat_template(TURNS, tokenize=False, add_generation_prompt=True)
    assert (row["messages"], row["output"]) == (TURNS, expected(llama, text))
    assert command("generate", "run", "model_outputs.json", *EXACT, "-o", "again.json")[0] == 0
    assert written("again.json") == [row]


def test_a_model_without_a_template_gets_trainings_plain_one(command):
    tiny.tokenizer(template=None).save_pretrained(folder := tiny.save_model(Path("base")))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tiny.write_jsonl(Path("rows.jsonl"), [{"instruction": "The cat"}, {"prompt": "The dog"}])
    assert "has no chat template" in command("generate", folder, "rows.jsonl", *EXACT)[1]
    texts = ("User: The cat\n\nAssistant:", "The dog")
    assert [row["output"] for row in written()] == [expected(folder, text) for text in texts]


def test_a_reply_ends_at_the_models_own_stop(command, llama):
    first, _ = alone(AutoModelForCausalLM.from_pretrained(llama), tiny.tokenizer().encode("The dog"), (), 1)
    shutil.copytree(llama, "model")
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    out = command("generate", "model", tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "The dog"}]), *EXACT)[1]
    assert "0 did not stop" in out and "data.wrap_in_chat=true" in out
    assert [(row["output"], row["tokens"], row["stopped"]) for row in written()] == [("", 0, True)]


def sample(command, model, *more, prompts="lines.txt"):
    Path("lines.txt").write_text("".join(f"{' '.join(tiny.WORDS[:count])}\n" for count in range(1, 7)))
    code, sample.out, errors = command("generate", model, prompts, *EXACT, "--samples=3", "--top-p=0.9", *more)
    assert code == 0, errors
    return written()


def test_a_seed_gives_the_same_samples_in_any_batch_and_on_any_number_of_devices(command, llama):
    rows = sample(command, llama)
    assert [row["sample"] for row in rows] == [0, 1, 2] * 6 and len({row["output"] for row in rows}) == 18
    assert sample(command, llama, "--batch-size=2") == rows
    assert sample(command, llama, "--batch-size=4", "devices=2") == rows
    assert sample(command, llama, "--samples=4")[4:7] == rows[3:6]
    assert not {row["output"] for row in sample(command, llama, "--seed=1")} & {row["output"] for row in rows}


def test_an_interrupted_command_goes_on_with_the_same_model_and_settings(command, llama, monkeypatch):
    whole, batches, extend = sample(command, llama), [], Decoder.extend

    def interrupted(self, batch, may_hand_back):
        batches.append(len(batch))
        if len(batches) == 3:
            raise KeyboardInterrupt
        extend(self, batch, may_hand_back)

    monkeypatch.setattr(Decoder, "extend", interrupted)
    shutil.copytree(llama, "model")
    assert command("generate", "model", "lines.txt", *EXACT, "--samples=3", "--top-p=0.9", "--batch-size=3")[0] == 130
    (journal,) = Path("cache/replies").iterdir()
    journal.write_text(journal.read_text() + '\n{"half a li')
    sample(command, "model", "--temperature=0.5")
    assert "from before" not in sample.out
    sample(command, tiny.save_model(Path("model"), seed=1))
    assert "from before" not in sample.out
    shutil.copytree(llama, "model", dirs_exist_ok=True)
    assert [row["output"] for row in sample(command, "model")] == [row["output"] for row in whole]
    assert "6 of 18 replies are from before" in sample.out and batches[-1] == 12 and not journal.exists()


def test_marks_are_kept_and_plain_text_goes_on_from_its_prompt(llama):
    model = LocalModel(str(llama), read_settings([]))
    encode = model.tokenizer.encode

    def output(prompt, reply, **row):
        return model._columns(Generation(encode(prompt), 9, tokens=encode(reply)), row)["output"]

    assert output("The", "<|bos|><|start|>red") == "<|start|>red"
    assert output("The", " red", instruction="The ", plain_text=True) == "red"
    assert output("The ", " red", instruction="The ", plain_text=True) == " red"
    model.tokenizer.backend_tokenizer.decoder = decoders.Metaspace(replacement="Ġ")  # It drops a leading space.
    assert output("The", " red", instruction="The", plain_text=True) == " red" != output("The", " red")


def test_a_rows_other_columns_are_kept(command, llama):
    rows = [
        {"id": 7, "ask": "The cat", "answer": {"exact": [4]}, "tokens": 9},
        {"id": 8, "ask": "The cat"},
    ]
    tiny.write_jsonl(Path("rows.jsonl"), rows)
    found = sample(command, llama, "data.columns.prompt=ask", prompts="rows.jsonl")
    kept = {"id": 7, "ask": "The cat", "answer": {"exact": [4]}, "original_tokens": 9, "plain_text": True}
    assert len(found) == 3 and all(row.items() >= kept.items() for row in found)
    Path("model_outputs.json").rename("first.json")
    assert sample(command, llama, prompts="first.json") == found


def test_arena_hards_questions_give_its_answers_in_either_format(command, llama):
    reply = expected(llama, "<|start|>user\nThe cat<|end|>\n<|start|>assistant\n")
    first = [{"question_id": name, "category": "x", "turns": [{"content": "The cat"}]} for name in "ab"]
    later = [{"uid": "c", "category": "hard_prompt", "prompt": "The cat"}]
    questions = tiny.write_jsonl(Path("question.jsonl"), first + later)
    assert command("generate", llama, questions, *EXACT, "--format=arena-hard", "-o", "ours.jsonl")[0] == 0
    a, b, c = tiny.read_jsonl(Path("ours.jsonl"))
    assert (a["question_id"], b["question_id"], c["uid"], a["model_id"], c["model"]) == (*"abc", "ours", "ours")
    assert a["choices"] == b["choices"] == [{"index": 0, "turns": [{"content": reply, "token_len": 6}]}]
    assert [turn["content"] for turn in c["messages"]] == ["The cat", {"answer": reply}]


def test_a_models_code_runs_only_when_trusted(command, llama, tmp_path):
    shutil.copytree(llama, "own")
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    Path("own/layers.py").write_text(own_code.MARK.format(str(tmp_path / "ran")) + code)
    config = json.loads(Path("own/config.json").read_text())
    Path("own/config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "layers.Own"}}))
    Path("lines.txt").write_text("The cat")
    for trusted in (False, True):
        assert command("generate", "own", "lines.txt", *EXACT, f"model.trust_remote_code={trusted}")[0] == 0
        assert (tmp_path / "ran").exists() == trusted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("MODEL absent.txt", "There is no data file absent.txt"),
        ("MODEL empty.txt", "empty.txt has no prompt"),
        ("MODEL other.jsonl", "other.jsonl, row 1: it has no value for prompt; its columns are ask."),
        ("MODEL lines.txt -o lines.txt", "is also an input"),
        ("MODEL lines.txt -o run", "run cannot be written"),
        ("MODEL lines.txt optim.lr=1", "no setting optim.lr"),
        ("MODEL lines.txt --batch-size=0", "1 or more"),
        ("MODEL lines.txt --samples=2 --temperature=0", "would be the same"),
        ("MODEL lines.txt --temperature=nan", "must be 0, or from"),
        ("MODEL lines.txt --top-p=0", "must be above 0"),
        ("MODEL lines.txt --format=arena-hard -o answers.jsonl", "needs the ids"),
        ("MODEL lines.txt --format=arena-hard", "-o NAME.jsonl"),
        ("run lines.txt", "has no model/ yet"),
    ],
)
def test_mistakes(command, llama, arguments, message):
    Path("run").mkdir()
    files = {"empty.txt": "\n", "lines.txt": "The cat", "other.jsonl": '{"ask": "The cat"}', "run/config.yaml": ""}
    for name, text in files.items():
        Path(name).write_text(text)
    code, _, errors = command("generate", *arguments.replace("MODEL", str(llama)).split())
    assert code == 2 and message in errors
