"""The ``mlflow`` settings, and the connection to the server in MLFLOW_TRACKING_URI."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.urls import Url

if TYPE_CHECKING:
    from mlflow import MlflowClient

_SERVER = "MLFLOW_TRACKING_URI"
_REFUSALS = (400, 401, 403, 404)
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # MLflow's own would try a dead server for four minutes, and a silent one for twenty.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # It would print the server's address with any password.
}


@dataclass
class MlflowSettings:
    experiment: Annotated[str | None, "Log to this MLflow experiment. Needs pip install mlflow-skinny."] = None
    name: Annotated[str | None, "The run's name in MLflow. If null, its folder's."] = None
    tags: Annotated[dict[str, Any], "A tag of the run in MLflow"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.experiment and (self.name or self.tags):
            raise UserError("MLflow is off until mlflow.experiment is set.")

    def check_server(self) -> None:
        """Creates the experiment if need be, and raises if the server refuses. An outage is only reported."""
        if not self.experiment:
            return
        if find_spec("mlflow") is None:
            raise UserError("mlflow.experiment needs MLflow's client: pip install mlflow-skinny")
        if not server():
            raise UserError(f"mlflow.experiment needs a server. Set {_SERVER}, as in http://HOST:5000.")
        try:
            experiment_id(connect(), self.experiment)
        except UserError:
            raise
        except Exception as error:  # MLflow's plugins raise those of their own libraries.
            if _is_outage(error):  # The job may have waited hours for its turn, and can catch up later.
                say(f"MLflow at {server()} is not answering: {cause_of(error)}. Training goes on.")
                return
            raise UserError(
                f"MLflow at {server()} cannot be used: {cause_of(error)}. "
                f"Check {_SERVER} and the credentials, or set mlflow.experiment=null."
            ) from None
        say(f"MLflow: the experiment {self.experiment}, at {server()}")


def _is_outage(error: Exception) -> bool:
    from mlflow.exceptions import MlflowException

    # A request that gets no answer has the status 500.
    return isinstance(error, MlflowException) and error.get_http_status_code() not in _REFUSALS


def cause_of(error: Exception) -> str:
    """Returns a few words on why a request has failed, without the password that MLflow's own message may quote."""
    from mlflow.exceptions import MlflowException

    code = f" ({error.error_code})" if isinstance(error, MlflowException) and not error.__context__ else ""
    return server().cause_of(error) + code


def server() -> Url:
    return Url(os.environ.get(_SERVER, ""))


def connect() -> "MlflowClient":
    for name, value in _DEFAULTS.items():  # before the import, which starts the telemetry
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    return MlflowClient()


def experiment_id(client: "MlflowClient", name: str) -> str:
    """Returns the id of the experiment ``name``, which is created if need be."""
    from mlflow.exceptions import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            return client.create_experiment(name)
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:  # unless another job has just created it
                raise
    if experiment.lifecycle_stage != "active":
        raise UserError(f"The MLflow experiment {name} was deleted. Restore it, or set another mlflow.experiment.")
    return experiment.experiment_id
