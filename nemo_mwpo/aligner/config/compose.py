"""Composes the config of `nemo-mwpo aligner` from its YAML and the command line, and refuses unknown keys."""

from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_mwpo.aligner.config.method_keys import UNREAD_KEY
from nemo_mwpo.config.key_names import suggest_key
from nemo_mwpo.config.overrides import Override, dotted_keys
from nemo_mwpo.data.settings import SHARED_DATA_KEYS
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.nemo.archive import CONFIG, Archive

MODEL_KEY = "pretrained_checkpoint.restore_from_path"
ACCEPT_CHANGED_DATA = "accept_changed_data"
RESTART = "train.restart"
RUN_KEYS = (ACCEPT_CHANGED_DATA, RESTART)
# Any key is allowed under these.
_OPEN_SECTIONS = (
    "model.dpo.method.",
    "model.data.data_prefix.",
    "model.data.columns.",
    "model.data.chat_template_kwargs.",
    "mlflow.tags.",
)
# Nothing would read a new key under these.
_CLOSED_SECTIONS = ("model.dpo.", "trainer.dpo.", "data.", "train.", "optim.", "parallel.", "mlflow.")
# Keys that NeMo-Aligner reads, though neither its YAML nor every .nemo has them.
_OPTIONAL_KEYS = [
    *(f"model.{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context", "expert_model")),
    *(f"model.activations_checkpoint_{name}" for name in ("granularity", "method", "num_layers")),
    *(f"model.data.{name}" for name in ("append_eod", "apply_ftfy", "chat_prompt_tokens", *SHARED_DATA_KEYS)),
    "model.virtual_pipeline_model_parallel_size",
    "model.sequence_parallel",
    "model.encoder_seq_length",
    "model.precision",
    f"model.dpo.{UNREAD_KEY}",
    # Ours, which a user's YAML lacks.
    "model.dpo.reference",
    "model.dpo.tiled_head",
    *RUN_KEYS,
    *("mlflow.experiment", "mlflow.name", "mlflow.tags"),
]


def compose_config(folder: str | None, name: str | None, overrides: Sequence[Override]) -> DictConfig:
    """Returns the config ``name`` in ``folder``, or the packaged ``aligner.yaml``, with ``overrides`` applied."""
    if bool(folder) != bool(name):
        raise UserError("A YAML of your own needs both --config-path and --config-name.")
    search = (
        initialize_config_dir(str(Path(folder).resolve()), version_base=None)
        if folder
        else initialize_config_module("nemo_mwpo.conf", version_base=None)
    )
    try:
        with search:
            choices = [str(item) for item in overrides if _is_for_hydra(item.key)]
            values = [item for item in overrides if not _is_for_hydra(item.key)]
            # `_check_keys` replaces Hydra's check, so "+" is always allowed, and needed only for an unknown key.
            forced = [item if item.prefix == "~" else Override("++", item.key, item.text) for item in values]
            known = set(dotted_keys(OmegaConf.to_container(compose(name or "aligner", choices))))
            config = compose(name or "aligner", [*choices, *map(str, forced)])
            _check_keys(values, known | set(_OPTIONAL_KEYS), OmegaConf.select(config, MODEL_KEY))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"The settings cannot be read: {error}") from error
    return config


def _is_for_hydra(key: str) -> bool:
    """Whether ``key`` is one of Hydra's own settings, or selects from a config group. Hydra checks both itself.

    No ``hydra.*`` key moves the run's folder or logs, which are NeMo's.
    """
    return key.startswith("hydra.") or "@" in key or bool(GlobalHydra.instance().config_loader().get_group_options(key))


def _check_keys(overrides: Sequence[Override], known: set[str], model: str | None) -> None:
    """Refuses an override whose key is neither ``known`` nor in the config of the ``.nemo`` at ``model``."""
    if model:
        archive = Archive(model)
        if CONFIG in archive.names:
            known |= set(dotted_keys({"model": archive.settings()}))
    for override in overrides:
        key = override.key
        if key in known or override.prefix == "~" or key.startswith(_OPEN_SECTIONS):
            continue
        # The user may add a key with "+", unless nothing could read it or it looks like a typo.
        is_closed = key.startswith(_CLOSED_SECTIONS)
        if not override.prefix or is_closed or get_close_matches(key, known, cutoff=0.96):
            hint = "" if override.prefix or is_closed else f" To add a key that NeMo reads, write +{key}."
            known = known | {"method", "backend", "reference.name"}
            raise UserError(f"There is no setting {key}.{suggest_key(key, known)}{hint}")
    if not model:
        raise UserError(f"No model was given. Add {MODEL_KEY}=MODEL.nemo")
