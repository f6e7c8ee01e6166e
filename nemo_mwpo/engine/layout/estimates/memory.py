"""Estimates a job's peak memory on any rank, in bytes.

benchmarks/memory.py compares it with a CPU's, and scripts/simulation with the tensors of a simulated GPU.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from nemo_mwpo.engine.layout.estimates.activations import Activations
from nemo_mwpo.engine.layout.estimates.setup import Setup, Training
from nemo_mwpo.engine.layout.estimates.traffic import communicators
from nemo_mwpo.engine.layout.estimates.weights import ShardedMemory, WeightMemory
from nemo_mwpo.models.export import SHARD_BYTES, writer_count
from nemo_mwpo.models.sizes import ModelSize

_COMMUNICATOR = 600 * 10**6  # Users of NCCL report 0.5 to 0.7 GB for each.


@dataclass(frozen=True)
class Memory:
    """The memory that a rank needs in one phase of a job, by use."""

    phase: str
    uses: dict[str, float]  # bytes

    @property
    def total(self) -> int:
        return round(sum(self.uses.values()))

    @property
    def in_tensors(self) -> int:
        """The bytes without the allowances: what torch counts as allocated, if the experts get even loads."""
        return round(self.total - self.uses["headroom"] - self.uses["process"])

    def __str__(self) -> str:
        details = ", ".join(f"{use} {size / 2**30:.1f}" for use, size in self.uses.items() if size)
        return f"{gib(self.total)} in {self.phase} ({details})"


def gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"


class MemoryEstimator:
    """Estimates the memory of one layout. In its formulas, 4 is the size of a float32."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.profile = setup.machine.profile
        self.itemsize = setup.itemsize
        self.split = setup.split
        self._activations = Activations(setup)

    def peak(self, model: ModelSize, reference: ModelSize | None, training: Training | None) -> Memory:
        """Returns the phase that needs most memory. A model and a separate reference are never loaded together."""
        phases: list[Memory] = []
        if training:
            for weights in self._weights(model):
                phases += self._training(weights, training)
        phases += self._before_training(model, "the model")
        if reference:
            phases += self._before_training(reference, "the reference")
        if training and self.profile.is_host:
            phases.append(self._export(model))
        return max(phases, key=lambda phase: phase.total)

    def _weights(self, model: ModelSize) -> list[WeightMemory]:
        """Returns the weights of each pipeline rank."""
        return [WeightMemory(stage, self.split, self.itemsize) for stage in self.setup.stages(model)]

    def _sharding(self, weights: WeightMemory, trains: bool) -> ShardedMemory | None:
        """Returns None if the weights are not sharded."""
        return ShardedMemory(weights, trains) if self.setup.is_sharded(weights.stage.model) else None

    def _training(self, weights: WeightMemory, training: Training) -> Iterator[Memory]:
        """Yields the moments of a training step at which memory may peak."""
        stage = weights.stage
        sharding = self._sharding(weights, trains=not training.lora_rank)
        activations = self._activations.saved(stage)
        if sharding and sharding.trains:  # The shards are the main weights, and have no copy in bf16.
            shard = 4 * sharding.parameters
            state = {"weights": shard, "gradients": shard, "optimizer": 2 * shard}
            state["moving reference"] = shard if training.moving_reference else 0
            working = self._workspace(weights) + self._activations.saved_logits(stage)
        else:
            state = self._distributed_state(weights, sharding, training)
            # Megatron's DDP allocates its buffers of weights and gradients before it frees the trained weights.
            wrapping = {"optimizer": 0, "moving reference": 0, "working space": state["gradients"] * self.itemsize / 4}
            yield self._phase("the optimizer's start", stage.model, state | wrapping)
            working = self._training_workspace(weights, training, activations)
            if self.profile.is_host and self.setup.replicas > 1:  # gloo reduces a copy of the gradients.
                working = max(working, state["gradients"])
        gaps = (self.profile.allocator_overhead - 1) * (activations + self._activations.of_largest(stage.kinds))
        headroom = gaps + self._activations.of_uneven_experts(stage)
        step = {"activations": activations, "working space": working}
        if not sharding:
            yield self._phase("training", stage.model, state | step, headroom)
            return
        yield self._phase("training", stage.model, state | step | {"FSDP buffers": sharding.buffers_in_layers()}, gaps)
        # Outside the layers, an accelerator can reuse the activations' memory.
        kept = {"activations": activations + gaps if self.profile.is_host else 0, "working space": 0}
        yield self._phase("training", stage.model, state | kept | {"FSDP buffers": sharding.buffers_at_root()})

    def _distributed_state(
        self, weights: WeightMemory, sharding: ShardedMemory | None, training: Training
    ) -> dict[str, float]:
        """Returns what lasts from step to step with Megatron's distributed optimizer, which trains any adapter too."""
        size = sharding.frozen_size() if sharding else weights.size()
        dense, experts = weights.trained(training.lora_rank)
        if training.lora_rank:
            size += self.itemsize * (dense + experts)
        # That optimizer (ZeRO-1) shards Adam's two moments and, in bf16, the float32 main weights.
        shard = self.setup.optimizer_share(dense, experts)
        optimizer_tensors = 3 if self.itemsize < 4 else 2
        return {
            "weights": size,
            "gradients": 4 * (dense + experts),
            "optimizer": 4 * shard * optimizer_tensors,
            "moving reference": 4 * shard if training.moving_reference else 0,
        }

    def _training_workspace(self, weights: WeightMemory, training: Training, activations: float) -> float:
        """Returns the peak of a training step's temporary tensors, with Megatron's distributed optimizer."""
        profile, stage = self.profile, weights.stage
        saved_logits = self._activations.saved_logits(stage)
        if training.lora_rank:
            return self._workspace(weights) + saved_logits
        # A weight's gradient is a temporary until it is added to main_grad. A CPU first upcasts it.
        gradient_itemsize = self.itemsize + (4 if profile.is_host and self.itemsize < 4 else 0)
        at_matrix = max(self._activations.upcast_copy(weights.matrix), gradient_itemsize * weights.matrix)
        in_layers = self._activations.temporaries(stage) + saved_logits + at_matrix
        if not stage.model.is_shardable:  # A native model adds the embedding's gradient straight to main_grad.
            return in_layers
        embedding = stage.model.embedding_parameters
        embedding_gradient = gradient_itemsize * embedding
        # A tied embedding gets two gradients, and the head's is held throughout the backward pass.
        tied_gradient = self.itemsize * embedding if stage.model.tied else 0
        # When the backward pass reaches the embedding, an accelerator can reuse the activations' memory.
        freed = 0 if profile.is_host else activations
        at_embedding = max(embedding_gradient, 3 * tied_gradient) - freed
        return max(in_layers + tied_gradient, embedding_gradient, at_embedding)

    def _workspace(self, weights: WeightMemory) -> float:
        """Returns the peak of a pass's temporary tensors, apart from any gradients of the weights."""
        matrix_copies = weights.dequantised() + self._activations.upcast_copy(weights.matrix)
        return self._activations.temporaries(weights.stage) + matrix_copies

    def _before_training(self, model: ModelSize, role: str) -> Iterator[Memory]:
        """Yields the phases in which a model is not trained. They are all that ``evaluate`` has."""
        for weights in self._weights(model):
            yield from self._scoring(weights, role)
        if model.probed_parameters:
            yield self._probe(model, role)

    def _scoring(self, weights: WeightMemory, role: str) -> Iterator[Memory]:
        """Yields the moments at which memory may peak while a frozen model is loaded, and scores pairs."""
        model = weights.stage.model
        scoring, loading = f"the scoring of {role}", f"the loading of {role}"
        sharding = self._sharding(weights, trains=False)
        state = {"weights": sharding.frozen_size() if sharding else weights.size()}
        in_layers = state | {"working space": self._workspace(weights)}
        if sharding:
            yield self._phase(scoring, model, in_layers | {"FSDP buffers": sharding.buffers_in_layers()})
            yield self._phase(scoring, model, state | {"FSDP buffers": sharding.buffers_at_root()})
        else:
            yield self._phase(scoring, model, in_layers)
        whole = sharding.loading() if sharding else 0
        yield self._phase(loading, model, state | {"working space": whole + self._reading(weights)})

    def _reading(self, weights: WeightMemory) -> float:
        """Returns what reading one tensor takes on a CPU: both its memory-mapped pages and a rearranged copy."""
        stage, model = weights.stage, weights.stage.model
        head = model.embedding_parameters / self.split.tensor if stage.has_head and not model.tied else 0
        return 2 * self.itemsize * max(weights.matrix, head) if self.profile.is_host else 0

    def _probe(self, model: ModelSize, role: str) -> Memory:
        """Estimates the probe, which runs a transformers model in float32 on rank 0. Its layers share matrices."""
        tensor = max(model.embedding_parameters, model.largest)
        activations = self._activations.of_largest(model.layers) * 4 / self.itemsize
        noise = 4 * tensor
        logits = 8 * self.setup.length * model.vocabulary
        # To check the export, it reads each tensor twice in float32, from memory-mapped pages.
        reading = (8 + self.itemsize) * tensor if self.profile.is_host else 0
        uses = {"weights": 4 * model.probed_parameters, "working space": max(activations, noise, logits, reading)}
        return self._phase(f"the probe of {role}", model, uses)

    def _export(self, model: ModelSize) -> Memory:
        """Estimates the export, in which some of the ranks each write a share of the model, one file at a time."""
        whole = self.itemsize * model.parameters
        writers = writer_count(whole, self.setup.machine.ranks)
        working = self.itemsize * max(model.embedding_parameters, model.largest) + 8 * model.largest
        uses = {"weights": min(whole / writers, SHARD_BYTES), "working space": working}
        return self._phase("the export", model, uses)

    def _phase(self, name: str, model: ModelSize, uses: dict[str, float], headroom: float = 0) -> Memory:
        """Adds the memory that a process takes without any model, and its communicators' to the ``headroom``."""
        if not self.profile.is_host:
            headroom += _COMMUNICATOR * communicators(self.setup, model)
        return Memory(name, uses | {"headroom": headroom, "process": self.profile.process})
