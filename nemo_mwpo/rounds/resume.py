"""Opens the record in a folder of rounds, and refuses to go on with it under other settings."""

import json
from dataclasses import asdict
from pathlib import Path

from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.rounds.settings import PREFIX, RoundsSettings
from nemo_mwpo.runs.rounds import RoundsRecord

_MAY_CHANGE = ("prompts", "count", "batch_size")  # The prompts' content may not.
_PROMPT_RULES = ("wrap_in_chat", "chat_template", "chat_template_kwargs", "system_prompt", "add_bos")
_SCHEDULE = ("global_batch_size", "epochs", "max_steps", "best_metric", "patience")


def open_record(
    folder: Path, rounds: RoundsSettings, settings: Settings, prompts: str, reward_code: str
) -> RoundsRecord:
    """Returns the folder's record, or a new one. ``prompts`` and ``reward_code`` are digests."""
    sampling = _dotted(PREFIX, {key: value for key, value in asdict(rounds).items() if key not in _MAY_CHANGE})
    sampling |= {"digest of the prompts": prompts, "model.name": settings.model.name, "train.seed": settings.train.seed}
    sampling |= _dotted("data.", {key: getattr(settings.data, key) for key in _PROMPT_RULES})
    training = {"method": settings.method["name"], "reference.name": settings.reference.name}
    training |= _dotted("method.", asdict(settings.make_method())) | _dotted("optim.", asdict(settings.optim))
    training |= _dotted("lora.", asdict(settings.lora))
    training |= _dotted("train.", {key: getattr(settings.train, key) for key in _SCHEDULE})
    record = RoundsRecord(sampling, training, reward_code)
    if stored := RoundsRecord.read(folder):
        _refuse_changes(folder, stored.sampling, sampling)
        if len(stored.rounds) > 1:  # Until then, `train` says what its checkpoint allows.
            _refuse_changes(folder, stored.training, training)
        if stored.reward_code == reward_code:
            record.rounds = stored.rounds
        elif stored.rounds:
            say("The reward's file has changed, so the held-out replies are scored again. Pairs that exist are kept.")
    record.write(folder)
    return record


def _dotted(prefix: str, values: Json) -> Json:
    """Returns ``values`` as the record would give them back, with ``prefix`` before each key."""
    return {f"{prefix}{key}": value for key, value in json.loads(json.dumps(values, default=str)).items()}


def _refuse_changes(folder: Path, stored: Json, current: Json) -> None:
    for key, value in current.items():
        if stored.get(key, value) != value:
            raise UserError(
                f"{folder} holds other rounds: their {key} is {json.dumps(stored[key])}, and this command's is "
                f"{json.dumps(value)}. To start anew, choose another output_dir."
            )
