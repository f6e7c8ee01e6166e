"""Opens the record in a folder of rounds, and refuses to go on with it under other settings."""

import json
from dataclasses import asdict
from pathlib import Path

from nemo_mwpo.config.settings import Settings
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.rounds.settings import PREFIX, RoundsSettings
from nemo_mwpo.runs.rounds import RoundsRecord

_MAY_CHANGE = ("prompts", "count", "batch_size")  # The prompts' content may not.
_REWARDS = ("rounds.reward", "rounds.reward_model")
_PROMPT_RULES = ("wrap_in_chat", "chat_template", "chat_template_kwargs", "system_prompt", "add_bos")
_SCHEDULE = ("global_batch_size", "epochs", "max_steps", "best_metric", "patience")


def open_record(folder: Path, rounds: RoundsSettings, settings: Settings, prompts: str) -> RoundsRecord:
    """Returns the folder's record, or a new one. ``prompts`` is their digest."""
    sampling = _dotted(PREFIX, {key: value for key, value in asdict(rounds).items() if key not in _MAY_CHANGE})
    sampling |= {"digest of the prompts": prompts, "model.name": settings.model.name, "train.seed": settings.train.seed}
    sampling |= _dotted("data.", {key: getattr(settings.data, key) for key in _PROMPT_RULES})
    training = {"method": settings.method["name"], "reference.name": settings.reference.name}
    training |= _dotted("method.", asdict(settings.make_method())) | _dotted("optim.", asdict(settings.optim))
    training |= _dotted("lora.", asdict(settings.lora))
    training |= _dotted("train.", {key: getattr(settings.train, key) for key in _SCHEDULE})
    record = RoundsRecord(sampling, training)
    if stored := RoundsRecord.read(folder):
        # A reward may be replaced until it has scored something.
        fixed = {key: value for key, value in stored.sampling.items() if stored.rounds or key not in _REWARDS}
        _refuse_changes(folder, fixed, sampling)
        # Until a round has finished, `train` says what its checkpoint allows.
        if len(stored.rounds) > 1 and not settings.train.restart:
            _refuse_changes(
                folder, stored.training, training, " To change only the rounds to come, add train.restart=true."
            )
        record.rounds, record.reward_code = stored.rounds, stored.reward_code
    record.write(folder)
    return record


def _dotted(prefix: str, values: Json) -> Json:
    """Returns ``values`` as the record would give them back, with ``prefix`` before each key."""
    return {f"{prefix}{key}": value for key, value in json.loads(json.dumps(values, default=str)).items()}


def _refuse_changes(folder: Path, stored: Json, current: Json, advice: str = "") -> None:
    for key, value in current.items():
        if stored.get(key, value) != value:
            raise UserError(
                f"{folder} holds other rounds: their {key} is {json.dumps(stored[key])}, and this command's is "
                f"{json.dumps(value)}. To start anew, choose another output_dir.{advice}"
            )
