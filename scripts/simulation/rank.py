"""Runs the real ``train`` as one rank of a job, from its start to the end of its second step.

The second step is the first that all-gathers new weights. This patches its process for good.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg

from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.compose import read_settings
from nemo_mwpo.engine import job, run
from nemo_mwpo.engine.megatron_setup import set_up_megatron
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.hub.files import ModelFiles
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.native.tensor_map import TensorMap
from nemo_mwpo.models.native.weights import constants_of
from scripts.simulation import device
from scripts.simulation.recorder import Recorder
from scripts.simulation.trace import Trace
from scripts.simulation.values import DEVICE

T = TypeVar("T")
STEP = "step 2"
_BACKEND = "simulated"


class _Done(BaseException):
    pass


def simulate(arguments: Sequence[str], rank: int, devices: int, nodes: int, memory: int) -> Trace:
    """Returns what one rank does in ``train ARGUMENTS``, on ``nodes`` × ``devices`` GPUs of ``memory`` bytes."""
    recorder = Recorder()
    device.install(recorder, devices, memory)
    # On the host, each simulated rank is the first, with a folder of its own.
    os.environ.update(RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(devices), WORLD_SIZE=str(devices * nodes))
    _start_process_group(rank, devices * nodes)
    set_up_megatron()
    _leave_out_weights()
    _mark_phases(recorder)
    run.start_world = _start_world
    with recorder, suppress(_Done):
        run.train([run.for_training(read_settings([*arguments, "model.implementation=megatron"]))])
    if STEP not in recorder.trace:
        raise UserError("The simulation needs data for two steps.")
    return recorder.trace


def _start_process_group(rank: int, ranks: int) -> None:
    dist.Backend.register_backend(_BACKEND, fake_pg._create_fake_pg, extended_api=True, devices=["cpu", DEVICE.type])
    dist.init_process_group(_BACKEND, store=fake_pg.FakeStore(), rank=rank, world_size=ranks)
    new_group = dist.new_group
    dist.new_group = lambda *arguments, backend=None, **options: new_group(*arguments, **options)  # not gloo's


class _LoneWorld(World):
    """Takes every other rank to agree with this one."""

    def __init__(self) -> None:
        self.rank, self.size = 0, dist.get_world_size()

    @cached_property
    def background(self) -> World:
        return self

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        return work()


@contextmanager
def _start_world(runs: object) -> Iterator[World]:
    yield _LoneWorld()


class _Stored:
    """Stands in for a tensor on disk."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape

    def get_shape(self) -> Sequence[int]:
        return self.shape

    def __getitem__(self, index: Any) -> torch.Tensor:
        return torch.empty(self.shape, dtype=torch.bfloat16, device=DEVICE)[index]


def _leave_out_weights() -> None:
    """Lets a model have only a config and a tokenizer."""
    from nemo_mwpo.engine.native.gpt import PackGPT

    def stored(model: NativeModel) -> dict[str, _Stored]:
        shapes = {location.name: location.shape for location in model.loaded_locations.values()}
        if model.stated.tied:
            del shapes["lm_head.weight"]
        names = TensorMap(model.stated)
        for layer in range(model.stated.layers):
            shapes |= {names.loaded_name(name): shape for name, shape in constants_of(model.stated, layer).values()}
        return {name: _Stored(shape) for name, shape in shapes.items()}

    build = PackGPT.__init__

    def build_on_device(*arguments: Any) -> None:
        with DEVICE:  # A parameter that is moved to the meta device becomes another object, without its attributes.
            build(*arguments)

    PackGPT.__init__ = build_on_device
    NativeModel._stored = property(stored)
    ModelFiles.weight_files = []
    job.fetch_weights = lambda inputs: None


def _mark_phases(recorder: Recorder) -> None:
    from nemo_mwpo.engine import loop

    def beginning(name: str, function: Callable[..., T]) -> Callable[..., T]:
        def call(*arguments: Any) -> T:
            recorder.begin(name)
            return function(*arguments)

        return call

    take_step = loop.take_step

    def step(*arguments: Any) -> dict[str, float | None]:
        recorder.begin("step 2" if "step 1" in recorder.trace else "step 1")
        metrics = take_step(*arguments)
        if STEP in recorder.trace:
            raise _Done
        return metrics | {"loss": 0.0}  # Only the last stage has one.

    loop.dry_run = beginning("dry run", loop.dry_run)
    loop.score_reference = beginning("reference", loop.score_reference)
    loop.take_step = step
