"""Random models and pairs for the benchmarks that run `plan` and `train` on a CPU."""

import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # with the vocabulary, and a pair's tokens: fewer where they take long
    "40M": ((8, 512, 1536, 8, 4), 32000, 510),
    "135M": ((30, 576, 1536, 9, 3), 49152, 510),  # SmolLM2's
    "360M": ((32, 960, 2560, 15, 5), 49152, 150),
    "0.5B": ((24, 896, 4864, 14, 2), 151936, 150),  # Qwen2.5's
    "1B": ((16, 2048, 8192, 32, 8), 128256, 150),  # Llama 3.2's
    "3B": ((28, 3072, 8192, 24, 8), 128256, 63),  # Llama 3.2's
    "8B": ((32, 4096, 14336, 32, 8), 128256, 63),  # Llama 3.1's, whose head is not tied
}
COMMAND = (sys.executable, "-m", "nemo_mwpo")


@contextmanager
def random_job(size: str, pairs: int, tokens: int) -> Iterator[tuple[Path, list[str]]]:
    """Yields a scratch folder with a random model and pairs of so many ``tokens``, and the settings that name them."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_random_model(folder / "model", size)
        write_pairs(folder / "pairs.jsonl", pairs, tokens)
        yield folder, [f"model.name={folder / 'model'}", f"data.train={folder / 'pairs.jsonl'}", "backend=cpu"]


def write_random_model(folder: Path, size: str) -> None:
    """Writes it in another process, since a child's peak memory starts from its parent's."""
    writer = multiprocessing.Process(target=_write_random_model, args=(folder, size))
    writer.start()
    writer.join()


def _write_random_model(folder: Path, size: str) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from nemo_mwpo.models.export import write_model
    from nemo_mwpo.models.native.architecture import Architecture
    from nemo_mwpo.models.native.weights import weights_of

    sizes, vocabulary, _ = SHAPES[size]
    config = dict(zip(KEYS, sizes, strict=True)) | {"model_type": "llama", "vocab_size": vocabulary}
    config |= {"tie_word_embeddings": size != "8B", "max_position_embeddings": 8192}
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    shapes = (part for weight in weights_of(Architecture.from_config(config)) for part in weight.parts.items())
    tensors = ((x, (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()) for x, shape in shapes)
    write_model(folder, {"config.json": json.dumps(config).encode()}, tensors, shard_bytes=10**9)


def write_pairs(path: Path, pairs: int, tokens: int) -> None:
    generator = random.Random(0)

    def text() -> str:
        return "".join(f" w{generator.randrange(32000)}" for _ in range(tokens // 3))

    rows = ({key: text() for key in ("prompt", "chosen_response", "rejected_response")} for _ in range(pairs))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def planned(arguments: list[str]) -> dict[str, float]:
    """Returns the estimates of `plan` for its first layout."""
    printed = subprocess.run([*COMMAND, "plan", "--json", *arguments], capture_output=True, text=True)
    if printed.returncode or not (layouts := json.loads(printed.stdout)["layouts"]):
        sys.exit(printed.stderr)
    return layouts[0]


def train(arguments: list[str], output: Path) -> tuple[float, float]:
    """Runs `train`, and returns the peak resident GiB of any process, and the median seconds for a pair."""
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen([*COMMAND, "train", *arguments, f"output_dir={output}"], stdout=log, stderr=log)
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    rate = statistics.median(line["pairs_per_second"] for line in lines if line["split"] == "train")
    shutil.rmtree(output)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**30, 1 / rate
