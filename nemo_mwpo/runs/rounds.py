"""The files in a folder of `nemo-mwpo rounds`, and its record of what each round has achieved."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from nemo_mwpo.atomic import atomic_write, writing
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json

RECORD = "rounds.json"
# In round-N/, beside the files of its run of `train`. round-0/ has only the last two, for the starting model.
REPLIES = "replies.jsonl"  # from the model that the round starts with
TRAINING_PAIRS = "training_pairs.jsonl"
BEST_MODEL = "best-model"  # if that is not the last step's
HELD_OUT_REPLIES = "held_out_replies.jsonl"  # from the model that the round ends with
HELD_OUT_PAIRS = "held_out_pairs.jsonl"  # made of those. The next round validates on them.
_FORMAT = 1


def round_folder(folder: Path, number: int) -> Path:
    return folder / f"round-{number}"


@dataclass(frozen=True)
class Round:
    """A round's model, measured on the held-out prompts. Round 0 has the starting model."""

    number: int
    model: str  # the starting model's name, or a path within the folder
    rewards: list[float | None]  # each prompt's mean, or None if none of its replies has a reward
    tokens: float  # in a reply, on average
    stopped: float  # the share of the replies that ended by themselves

    def model_in(self, folder: Path) -> str:
        return str(folder / self.model) if self.number else self.model

    def rises_above(self, other: "Round") -> bool:
        """Whether the mean reward is higher than that of ``other``, on the prompts that have one in both."""
        both = zip(self.rewards, other.rewards, strict=True)
        return sum(ours - theirs for ours, theirs in both if ours is not None and theirs is not None) > 0


@dataclass
class RoundsRecord:
    """What rounds.json holds."""

    sampling: Json  # the settings that decide the replies and the pairs
    training: Json  # those that decide a round's model
    reward_code: str = ""  # a digest of the reward function's file, as it was when it scored the rounds
    rounds: list[Round] = field(default_factory=list)
    ending: str | None = None  # a sentence on why no round follows. None while one may.

    @property
    def best(self) -> Round:
        """The last round of those that each rose above the one before."""
        best = self.rounds[0]
        for later in self.rounds[1:]:
            if not later.rises_above(best):
                break
            best = later
        return best

    @staticmethod
    def read(folder: Path) -> "RoundsRecord | None":
        path = folder / RECORD
        if not path.is_file():
            return None
        try:
            fields = json.loads(path.read_bytes())
            if fields.pop("format") > _FORMAT:
                raise UserError(f"{path} is from a later release of nemo-mwpo. Upgrade to read it.")
            return RoundsRecord(**fields | {"rounds": [Round(**entry) for entry in fields["rounds"]]})
        except UserError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a record of `nemo-mwpo rounds`, or is damaged: {error!r}") from error

    def write(self, folder: Path) -> None:
        with writing(folder / RECORD), atomic_write(folder / RECORD) as partial:
            partial.write_text(json.dumps({"format": _FORMAT, **asdict(self)}), encoding="utf-8")
