"""A native model in memory: this rank's pipeline stages, with their weights."""

from collections.abc import Collection, Sequence
from operator import itemgetter

import numpy as np
import torch

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.data.batches.micro_batches import Cost
from nemo_mwpo.engine.lazy_weights import keep_quantised, owners_of
from nemo_mwpo.engine.loaded_model import LoadedModel
from nemo_mwpo.engine.native.generate import decode
from nemo_mwpo.engine.native.gpt import PackGPT, transformer_config
from nemo_mwpo.engine.native.moe import choose_matmuls, take_load_imbalance
from nemo_mwpo.engine.parallel.groups import shard_of
from nemo_mwpo.models.native.model import NativeModel
from nemo_mwpo.models.sizes import ModelSize


class LoadedNativeModel(LoadedModel):
    """Has one chunk for each of this rank's virtual pipeline stages."""

    chunks: Sequence[PackGPT]
    reaches_every_parameter = True
    has_parallel_linears = True

    def __init__(self, source: NativeModel, settings: Settings, world: World) -> None:
        parallel = settings.parallel.split
        self.source = source
        self.world = world
        self.architecture = source.architecture
        self.config = transformer_config(self.architecture, settings)
        self._micro_batch_tokens = settings.train.micro_batch_tokens
        self.cost = _cost(source.size(None))
        stages: Sequence[int | None] = range(parallel.chunks) if parallel.chunks > 1 else [None]
        by_name = {weight.name: weight for weight in source.weights()}
        self.chunks = [PackGPT(source, by_name, self.config, stage) for stage in stages]
        self._bases = [base for chunk in self.chunks for base in chunk.weights()]  # before LoRA adds to them

    def load_weights(self, trains: bool, read_trained: bool) -> None:
        with self.world.fail_together():
            if read_trained:
                self._read_weights()
        choose_matmuls(self.modules, self.world)

    @torch.no_grad()
    def _read_weights(self) -> None:
        source, device = self.source, current_backend().device
        owners = owners_of(torch.nn.ModuleList(self.modules))
        for weight, parameter in self._bases:
            shard = shard_of(weight)
            if source.stays_quantised and source.is_quantised(weight):
                matrix, columns = source.read_quantised(weight, *shard)
                parameter.data = matrix.packed.to(device).view(parameter.dtype)
                keep_quantised(*owners[parameter], matrix.shape, itemgetter((..., columns)))
            elif parameter.numel():
                parameter.copy_(source.read(weight, *shard, parameter.dtype))
            else:  # `Layer` has left it empty, but it is not quantised.
                parameter.data = source.read(weight, *shard, parameter.dtype).to(parameter, copy=True)

    def generate(self, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]) -> list[list[int]]:
        return decode(self.chunks, prompts, limit, stops, self._micro_batch_tokens)

    def take_expert_load(self) -> float | None:
        return take_load_imbalance(self.modules) if self.architecture.experts else None


def _cost(model: ModelSize) -> Cost:
    """Returns the FLOPs of the head and of attention, relative to the rest of the layers'."""
    layers = model.all_layers
    body = layers.multiplied + layers.multiplied_in_experts + layers.scanned
    return Cost(model.embedding_parameters / body, layers.attention.total() / body)
