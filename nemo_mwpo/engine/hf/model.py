"""A transformers model in memory, wrapped so that Megatron's schedule and optimizer can train it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import DTYPES, Settings, TrainSettings
from nemo_mwpo.data.batches.micro_batches import Cost
from nemo_mwpo.data.batches.packing import Pack
from nemo_mwpo.engine.hf.attention import use_pack_attention
from nemo_mwpo.engine.hf.forward import PackForward
from nemo_mwpo.engine.hf.layers import layers_of, move_to_device, set_value
from nemo_mwpo.engine.hf.sharded_forward import ShardedForward
from nemo_mwpo.engine.lazy_weights import keep_quantised, owners_of
from nemo_mwpo.engine.loaded_model import CannotReply, LoadedModel
from nemo_mwpo.engine.parallel.fsdp import ShardedModel, shard_groups
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.hf.classes import RanOutOfMemory, transformers_errors
from nemo_mwpo.models.hf.generate import generate_greedily
from nemo_mwpo.models.hf.model import TransformersModel
from nemo_mwpo.models.lora import nf4
from nemo_mwpo.models.weight import Weight


class LoadedTransformersModel(LoadedModel):
    """Has one chunk, which is the whole model."""

    chunks: Sequence["TransformersChunk"]
    cost = Cost()
    reaches_every_parameter = False
    has_parallel_linears = False

    def __init__(self, source: TransformersModel, settings: Settings, world: World) -> None:
        self.source = source
        self.world = world
        with world.fail_together():
            self.chunk = TransformersChunk(source, settings.train)
        self.chunks = [self.chunk]
        self.config = self.chunk.config
        self._groups = shard_groups(settings.parallel) if settings.parallel.shard_weights and world.size > 1 else None
        self._sharded_forward: ShardedForward | None = None
        # LoRA may rename the parameters.
        self._names = {parameter: name for name, parameter in self.chunk.model.named_parameters()}
        quantised = source.quantised if source.stays_quantised else {}
        self._packed = {self.chunk.model.get_parameter(name): matrix for name, matrix in quantised.items()}

    def load_weights(self, trains: bool, read_trained: bool) -> None:
        model, results = self.chunk.model, self.source.probe_results
        fill = partial(self._fill, read_trained)
        with self.world.fail_together():
            self._pack_quantised()
            if self._groups is None:
                fill(list(self._names))
                return
            layers = [model.get_submodule(name) for name in results.layers]
            replicated = [parameter for parameter, name in self._names.items() if name in results.used_elsewhere]
            self.sharded = ShardedModel(model, layers, replicated, fill, self.config.params_dtype, trains, self._groups)
        self.sharded.start()
        model.get_input_embeddings().register_forward_hook(_trim_heap_before_backward)
        self._sharded_forward = ShardedForward(
            self.chunk.plain_forward, self.sharded, self.world, np.array(results.sample)
        )
        self.chunk.log_probs = self._sharded_forward

    def _pack_quantised(self) -> None:
        """Gives each parameter that stays in 4 bits the shape of its packed bytes. `_fill` reads them."""
        owners = owners_of(self.chunk.model)
        for parameter, matrix in self._packed.items():
            shape = tuple(matrix.oriented(parameter).shape)
            keep_quantised(*owners[parameter], shape, matrix.oriented)
            # FSDP2 copies them with a kernel that, on CUDA, would change any bytes that read as a NaN in bf16.
            parameter.data = parameter.new_empty(nf4.packed_bytes(shape) // 4, dtype=torch.float32)

    def _fill(self, read_trained: bool, parameters: Sequence[Parameter]) -> None:
        """Reads the values of ``parameters``, with only a few in host memory at a time."""
        read = []
        for parameter in parameters:
            if not parameter.is_meta:
                continue
            if parameter in self._packed:
                set_value(parameter, self.source.read_quantised(self._names[parameter]).packed.view(parameter.dtype))
            elif parameter.requires_grad and not read_trained:
                set_value(parameter, torch.zeros_like(parameter, device=current_backend().device))
            else:
                read.append(parameter)
        values = self.source.read_parameters([self._names[parameter] for parameter in read], self.config.params_dtype)
        for parameter, value in zip(read, values, strict=True):
            set_value(parameter, value)

    def generate(self, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]) -> list[list[int]]:
        """Each rank takes a share. Only packable models take a batch, since only attention surely ignores padding."""
        if message := self.source.probe_results.cannot_generate:
            raise CannotReply(message)
        rank, ranks = self.world.rank, self.world.size
        per_round = len(prompts) if self.source.shares_prefixes else ranks
        replies: list[list[int]] = []
        with self.chunk.own_attention():
            for start in range(0, len(prompts), per_round):
                batch = prompts[start : start + per_round]
                by_rank = self.world.gather(self._generate(batch[rank::ranks], limit, stops))
                replies += [by_rank[index % ranks][index // ranks] for index in range(len(batch))]
        return replies

    def _generate(self, prompts: Sequence[np.ndarray], limit: int, stops: Collection[int]) -> list[list[int]]:
        """Returns the replies to this rank's prompts, which may be none."""
        if self._sharded_forward:  # After a failure, the ranks would be out of step, so the run could not go on.
            with _generating(self.source.name, "Set train.sample_prompts=0."):
                return self._sharded_forward.generate(prompts, limit, stops)
        try:
            with self.world.fail_together(), _generating(self.source.name):
                return generate_greedily(self.chunk.model, prompts, limit, stops) if prompts else []
        except UserError as error:
            raise CannotReply(str(error)) from error

    def take_expert_load(self) -> None:
        return None


def _trim_heap_before_backward(embedding: torch.nn.Module, inputs: object, output: object) -> None:
    """Makes room for a sharded embedding's whole gradient, in the gaps that the all-gathered layers have left."""
    if isinstance(output, Tensor) and output.requires_grad:
        output.register_hook(lambda gradient: current_backend().trim_heap())


@contextmanager
def _generating(name: str, advice: str = "") -> Iterator[None]:
    """Turns a failure to generate into a `UserError`, but for a lack of memory, where the caller knows what helps."""
    try:
        with transformers_errors(name, "cannot generate", advice):
            yield
    except RanOutOfMemory as error:
        raise MemoryError(str(error)) from error


class TransformersChunk(torch.nn.Module):
    """A whole transformers model, with the interface of a Megatron model chunk. It is built without its weights."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, source: TransformersModel, train: TrainSettings) -> None:
        super().__init__()
        dtype = DTYPES[train.precision]
        # Megatron's schedule and optimizer read only the dtypes and their own hooks from this.
        self.config = TransformerConfig(
            num_layers=1, hidden_size=1, num_attention_heads=1, params_dtype=dtype, bf16=dtype == torch.bfloat16
        )
        results = source.probe_results
        self.name = source.name
        self._weights = source.weights()
        self.model = source.load(dtype, only=())
        move_to_device(self.model)
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in results.trained)
        self._restore_attention = use_pack_attention(self.model) if results.batching == "packed" else None
        if train.recomputes:  # transformers' own gradient checkpointing works only in training mode.
            for layer in list(layers_of(self.model).values())[: train.recompute_layers]:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.plain_forward = PackForward(self.model, results.batching, results.head)
        self.log_probs: Callable[[Pack], Tensor] = self.plain_forward

    def weights(self) -> Iterator[tuple[Weight, torch.nn.Parameter]]:
        return ((weight, self.model.get_parameter(weight.name)) for weight in self._weights)

    def train(self, mode: bool = True) -> "TransformersChunk":
        """Stays in evaluation mode, the only switch that turns off every model's dropout and router noise."""
        return super().train(False)

    def set_input_tensor(self, tensor: object) -> None:
        """Does nothing, since there is no earlier pipeline stage."""

    def forward(self, pack: Pack) -> Tensor:
        try:
            return self.log_probs(pack)
        except RuntimeError as error:
            if "BFloat16" not in str(error):  # The probe ran only in float32.
                raise
            raise UserError(f"{self.name} does not run in bf16 ({error}). Set train.precision=fp32.") from error

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Within this, the model attends as it was written to, and not over a pack."""
        if self._restore_attention:
            self._restore_attention()
        try:
            yield
        finally:
            if self._restore_attention:
                use_pack_attention(self.model)
