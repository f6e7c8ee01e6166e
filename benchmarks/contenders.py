"""One epoch of DPO by one contender, in this process, with the seconds of each phase."""

import copy
import json
import os
import runpy
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
import torch

from nemo_mwpo.backends import use_backend
from nemo_mwpo.cli import main as nemo_mwpo
from nemo_mwpo.console import is_first_rank
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.runs.folder import RunFolder
from nemo_mwpo.startup import prepare_process

BETA, LR, RANK = 0.1, 5e-7, 16
STOCK_SCRIPT = Path(__file__).parents[1] / "tests/aligner/user/train.py"
Outcome = tuple[list[float], float | None]  # each step's loss, and the mean chosen log-probability
IMPORTS, INPUTS, LOADING, DRY_RUN = "Imports", "Data and plan", "Loading", "Dry run"
SCORING, STEPS, CHECKPOINT, EXPORT = "Reference", "Steps", "Checkpoint", "Export"
PHASES = (IMPORTS, INPUTS, LOADING, DRY_RUN, SCORING, STEPS, CHECKPOINT, EXPORT)
seconds: dict[str, float] = defaultdict(float)


@dataclass
class Task:
    model: str
    data: str
    nemo: str
    batch: int
    precision: str
    device: str
    micro_batch: int = 1

    def rows(self) -> list[dict[str, str]]:
        return [json.loads(line) for line in Path(self.data).read_text().splitlines()]


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Adds the time of a block or a function to ``phase``, without that of the phases within it."""
    started, counted = time.perf_counter(), sum(seconds.values())
    yield
    torch.ones(1, device=use_backend().device).item()  # waits for the device
    seconds[phase] += time.perf_counter() - started - (sum(seconds.values()) - counted)


def time_calls(phase: str, owner: object, *functions: str) -> None:
    for name in functions:
        setattr(owner, name, timed(phase)(getattr(owner, name)))


def end_imports() -> None:
    seconds[IMPORTS] = time.time() - psutil.Process().create_time()


def our_outcome() -> Outcome:
    lines = [line for line in RunFolder("run").metrics() if line["split"] == "train"]
    return [line["loss"] for line in lines], mean(line["chosen_logp"] for line in lines)


def train(task: Task, *overrides: str) -> Outcome:
    """With no validation and no sample replies, as the peers have none."""
    from nemo_mwpo.engine.megatron_setup import set_up_megatron

    set_up_megatron()
    from nemo_mwpo.engine import job, loop, run
    from nemo_mwpo.engine.training import learner

    end_imports()
    time_calls(INPUTS, run, "start_job")
    time_calls(LOADING, job, "check_weights")
    time_calls(LOADING, learner, "Policy", "make_optimizer")
    time_calls(DRY_RUN, loop, "dry_run")
    time_calls(SCORING, loop, "score_reference")
    time_calls(STEPS, loop, "take_step")
    time_calls(CHECKPOINT, loop.Saver, "save", "wait")
    time_calls(EXPORT, loop, "export_last_step")
    settings = [f"train.global_batch_size={task.batch}", f"train.precision={task.precision}", f"optim.lr={LR}"]
    settings.append("train.sample_prompts=0")
    nemo_mwpo(["train", f"model.name={task.model}", f"data.train={task.data}", "output_dir=run", *settings, *overrides])
    return our_outcome()


def train_grouped(task: Task) -> Outcome:
    return train(task, "data.group_by_prompt=true")


def train_lora(task: Task) -> Outcome:
    return train(task, f"lora.rank={RANK}")


def warm_up(model: Any, task: Task, pairs: list[list[list[int]]]) -> None:
    """Runs the longest micro-batch forward and backward, as `train` does on an accelerator."""
    if task.device == "cpu":
        return
    longest = max((prompt + side for prompt, *sides in pairs for side in sides), key=len)
    ids = torch.tensor([longest] * 2 * task.micro_batch, device=model.device)
    with timed(DRY_RUN), torch.autocast(task.device, torch.bfloat16, task.precision == "bf16"):
        model(ids, use_cache=False).logits[:, -1].sum().backward()
    model.zero_grad()


def trl(task: Task, weights: torch.dtype = torch.float32, adapter: object = None, **options: object) -> Outcome:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    end_imports()

    class Verbatim(DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
            return dataset  # It would add a second EOS.

    tokenizer = NativeModel(task.model).tokenizer()
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    rows = [dict(zip(columns, tokens(tokenizer, row), strict=True)) for row in task.rows()]
    config = DPOConfig(
        output_dir="run",
        beta=BETA,
        learning_rate=LR,
        num_train_epochs=1,
        per_device_train_batch_size=task.micro_batch,
        gradient_accumulation_steps=task.batch // task.micro_batch,
        gradient_checkpointing=False,
        max_length=None,
        bf16=task.precision == "bf16",
        use_cpu=task.device == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    # With an adapter, its reference is the same model without it.
    with timed(LOADING):
        models = [AutoModelForCausalLM.from_pretrained(task.model, dtype=weights) for _ in range(1 if adapter else 2)]
        data = Dataset.from_list(rows)
        trainer = Verbatim(*models, args=config, train_dataset=data, processing_class=tokenizer, peft_config=adapter)
    warm_up(trainer.model, task, [list(row.values()) for row in rows])
    with timed(STEPS):
        trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    return [line["loss"] for line in steps], mean(line["logps/chosen"] for line in steps)


def trl_bf16(task: Task) -> Outcome:
    return trl(task, torch.bfloat16)


def trl_liger(task: Task) -> Outcome:
    return trl(task, torch.bfloat16, use_liger_kernel=True)


def trl_peft(task: Task) -> Outcome:
    from peft import LoraConfig

    adapter = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return trl(task, torch.bfloat16 if task.precision == "bf16" else torch.float32, adapter)


def tokens(tokenizer: Any, row: dict[str, str]) -> list[list[int]]:
    return tokenizer(list(row.values()), add_special_tokens=False)["input_ids"]


def plain(task: Task) -> Outcome:
    """Each sequence on its own if the micro-batch is one pair, and so with no padding; else padded together."""
    from transformers import AutoModelForCausalLM

    end_imports()
    tokenizer = NativeModel(task.model).tokenizer()
    dtype = torch.bfloat16 if task.precision == "bf16" else torch.float32
    with timed(LOADING):
        policy = AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype).to(task.device)
        reference, optimizer = copy.deepcopy(policy), torch.optim.AdamW(policy.parameters(), LR, fused=True)
    pairs = [tokens(tokenizer, row) for row in task.rows()]

    def sums(model: Any, sequences: list[tuple[list[int], list[int]]]) -> torch.Tensor:
        if len(sequences) == 2:
            return torch.cat([sums(model, [sequence]) for sequence in sequences])
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + r) for p, r in sequences], True).to(task.device)
        logits = model(ids[:, :-1], use_cache=False).logits
        places = [(n, len(p), len(p) + len(r)) for n, (p, r) in enumerate(sequences)]
        entropy = torch.nn.functional.cross_entropy
        return -torch.stack(
            [entropy(logits[n, a - 1 : b - 1].float(), ids[n, a:b], reduction="sum") for n, a, b in places]
        )

    @timed(STEPS)
    def step(batch: list[list[list[int]]]) -> list[float]:
        totals = torch.zeros(2, device=task.device)
        for start in range(0, len(batch), task.micro_batch):
            sequences = [(p, side) for p, *sides in batch[start : start + task.micro_batch] for side in sides]
            with torch.no_grad():
                fixed = sums(reference, sequences)
            found = sums(policy, sequences)
            chosen, rejected = (found - fixed).view(-1, 2).T
            loss = -torch.nn.functional.logsigmoid(BETA * (chosen - rejected)).sum()
            (loss / len(batch)).backward()
            totals += torch.stack([loss, found[::2].sum()]).detach()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return (totals / len(batch)).tolist()

    warm_up(policy, task, pairs)
    steps = [step(pairs[start : start + task.batch]) for start in range(0, len(pairs), task.batch)]
    return [loss for loss, _ in steps], mean(chosen for _, chosen in steps)


def aligner_arguments(task: Task) -> list[str]:
    """For the same script and config, with and without the plugin."""
    settings = {
        "pretrained_checkpoint.restore_from_path": task.nemo,
        "model.data.data_prefix": f"{{train: [{task.data}], validation: [{task.data}], test: [{task.data}]}}",
        "model.data.seq_length": 8192,
        "model.global_batch_size": task.batch,
        "model.micro_batch_size": task.micro_batch,
        "model.megatron_amp_O2": task.precision == "bf16",
        "model.dpo.log_prob_forward_micro_batch_size": task.micro_batch,
        "model.dpo.ref_policy_kl_penalty": BETA,
        "model.optim.name": "adamw",
        "model.optim.lr": LR,
        "trainer.accelerator": use_backend().lightning_accelerator,
        "trainer.precision": "bf16" if task.precision == "bf16" else 32,
        "trainer.dpo.limit_val_batches": 0,
        "trainer.dpo.save_interval": 0,
        "exp_manager.explicit_log_dir": "run",
        "+exp_manager.create_checkpoint_callback": False,
    }
    return [*(f"{key}={value}" for key, value in settings.items()), "~model.optim.bucket_cap_mb", "~model.optim.sched"]


def aligner(task: Task) -> Outcome:
    from nemo_mwpo import register

    register()
    from nemo_mwpo.aligner.batch_builder import BatchBuilder
    from nemo_mwpo.aligner.trainer import PreferenceTrainer

    end_imports()
    time_calls(SCORING, BatchBuilder, "store_reference")
    time_calls(STEPS, PreferenceTrainer, "train_single_step")
    nemo_mwpo(["aligner", "--script", str(STOCK_SCRIPT), *aligner_arguments(task)])
    return our_outcome()


def stock_fused(task: Task) -> Outcome:
    """The stock trainer cannot run without Apex and Transformer Engine, so it has our stand-ins for them."""
    from nemo_mwpo.aligner.nemo_setup import prepare_nemo

    prepare_nemo()
    from nemo_aligner.algorithms.dpo import DPOTrainer
    from nemo_aligner.models.nlp.gpt.megatron_gpt_dpo_model import MegatronGPTDPOModel as Model

    end_imports()
    time_calls(SCORING, Model, "get_ref_policy_logprobs")
    time_calls(STEPS, DPOTrainer, "train_single_step")
    sys.argv = [str(STOCK_SCRIPT), *aligner_arguments(task)]
    runpy.run_path(str(STOCK_SCRIPT), run_name="__main__")
    return [json.loads(line)["loss"] for line in Path("host_metrics.jsonl").read_text().splitlines()], None


def stock(task: Task) -> Outcome:
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    from nemo_mwpo.aligner import attention

    attention.Attention = DotProductAttention
    return stock_fused(task)


if __name__ == "__main__":
    if sys.argv[1].startswith(("trl", "plain")):
        use_backend()  # The peers get its settings too: on a GPU, they are far slower with cuDNN's attention.
    elif sys.argv[1].startswith(("train", "aligner")):
        prepare_process()  # A command does this first, before any tensor is allocated.
    losses, chosen_logp = globals()[sys.argv[1]](Task(**json.loads(sys.argv[2])))
    memory = use_backend().peak_memory() * int(os.environ.get("WORLD_SIZE", 1))
    if is_first_rank():
        result = {"phases": seconds, "peak_memory": memory, "losses": losses, "chosen_logp": chosen_logp}
        Path("result.json").write_text(json.dumps(result))
