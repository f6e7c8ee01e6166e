"""Prepares the run's folder before NeMo searches it for a checkpoint."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Trainer
from nemo.utils.callbacks import NeMoModelCheckpoint
from nemo.utils.exp_manager import check_resume as stock_check_resume
from omegaconf import DictConfig, OmegaConf

from nemo_mwpo.aligner.config.compose import MODEL_KEY, RESTART
from nemo_mwpo.aligner.resume import stored_run
from nemo_mwpo.atomic import remove_partials, writing
from nemo_mwpo.cache import file_digest
from nemo_mwpo.cluster.world import on_rank_zero_before_init
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.folder import RECORDS
from nemo_mwpo.runs.resume import earlier
from nemo_mwpo.runs.resume.lock import lock

_NEMO_FILES = (
    *("run_[0-9]*", "version_[0-9]*", "events.out.tfevents.*", "wandb", "hparams.yaml"),
    *("nemo_*log*.txt", "lightning_logs.txt", "cmd-args.log", "git-info.log"),
)


def check_resume(
    trainer: Trainer,
    log_dir: str,
    resume_if_exists: bool = False,
    resume_past_end: bool = False,
    resume_ignore_no_checkpoint: bool = False,
    dirpath: str | None = None,
    resume_from_checkpoint: str | None = None,
) -> None:
    """Wraps NeMo's ``check_resume``, to verify the checkpoint that it finds before NeMo prunes the folder's others."""
    search = [resume_if_exists, resume_past_end, resume_ignore_no_checkpoint, dirpath, resume_from_checkpoint]
    config = getattr(trainer, "preference_config", None)
    if config is None:
        return stock_check_resume(trainer, log_dir, *search)
    folder, checkpoints = Path(log_dir), Path(dirpath or Path(log_dir, "checkpoints"))
    model_path = OmegaConf.select(config, MODEL_KEY)
    identity = stored_run.identity(config.model, model_path)

    def prepare() -> None:
        lock(folder)
        if stored_run.flag(config, RESTART):
            results = [checkpoints, *(path for pattern in _NEMO_FILES for path in folder.glob(pattern))]
            inputs = model_path, config.model.dpo.get("reference"), config.model.peft.get("restore_from_path")
            earlier.restart(folder, results, (*inputs, resume_from_checkpoint), [identity, *_restart_key(config)])
        if resume_if_exists:
            _remove_stale_checkpoints(folder, checkpoints)

    on_rank_zero_before_init(prepare)
    with _keeping_records():
        stock_check_resume(trainer, log_dir, *search)
    stored_run.check_own_checkpoint(trainer, config.model, identity)


def _restart_key(config: DictConfig) -> list[object]:
    """Returns what tells this command from another, besides the run's identity.

    The data's files are hashed, since a user's script has not read them yet.
    """
    data = cast(Json, OmegaConf.to_container(config.model.data))
    sources = data.get("data_prefix") or []
    if isinstance(sources, dict):
        sources = sources.get("train") or []
    if not isinstance(sources, list):
        sources = [sources]
    paths = [Path(str(name)) for name in sources]
    length = [config.trainer.dpo.get(key) for key in ("max_epochs", "max_steps", "limit_train_batches")]
    return [stored_run.tuning(config.model), length, data, [file_digest(path) for path in paths if path.is_file()]]


def _remove_stale_checkpoints(folder: Path, checkpoints: Path) -> None:
    """Removes the unfinished checkpoints that a killed job left, and sets aside all but the newest "last" one.

    NeMo refuses to resume if its first "last" checkpoint is unfinished, or if there are two.
    """
    with writing(checkpoints):
        remove_partials(checkpoints)
        NeMoModelCheckpoint._remove_unfinished_checkpoints(checkpoints)
    # A LoRA checkpoint has a file for each model-parallel rank.
    last = [path for pattern in ("*-last", "*-last.ckpt", "*_rank_*/*-last.ckpt") for path in checkpoints.glob(pattern)]
    if len({path.name for path in last}) > 1:
        newest = max(last, key=lambda path: stored_run.read_record(str(path))["progress"]["step"])
        for path in last:
            if path.name != newest.name:
                earlier.set_aside(folder, path, "-".join(path.relative_to(checkpoints).parts))


@contextmanager
def _keeping_records() -> Iterator[None]:
    """Makes NeMo copy our record files into its new ``run_N`` rather than move them, since they cover the whole run."""
    module: Any = import_module("nemo.utils.exp_manager")
    move = module.move

    def copy_or_move(file: str, folder: str) -> object:
        if Path(file).name in RECORDS:
            return shutil.copy2(file, folder)
        return move(file, folder)

    module.move = copy_or_move
    try:
        yield
    finally:
        module.move = move
