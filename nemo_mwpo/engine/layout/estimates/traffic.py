"""Estimates the collectives of a step on one rank, and their time. In the formulas, 4 is the size of a float32."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from nemo_mwpo.engine.layout.estimates.setup import Machine, Setup, Training
from nemo_mwpo.engine.layout.estimates.stages import Stage
from nemo_mwpo.engine.layout.estimates.weights import WeightMemory
from nemo_mwpo.models.sizes import ModelSize

ALL_TO_ALL, MESSAGE, RING = "all-to-all", "message", "ring"  # A ring is an all-gather or a reduce-scatter.


class Group(NamedTuple):
    """A process group. Megatron numbers the ranks by tensor, then context, data and pipeline rank."""

    name: str
    size: int
    stride: int  # between its ranks


class Transfer(NamedTuple):
    """A step's collectives of one kind in one group. An all-reduce counts as a reduce-scatter and an all-gather."""

    group: Group
    pattern: str
    bytes: float  # the sum of the larger of each call's input and output
    calls: float

    def seconds(self, machine: Machine) -> float:
        rates, (_, size, stride) = machine.rates, self.group
        in_a_node = min(size, max(1, machine.devices // stride))
        if self.pattern == MESSAGE:  # The slowest of a pipeline's links counts.
            over_link, over_network = (1.0, 0.0) if in_a_node == size else (0.0, 1.0)
        elif self.pattern == ALL_TO_ALL:
            over_link, over_network = (in_a_node - 1) / size, (size - in_a_node) / size
        else:  # NCCL runs several rings, so that a node's ranks share what must leave it.
            share = (size - 1) / size
            over_link, over_network = share * (in_a_node > 1), share * (in_a_node < size) / in_a_node
        per_byte = max(over_link / rates.link_bandwidth, over_network / rates.network_bandwidth)
        hops = 1 if self.pattern == MESSAGE else math.log2(size)
        return self.bytes * per_byte / rates.bandwidth_efficiency + self.calls * hops * rates.latency


def activation_transfers(setup: Setup, stage: Stage, training: Training | None) -> Iterator[Transfer]:
    """Yields the collectives on activations and their gradients. Without ``training``, of forward passes alone."""
    split, layers = setup.split, stage.total
    number = setup.rounded(setup.batches.number)
    token_bytes = setup.itemsize * setup.batches.work.tokens / split.context  # for each element of a token
    hidden = token_bytes * stage.model.hidden_size
    directions = 2 if training else 1
    passes = directions + (stage.recomputed_share(setup.recomputed) if training else 0)
    expert_layers = sum(bool(layer.dispatched) for layer in stage.layers) if layers.dispatched else 0

    if split.tensor > 1:
        # A block gathers its input and reduces its output. With sequence parallelism, it gathers its input again for
        # the weight's gradient.
        gathers_again = split.sequence and training is not None and not training.lora_rank
        calls = layers.tensor_blocks * (2 * passes + gathers_again) + 2 * (stage.has_input + stage.has_head)
        if not split.sequence:  # Each rank routes a share of the tokens, and the results are all-gathered.
            calls += expert_layers * passes
        group = Group("tensor", split.tensor, 1)
        yield Transfer(group, RING, calls * hidden, calls * number)
        if layers.keys < split.tensor * layers.kv_head:  # Ranks that share a key-value head all-gather their slices.
            yield Transfer(group, RING, passes * token_bytes * layers.keys, passes * len(stage.layers) * number)
    if split.context > 1:
        keys = token_bytes * split.context * layers.keys_on_a_rank(split.tensor)
        group = Group("context", split.context, split.tensor)
        recurrent_layers = sum(bool(layer.exchanged) for layer in stage.layers) if layers.exchanged else 0
        yield Transfer(group, RING, passes * keys, passes * (len(stage.layers) - recurrent_layers) * number)
        if recurrent_layers:
            exchanged = token_bytes * layers.exchanged / split.tensor
            yield Transfer(group, ALL_TO_ALL, passes * exchanged, 2 * passes * recurrent_layers * number)
    rows = 2 * passes * token_bytes * layers.dispatched / split.tensor  # to the experts and back
    if rows and split.expert > 1:
        group = Group("expert", split.expert, split.expert_tensor)
        yield Transfer(group, ALL_TO_ALL, rows, (2 * passes + 1) * expert_layers * number)
    if rows and split.expert_tensor > 1:
        group = Group("expert tensor", split.expert_tensor, 1)
        yield Transfer(group, RING, split.expert_tensor * rows, 2 * passes * expert_layers * number)
    if split.pipeline > 1:
        sends = split.chunks - stage.has_head + (split.chunks - stage.has_input if training else 0)
        message = hidden / split.sequence_shards
        yield Transfer(_pipeline(setup), MESSAGE, sends * message, sends * number)


def shard_transfers(setup: Setup, weights: WeightMemory, training: Training | None) -> Iterator[Transfer]:
    """Yields FSDP2's collectives, which come with each micro-batch."""
    if setup.is_sharded(weights.stage.model):
        size, calls = weights.size(), 1
        if training:
            size, calls = 2 * size + (0 if training.lora_rank else 4 * sum(weights.parameters)), 3
        number = setup.batches.number
        group = Group("shards", setup.split.shards, 1)
        yield Transfer(group, RING, number * size, number * calls * len(weights.stage.layers))


def gradient_transfers(setup: Setup, weights: WeightMemory, training: Training) -> Iterator[Transfer]:
    """Yields the collectives that come once a step: the gradients' reduction, and the new weights' all-gather."""
    split, stage = setup.split, weights.stage
    dense, experts = weights.trained(training.lora_rank)
    if setup.trains_shards(stage.model, training):
        shares = [(Group("data", setup.replicas // split.shards, split.shards), 2 * 4 * dense / split.shards)]
    else:
        expert_data = Group("expert data", setup.expert_replicas, split.expert_tensor * split.expert)
        data = Group("data", setup.replicas, split.tensor)
        if expert_data[1:] == data[1:]:
            dense, experts = dense + experts, 0
        shares = [(data, (4 + setup.itemsize) * dense), (expert_data, (4 + setup.itemsize) * experts)]
    for group, size in shares:
        if size and group.size > 1:
            yield Transfer(group, RING, size, calls=2 * split.chunks)
    if stage.model.tied and stage.has_input != stage.has_head and not training.lora_rank:
        ends = Group("embedding", 2, (split.pipeline - 1) * _pipeline(setup).stride)
        yield Transfer(ends, RING, 2 * 4 * stage.model.embedding_parameters / split.tensor, calls=2)


def _pipeline(setup: Setup) -> Group:
    return Group("pipeline", setup.split.pipeline, setup.machine.ranks // setup.split.pipeline)


def communicators(setup: Setup, model: ModelSize) -> int:
    """Returns the most process groups that a rank uses. NCCL opens a communicator for each."""
    split = setup.split
    if setup.machine.ranks == 1:
        return 0
    sizes = [split.tensor, split.context, split.pipeline, split.shards, setup.replicas]
    if split.context > 1:
        sizes.append(setup.replicas // split.context)
    if model.all_layers.dispatched:
        sizes += [split.expert, split.expert_tensor, setup.expert_replicas]
    neighbours = 2 if split.chunks > 1 else 0  # Messages that are not batched have one for each pair of ranks.
    embedding = model.tied and split.pipeline > 1
    of_all_ranks = 2  # torch's default group, and Megatron's for the gradient's norm
    return sum(size > 1 for size in sizes) + neighbours + embedding + of_all_ranks
