"""The keys of a NeMo-Aligner job that lead to a server: MLflow's, and data at a URL."""

from collections.abc import Mapping, Sequence
from typing import cast

from omegaconf import DictConfig, OmegaConf

from nemo_mwpo.config.overrides import literal, typed_settings
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.dashboards import MlflowSettings
from nemo_mwpo.urls import hiding_secrets

MLFLOW = "mlflow."  # the start of its keys, which are ours and so are in no user's YAML
DATA_KEY = "model.data.data_prefix"


def mlflow_settings(cfg: DictConfig) -> MlflowSettings:
    section = cfg.get("mlflow")
    values = OmegaConf.to_container(section, resolve=True) if isinstance(section, DictConfig) else {}
    # A user's script may keep keys of its own in this section.
    ours = {key: value for key, value in cast(Json, values).items() if key in vars(MlflowSettings())}
    return typed_settings(MlflowSettings, cast(Json, literal(ours)), MLFLOW)


def refuse_secrets(names: object) -> None:
    """Refuses a URL with a password or a query, since NeMo copies the settings into its logs and the saved model."""
    if isinstance(names, str):
        if hiding_secrets(names) != names:
            raise UserError(
                f"{hiding_secrets(names)} has a password or a query, which NeMo would write to its logs and into the "
                "model. Give the credentials in the environment or in ~/.netrc, or download the file first."
            )
    elif isinstance(names, Mapping | Sequence):
        for name in names.values() if isinstance(names, Mapping) else names:
            refuse_secrets(name)
