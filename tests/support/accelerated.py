"""Runs `train` on the CPU, but along the paths that a large model takes on an accelerator."""

import os
from functools import partial

import torch

from tests.support import jobs

BUCKET_SIZE = 1500  # about one tiny expert


def force_paths(bucket_size=BUCKET_SIZE):
    from nemo_mwpo.backends import CPU, CUDA
    from nemo_mwpo.backends.kernels.attention_check import attend_in_blocks
    from nemo_mwpo.engine.megatron_setup import set_up_megatron

    set_up_megatron()
    from nemo_mwpo.engine import loop
    from nemo_mwpo.engine.optimizer import distributed as optimizer

    loop.needs_dry_run = lambda job: True
    optimizer.DistributedDataParallelConfig = partial(optimizer.DistributedDataParallelConfig, bucket_size=bucket_size)
    CPU.row_multiple = CUDA.row_multiple  # An idle rank's pack then has a single token, so most experts get none.
    CPU.attention_kernel = lambda *unused: attend_in_blocks  # As a fused kernel, it gets copies of shared keys.
    # On a CPU torch's grouped matmul is a loop. It takes float32 too, in rows that are multiples of 16 bytes.
    CPU.grouped_kernel = lambda self, weight, experts: (
        None if any(size * weight.itemsize % 16 for size in weight.shape) else torch._grouped_mm
    )


def command_line(*arguments):
    force_paths()
    jobs.command_line(*arguments)


def with_one_rank_falling_back(*arguments):
    """As if the first rank's kernels had failed their self-checks."""
    from nemo_mwpo.backends import CPU, Backend

    force_paths()
    if os.environ["RANK"] == "0":
        CPU.attention_kernel, CPU.grouped_kernel = Backend.attention_kernel, Backend.grouped_kernel
    jobs.command_line(*arguments)
