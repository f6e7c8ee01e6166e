"""What the probe finds out about a model.

Before training, the probe (`nemo_mwpo.engine.hf.probe`) runs the model on short test inputs. It finds out whether
sequences can be packed, how the logits are computed, and which parameters get a gradient from text.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from nemo_mwpo.models.weight import Shape

# How a micro-batch is fed to the model: as one packed sequence, as a padded batch, or one sequence at a time
BatchFormat = Literal["packed", "padded", "single"]


@dataclass(frozen=True)
class LinearHead:
    """A head whose logits are the first ``vocabulary`` outputs of a linear layer, scaled and then soft-capped."""

    vocabulary: int
    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class ProbeResults:
    """What the probe has found out by running the model."""

    batching: BatchFormat
    head: LinearHead | None  # None where only the model's own code gives its logits
    trained: dict[str, Shape]  # the parameters that get a gradient from text
    parameters: int  # the total number of elements, trained or not
    layers: Sequence[str] = ()  # the modules that can be sharded and all-gathered one at a time
    used_elsewhere: Collection[str] = ()  # the parameters in layers that are also needed outside them
    sample: Sequence[int] = ()  # a short sequence that the model takes
    cannot_generate: str | None = None  # the message, if its ``generate`` fails
