"""Spares Megatron's pipeline schedules (0.16 to 0.21) from sending each message's shape ahead of it.

That exchange waits for the device. All stages build the same packs, so each can tell the shapes itself.
"""

from collections.abc import Iterator, Sequence

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.transformer import TransformerConfig
from torch.distributed import ProcessGroup

Shape = tuple[int, ...]


class KnownShapes(P2PCommunicator):
    """Sends and receives the messages of one call of a schedule. ``shapes`` are each micro-batch's hidden states'."""

    def __init__(self, group: ProcessGroup, config: TransformerConfig, shapes: Sequence[Shape]) -> None:
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        # The backward passes take the micro-batches in the same order, and count the chunks from the last.
        passes = get_schedule_table(len(shapes), chunks, config.microbatch_group_size_per_vp_stage)

        def arriving(is_at_the_start: bool) -> Iterator[Shape]:
            return (shapes[number] for number, chunk in passes if chunk > 0 or not is_at_the_start)

        self._from_previous = arriving(group.rank() == 0)
        self._from_next = arriving(group.rank() == group.size() - 1)

    def _communicate_shapes(
        self, to_next: object, to_previous: object, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape, Shape]:
        return next(self._from_previous) if recv_prev else (), next(self._from_next) if recv_next else ()
