"""Pipeline stages work out the shapes of their messages, so micro-batches of any lengths interleave without padding."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.engine.conftest import GRADIENT_RUN, Job
from tests.support import accelerated, tiny

A_PAIR_A_PACK = "train.micro_batch_tokens=1"


def recording_messages(*arguments):
    """Runs the command, and writes down the dtype and the length of each message that this rank sends."""
    send = dist.ProcessGroup.send

    def record(group, tensors, *others, **options):
        with Path(f"messages-{os.environ['RANK']}.txt").open("a") as file:
            print(tensors[0].dtype, len(tensors[0]), file=file)
        return send(group, tensors, *others, **options)

    dist.ProcessGroup.send = record
    accelerated.command_line(*arguments)


def messages(job):
    return [tuple(line.split()) for line in (job.folder / "messages-1.txt").read_text().splitlines()]


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (4, ["parallel.pipeline=4", "parallel.virtual_pipeline=2"]),
        (6, ["parallel.pipeline=3", "parallel.virtual_pipeline=3", "parallel.tensor=2", "parallel.sequence=true"]),
    ],
    ids=["four stages", "three stages and sequence"],
)
@pytest.mark.wide(but=["four stages"])
def test_interleaving_with_packs_of_many_lengths(tmp_path, ranks, overrides):
    """A stage has messages of several shapes in flight, over several rounds."""
    job = Job(tmp_path, tiny.save_model(tmp_path / "model", num_hidden_layers=9))
    job.run(*GRADIENT_RUN, *overrides, A_PAIR_A_PACK, ranks=ranks, function=recording_messages).succeeded()
    job.assert_matches_plain("dpo")
    assert {dtype for dtype, _ in messages(job)} == {"torch.float32"}  # Megatron would send shapes, in int64.


def test_interleaved_packs_are_no_longer_than_others(tmp_path):
    model, lengths = tiny.save_model(tmp_path / "model", num_hidden_layers=4), []
    for chunks in (1, 2):
        (folder := tmp_path / str(chunks)).mkdir()
        job, overrides = Job(folder, model), ["parallel.pipeline=2", f"parallel.virtual_pipeline={chunks}"]
        settings = ["method=simpo", "train.sample_prompts=0", "train.max_steps=1", "data.validation=null"]
        job.run(*settings, *overrides, A_PAIR_A_PACK, ranks=2, function=recording_messages).succeeded()
        lengths.append(set(messages(job)))
    assert len(lengths[0]) > 3 and lengths[0] == lengths[1]
