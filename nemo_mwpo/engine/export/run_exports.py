"""Manages ``model/`` and ``adapter/`` in a run's folder. They hold its last step, and mark the run as finished."""

import json
from functools import partial
from pathlib import Path

from nemo_mwpo.atomic import remove_partials_of
from nemo_mwpo.cluster.world import World
from nemo_mwpo.engine.checkpoint.format import Checkpoint
from nemo_mwpo.engine.export.targets import STAMP, LocalTarget
from nemo_mwpo.engine.export.writer import Exporter, stamp_of
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.errors import UserError
from nemo_mwpo.runs.folder import ADAPTER, MODEL
from nemo_mwpo.runs.resume.earlier import set_model_aside

EXPORTS = (MODEL, ADAPTER)


def export_last_step(checkpoint: Checkpoint, inputs: Inputs, folder: Path, world: World) -> None:
    """Writes whichever of the run's exports is missing. `set_exports_aside` has moved any of another checkpoint."""
    existing = world.on_rank_zero(lambda: [name for name in EXPORTS if (folder / name).exists()])
    for name in EXPORTS:  # The run's lock keeps other writers out.
        world.on_rank_zero(partial(remove_partials_of, folder / name))
    exporter = Exporter(checkpoint, inputs.model, inputs.adapter, inputs.metadata_files(), world)
    if inputs.adapter and ADAPTER not in existing:
        exporter.write_adapter(LocalTarget(folder / ADAPTER))
    if MODEL not in existing:  # This comes last, since it marks the run as finished.
        exporter.write_model(LocalTarget(folder / MODEL))


def written_exports(folder: Path) -> list[Path]:
    """Returns the exports that a run has written, leaving out a user's own folder of the same name."""
    return [folder / name for name in EXPORTS if (folder / name / STAMP).is_file()]


def set_exports_aside(folder: Path, unless: Checkpoint | None) -> None:
    """Moves the exports to ``earlier/``, except those that were made from the checkpoint ``unless``."""
    for target in written_exports(folder):
        stamp = json.loads((target / STAMP).read_bytes())
        if unless is None or stamp != stamp_of(unless):
            set_model_aside(folder, target, stamp["step"])


def check_replaceable(folder: Path, with_adapter: bool) -> None:
    """Checks that the run's exports would not replace a folder of the user's own."""
    for name in EXPORTS if with_adapter else [MODEL]:
        target = folder / name
        if target.exists() and target not in written_exports(folder):
            raise UserError(
                f"{target} was not written by a run, and this one would replace it. Choose another output_dir."
            )
