"""Estimates the bytes of a micro-batch's activations on one rank. In the formulas, 4 is the size of a float32."""

from collections.abc import Sequence

from nemo_mwpo.backends.kernels.gathered_attention import COPIES_KEPT
from nemo_mwpo.backends.kernels.recurrence.chunked_scan import CHUNK
from nemo_mwpo.engine.layout.estimates.setup import Setup
from nemo_mwpo.engine.layout.estimates.stages import Stage
from nemo_mwpo.engine.layout.sizes import parameters_per_rank
from nemo_mwpo.models.sizes import LayerSize, ModelSize

_USUAL_EDGE = 256  # tokens between two forks of a prefix tree
_STATES_PER_CHUNK = 8  # A chunk's temporaries in the scan are about as large as this many states.


class Activations:
    """The activations of a job's longest micro-batch."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.profile = setup.machine.profile
        self.itemsize = setup.itemsize
        self.split = setup.split
        self.tokens = setup.batches.longest

    def saved(self, stage: Stage) -> float:
        """Returns what all micro-batches in flight save for their backward passes."""
        # A layer that is recomputed saves only its input, and one such layer at a time has all its activations.
        share = stage.recomputed_share(self.setup.recomputed)
        inputs = share * len(stage.layers) * self._hidden_states(stage.model)
        one_layer = max(map(self._saved_by, stage.kinds)) if share == 1 else 0
        return self._in_flight(stage) * (inputs + (1 - share) * self._saved_by(stage.total)) + one_layer

    def of_uneven_experts(self, stage: Stage) -> float:
        """Returns what the busiest expert-parallel rank holds beyond `saved` and `temporaries`."""
        excess = self.setup.expert_imbalance(stage.model) - 1
        if not excess:
            return 0
        kept = self._in_flight(stage) * (1 - stage.recomputed_share(self.setup.recomputed))
        elements = kept * self._in_experts(stage.total) + 2 * max(map(self._in_experts, stage.kinds))
        return excess * self.itemsize * elements * self.tokens / self.split.context

    def saved_logits(self, stage: Stage) -> float:
        """Returns the logits that the head keeps for its backward pass."""
        all_logits = self.itemsize * self.tokens * stage.model.vocabulary / self.split.tensor / self.split.context
        return min(self.profile.kept_logits, all_logits) if stage.has_head else 0

    def temporaries(self, stage: Stage) -> float:
        """Returns what one layer, or one tile of the head, holds only while it computes."""
        model = stage.model
        layer = self.of_largest(stage.kinds) + max(map(self._scan_temporaries, stage.kinds))
        if not stage.has_head:
            return layer
        tile = max(self.profile.head_tile, self.tokens * model.hidden_size / self.split.context / 2)
        logits = min(tile, self.tokens * model.vocabulary)
        head = 12 * logits + 10 * model.hidden_size * self.tokens / self.split.context
        return max(layer, head)

    def of_largest(self, layers: Sequence[LayerSize]) -> float:
        """Returns the most that any of ``layers`` saves of one micro-batch."""
        return self.tokens * max(map(self.per_token, layers))

    def per_token(self, layer: LayerSize) -> float:
        """Returns what a layer saves on one rank, for each token of the whole micro-batch."""
        split = self.split
        key_copies = 1 if self.profile.is_host else COPIES_KEPT
        attention = layer.queries / split.tensor + layer.keys_on_a_rank(split.tensor) * key_copies * split.context
        attention_itemsize = 4 if self.profile.upcasts(self.itemsize) else self.itemsize
        outside = layer.outside / split.sequence_shards
        rest = outside + layer.inside / split.tensor + self._in_experts(layer)
        states = 4 * layer.state / split.tensor / min(self.profile.scan_block, _USUAL_EDGE)  # where each block begins
        return (self.itemsize * rest + attention_itemsize * attention + states) / split.context

    def upcast_copy(self, elements: float) -> float:
        """Returns the size of the float32 copy that a device without bf16 matmuls makes of a weight."""
        return 4 * elements if self.profile.upcasts(self.itemsize) else 0

    def _scan_temporaries(self, layer: LayerSize) -> float:
        """Returns what the scan holds as it recomputes one block. A fused kernel holds less."""
        chunks = min(2 * self.tokens, self.profile.scan_block) / CHUNK  # with padding
        return 4 * _STATES_PER_CHUNK * chunks * layer.state / self.split.tensor / self.split.context

    def _in_flight(self, stage: Stage) -> float:
        return min(stage.in_flight, self.setup.rounded(self.setup.batches.most))

    def _in_experts(self, layer: LayerSize) -> float:
        """Returns the elements that the routed experts save. The ranks that share an expert each have all its rows."""
        return (layer.routed * self.split.expert_tensor + layer.inside_experts) / self.split.tensor

    def _hidden_states(self, model: ModelSize) -> float:
        """Returns the size of one micro-batch's hidden states between two layers."""
        ranks = self.split.context * self.split.sequence_shards
        return self.itemsize * model.hidden_size * self.tokens / ranks

    def _saved_by(self, layer: LayerSize) -> float:
        """Returns what a layer saves of one micro-batch, with any float32 copies of its experts."""
        _, experts = parameters_per_rank(layer.parameters, self.split)
        return self.tokens * self.per_token(layer) + self.upcast_copy(experts)
