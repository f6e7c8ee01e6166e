"""Writes the final ``.nemo`` atomically, and keeps it in place only while the run is finished."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from nemo.utils.model_utils import ArtifactPathType

from nemo_mwpo.atomic import publish, writing
from nemo_mwpo.cache import cached_files
from nemo_mwpo.cluster.world import World
from nemo_mwpo.models.nemo.archive import Archive
from nemo_mwpo.runs.resume import earlier
from nemo_mwpo.runs.shared_folder import shared_partial


class SavedModel:
    """The run's final ``.nemo``. Its ``path`` is None if the config does not ask for one."""

    def __init__(self, model: LightningModule, callback: ModelCheckpoint, world: World) -> None:
        """``callback`` is NeMo's checkpoint callback, or NeMo-Aligner's placeholder if checkpoints are off."""
        self.model, self.callback, self.world = model, callback, world
        is_wanted = getattr(callback, "save_nemo_on_train_end", False)
        self.path = Path(callback._format_nemo_checkpoint_name()) if is_wanted else None
        if is_wanted and model.restored_from:
            _copy_artifacts(model)

    def set_aside(self, folder: Path, step: int) -> None:
        """Moves an existing ``.nemo`` aside, since the run goes on from ``step`` and that model is no longer final."""
        if self.path is None or self.callback.always_save_nemo:
            return

        def move(path: Path) -> None:
            if path.exists():
                earlier.check_not_needed([path], [self.model.restored_from, self.model.cfg.dpo.get("reference")])
                earlier.set_model_aside(folder, path, _saved_step(path) or step)

        self.world.on_rank_zero(partial(move, self.path))

    def write_if_missing(self, step: int) -> None:
        """Writes the ``.nemo`` if the job that saved the last checkpoint ended before it could."""
        if self.path is None or self.world.on_rank_zero(partial(_saved_step, self.path)) == step:
            return
        lightning = self.model.trainer
        # NeMo-Aligner does the same. Otherwise NeMo would save one more checkpoint first.
        interval, lightning.val_check_interval = lightning.val_check_interval, 0
        with self.atomic_save(step):
            self.callback.on_train_end(lightning, self.model)
        lightning.val_check_interval = interval

    @contextmanager
    def atomic_save(self, step: int) -> Iterator[None]:
        """Makes ``model.save_to`` write to a temporary folder and then renames. NeMo would write in place."""
        save_to = self.model.save_to
        self.model.save_to = lambda save_path: self._write(save_to, Path(save_path), step)
        try:
            yield
        finally:
            del self.model.save_to

    def _write(self, save_to: Callable[[str], None], target: Path, step: int) -> None:
        def finish(draft: Path) -> None:
            with writing(target):
                _marker_path(target).unlink(missing_ok=True)
                publish(draft, target)
                _marker_path(target).write_text(json.dumps({"step": step, "bytes": target.stat().st_size}))

        with shared_partial(target, self.world) as folder:  # NeMo writes the weights beside the archive first.
            with writing(target):
                save_to(str(folder / target.name))
            self.world.wait()
            self.world.on_rank_zero(partial(finish, folder / target.name))


def _copy_artifacts(model: LightningModule) -> None:
    """Copies the tokenizer's files out of the starting ``.nemo`` now.

    NeMo would read them from that path when it saves, and the file may have been replaced by then.
    """
    for artifact in getattr(model, "artifacts", {}).values():
        if artifact.path_type == ArtifactPathType.TAR_PATH:
            name = Path(artifact.path).name.removeprefix("nemo:")
            folder = cached_files("tokenizers", {name: Archive(model.restored_from).read(name)})
            artifact.path, artifact.path_type = str(folder / name), ArtifactPathType.LOCAL_PATH


def _marker_path(model: Path) -> Path:
    """Returns the path of the hidden file that records the step and size of a completely written ``model``."""
    return model.with_name(f".{model.name}.json")


def _saved_step(model: Path) -> int | None:
    """Returns the step at which ``model`` was saved, or None unless it is known to be complete."""
    try:
        marker = json.loads(_marker_path(model).read_bytes())
        return marker["step"] if marker["bytes"] == model.stat().st_size else None
    except (OSError, ValueError):
        return None
