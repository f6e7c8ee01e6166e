"""Supplies what the earlier checkpoints of format 1 lack, so that their runs still resume and export.

Format 1 has gained entries since the first release. Each function here returns an entry as it is stored or, where it
is missing, as the release that wrote the checkpoint would have had it.
"""

import math

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import OptimSettings
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.engine.checkpoint.format import BestChoice, Checkpoint, Start, latest_checkpoint, start_of
from nemo_mwpo.engine.implementations import implementation_of
from nemo_mwpo.engine.input_loading import read_data
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import Needs
from nemo_mwpo.models.source import NATIVE, ModelSource
from nemo_mwpo.runs.best import DEFAULT_METRIC
from nemo_mwpo.runs.folder import CHECKPOINTS, RunFolder
from nemo_mwpo.runs.resume.rates import Rates


def implementation_entries(inputs: Inputs) -> dict[str, str]:
    """Returns the entries of a run's identity that name its models' implementations.

    Format 1 began with native models alone, so a native model has no entry.
    """
    models = inputs.models.items()
    return {f"{role} implementation": model.implementation for role, model in models if model.implementation != NATIVE}


def saved_implementation(checkpoint: Checkpoint, role: str) -> str:
    """Returns the implementation with which the run loaded its "model" or its "reference"."""
    return str(checkpoint.state["run"].get(f"{role} implementation", NATIVE))


def saved_implementations(folder: RunFolder) -> dict[str, str]:
    """Returns `saved_implementation` for both roles of the run in ``folder``. A type may have become native since."""
    checkpoint = latest_checkpoint(folder.path / CHECKPOINTS)
    return {role: saved_implementation(checkpoint, role) for role in ("model", "reference")} if checkpoint else {}


def saved_truncation(config: Json) -> str:
    """Returns ``data.truncation`` from a run's config.yaml. The first release had only keep_end, and did not say so."""
    return config.get("data", {}).get("truncation", "keep_end")


def inputs_as_resumed(inputs: Inputs, folder: RunFolder, world: World) -> Inputs:
    """Returns ``inputs`` with each model read as the run in ``folder`` has read it so far.

    Earlier releases tied the output head whenever config.json said so, even if the files had a head of their own.
    """
    if not any(model.overrides_tied_head for model in inputs.models.values()):
        return inputs
    checkpoint = world.on_rank_zero(lambda: latest_checkpoint(folder.path / CHECKPOINTS))
    if checkpoint is None:
        return inputs
    return inputs.with_models(lambda role, model: model.as_resumed(checkpoint.state["run"][role]))


def saved_rates(checkpoint: Checkpoint, folder: RunFolder, steps: int) -> Rates:
    """Returns the state of the learning-rate schedule, for a run that now has ``steps`` steps."""
    notes = checkpoint.state["notes"]
    if "rates" in notes:
        return Rates(**notes["rates"])
    # metrics.jsonl has the last rate, which shows whether the schedule had this length.
    step = checkpoint.step
    last_rate = folder.rate_of(step)
    optim = OptimSettings(**{key: notes["tuning"][f"optim.{key}"] for key in ("lr", "schedule", "warmup_ratio")})
    has_same_length = last_rate is None or step >= steps or math.isclose(last_rate, optim.rate(step, steps))
    return Rates(steps if has_same_length else None, last_rate)


def saved_best_choice(checkpoint: Checkpoint, held_out: str | None) -> BestChoice:
    """Returns how the run chooses its best checkpoint. ``held_out`` is the digest of today's validation set."""
    notes = checkpoint.state["notes"]
    if "choosing" in notes:
        return notes["choosing"]
    if "validated" in notes:
        held_out = str(notes["validated"][1])
    return BestChoice(metric=DEFAULT_METRIC, held_out=held_out, since=0, former=[])


def saved_model_name(checkpoint: Checkpoint, config: Json) -> str:
    """Returns the name or path of the run's starting model. ``config`` is the run's config.yaml."""
    start = checkpoint.state["notes"].get("start")
    return start["model"] if start else config["model"]["name"]


def saved_start(checkpoint: Checkpoint, model: ModelSource, config: Json, world: World) -> Start:
    """Returns what an export needs of the run's inputs. If that is not stored, the run's data is read again."""
    start = checkpoint.state["notes"].get("start")
    if start:
        return start if "tokenizer" in start else start | {"tokenizer": model.tokenizer_digest}
    try:
        tokenizer, data = read_data(model, DataSettings(**config["data"]), model.positions, Needs())
    except UserError as error:
        raise UserError(f"This run's export needs its data, so start it where it was trained. {error}") from error
    model = implementation_of(model).probe(model, data.values(), current_backend().micro_batches.usual, world)
    return start_of(model, tokenizer.chat_template, data["train"])
