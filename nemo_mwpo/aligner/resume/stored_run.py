"""Reads our record from a NeMo checkpoint, and checks that the checkpoint belongs to this run."""

import json
from collections.abc import Sized
from pathlib import Path
from typing import cast

from lightning.pytorch import Trainer
from nemo_aligner.utils.train_script_utils import retrieve_custom_trainer_state_dict as stock_progress
from omegaconf import DictConfig, OmegaConf

from nemo_mwpo.aligner.config.compose import ACCEPT_CHANGED_DATA
from nemo_mwpo.aligner.config.method_keys import method_name, read_method
from nemo_mwpo.aligner.config.separate_reference import separate_reference
from nemo_mwpo.aligner.model.experts import EXPERT_SIZE, expert_size
from nemo_mwpo.aligner.model.objective import Objective
from nemo_mwpo.aligner.model.preference import RECORD_KEY
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.nemo.archive import Archive
from nemo_mwpo.patches.torch_unpickling import load_weights
from nemo_mwpo.runs.resume.identity import DATA, Aspects, SavedRun, how_to_start_anew

# A checkpoint holds, under RECORD_KEY, JSON with "format", "run" (see `identity`), "progress" and "data_parallel",
# and perhaps "expert_parallel", "tuning", "rates" and "id".
FORMAT = 1
_FOLDER_KEY = "exp_manager.explicit_log_dir"


def flag(config: DictConfig | None, key: str) -> bool:
    """Reads one of our boolean keys, which a user's own config may lack."""
    value = None if config is None else OmegaConf.select(config, key, throw_on_resolution_failure=False)
    if not isinstance(value, bool | None):
        raise UserError(f"{key}={value} must be true or false.")
    return bool(value)


def identity(model: DictConfig, model_path: str | None = None, train_data: object = None) -> Aspects:
    """Returns what must not change between a checkpoint and its resume. The model and data are included if given."""
    objective = dict(vars(Objective.from_config(model.dpo)))
    method = objective.pop("method")
    reference = separate_reference(model)
    run = {
        "method": method_name(model.dpo),
        **{key: value for key, value in method.identity().items() if value is not None},
        **objective,
        "peft_scheme": model.peft.peft_scheme,
        "global_batch_size": model.global_batch_size,
        "seed": model.seed,
        "reference": reference.digest() if reference else None,
    }
    if model_path:
        run["model"] = Archive(model_path).digest()
    if train_data is not None:
        run[DATA] = getattr(train_data, "digest", f"{len(cast(Sized, train_data))} samples")
    return run


def tuning(model: DictConfig) -> Aspects:
    """Returns the optimizer settings, which may change on a resume until the run has finished."""
    optim = cast(Json, OmegaConf.to_container(model.optim, resolve=True))
    schedule = optim.get("sched") or {}
    values = {key: optim.get(key) for key in ("lr", "betas", "eps", "weight_decay")}
    for key in ("name", "min_lr", "warmup_steps", "warmup_ratio", "constant_steps", "constant_ratio"):
        values[f"sched.{key}"] = schedule.get(key)
    return {f"model.optim.{key}": value for key, value in values.items()}


def read_record(checkpoint: str) -> Json:
    """Returns the JSON record that we stored in ``checkpoint``."""
    path = Path(checkpoint)
    # A sharded checkpoint is a folder. LoRA's is a file, with one copy for each model-parallel rank.
    candidates = [path / "common.pt", path, *(rank / path.name for rank in sorted(path.parent.glob("*_rank_*")))]
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        raise UserError(f"There is no checkpoint at {checkpoint}.")
    record = json.loads(load_weights(file, map_location="cpu").get(RECORD_KEY, "{}"))
    if not record:
        advice = how_to_start_anew(_FOLDER_KEY)
        raise UserError(f"{checkpoint} was made without nemo_mwpo, so its reference is unknown. {advice}")
    if record["format"] > FORMAT:
        raise UserError(f"The checkpoint {checkpoint} was made by a later release of nemo_mwpo. Upgrade to resume it.")
    return record


def check_own_checkpoint(trainer: Trainer, model: DictConfig, run: Aspects) -> SavedRun | None:
    """Returns the run that ``trainer`` is about to resume, if any. Raises if its identity differs from ``run``."""
    accept_changed_data = flag(getattr(trainer, "preference_config", None), ACCEPT_CHANGED_DATA)
    path = trainer.ckpt_path
    if not path:
        return None
    record = read_record(path)
    saved = SavedRun(path, record["progress"]["step"], record["run"], record.get("tuning", {}), _FOLDER_KEY)
    unset = {key: None for key in read_method(model.dpo).identity() if key not in run}
    saved.check({**run, **unset}, accept_changed_data)
    size = record.get("expert_parallel", 1)
    if size != expert_size(model):
        raise UserError(
            f"NeMo groups the optimizer's state by the expert-parallel size, so {path} resumes only with "
            f"model.{EXPERT_SIZE}={size}. {how_to_start_anew(_FOLDER_KEY)}"
        )
    return saved


def saved_progress(ptl_trainer: Trainer) -> dict[str, int] | None:
    """Returns the trainer's counters from the checkpoint's record.

    NeMo-Aligner parses them from the checkpoint's path, where a parent folder such as ``warmup_step=100`` misleads it.
    """
    if not hasattr(ptl_trainer, "preference_config"):
        return stock_progress(ptl_trainer)
    return read_record(ptl_trainer.ckpt_path)["progress"] if ptl_trainer.ckpt_path else None
