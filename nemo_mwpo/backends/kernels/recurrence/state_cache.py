"""What recurrent layers remember of each sequence in generation. Its size does not depend on the tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_mwpo.backends.kernels.cached_attention import Span
from nemo_mwpo.backends.kernels.recurrence.edges import Edges
from nemo_mwpo.backends.kernels.upload import upload


class Memory(NamedTuple):
    """What one layer remembers of some sequences."""

    histories: Tensor  # [sequences, taps - 1, ...channels]: the convolution's last inputs
    states: Tensor  # [sequences, heads, key size, value size]


# Takes inputs, their edges and the roots' memory, or None for zeros. Returns the outputs and the last level's memory.
Mixer = Callable[[Tensor, Edges, Memory | None], tuple[Tensor, Memory]]


class StateCache:
    """Holds every recurrent layer's `Memory`. As with `KVCache`, a first pass without spans tells it their shapes."""

    def __init__(self) -> None:
        self._samples: dict[int, Memory] = {}  # of one sequence
        self._layers: dict[int, Memory] = {}
        self.move_to([])

    def row_bytes(self) -> int:
        """Returns the size of all layers' memory of one sequence."""
        return sum(tensor.nbytes for memory in self._samples.values() for tensor in memory)

    def allocate(self, rows: int) -> None:
        self._layers = {
            layer: Memory(*(x.new_zeros(rows, *x.shape[1:]) for x in memory)) for layer, memory in self._samples.items()
        }

    def move_to(self, spans: Sequence[Span]) -> None:
        """Sets the tokens of the next forward pass, which holds ``spans`` of different sequences end to end."""
        self._rows = torch.tensor([span.row for span in spans], dtype=torch.int64)
        self._edges = Edges.of_sequences([span.stop - span.start for span in spans])

    def mix(self, layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
        """Runs a layer's ``mixer`` on from its memory. Tokens after the spans are padding, with zero output."""
        if not len(self._rows):
            outputs, self._samples[layer] = mixer(inputs, Edges.of_sequences([len(inputs)]), None)
            return torch.zeros_like(outputs)
        rows = self._rows = upload(self._rows, inputs.device)
        before = Memory(*(tensor[rows] for tensor in self._layers[layer]))
        outputs, after = mixer(inputs[: len(self._edges.places)], self._edges, before)
        for tensor, new in zip(self._layers[layer], after, strict=True):
            tensor.index_copy_(0, rows, new)
        return pad(outputs, (0, 0, 0, 0, 0, len(inputs) - len(outputs)))
