"""Makes preference pairs of each prompt's scored replies, and summarises the scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean

import numpy as np

from nemo_mwpo.data.formats.messages import message
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.files import PLAIN_TEXT, prompt_key, template_arguments, turns_of
from nemo_mwpo.replies.rewards.reward import Score

PAIRINGS = ("best-worst", "all")
_ONE_REPLY = "it has fewer than two different replies with a reward"
_TIED = "all its replies tie"
_NONE_STOPPED = "no reply that stopped beats another"


@dataclass(frozen=True)
class Scored:
    """A row of the file of replies, and its reward."""

    row: Json
    reward: float

    @property
    def characters(self) -> int:
        return len(self.row["output"])

    @property
    def has_stopped(self) -> bool:
        return str(self.row.get("stopped")).strip().lower() not in ("false", "0")  # A CSV file has it as text.


@dataclass
class Ranking:
    """The pairs that a file of replies gives, and all that it does not."""

    prompts: dict[str, list[Scored]] = field(default_factory=dict)  # by `prompt_key`
    pairs: list[tuple[Scored, Scored]] = field(default_factory=list)  # the chosen and the rejected reply
    unscored: Counter[str] = field(default_factory=Counter)  # replies, by reason
    unpaired: Counter[str] = field(default_factory=Counter)  # prompts, by reason
    ties: int = 0  # pairs that were left out for their equal rewards

    def rows(self) -> list[Json]:
        """Returns the pairs as rows that `train` reads."""
        return [_pair_row(chosen, rejected) for chosen, rejected in self.pairs]

    def summary(self) -> Json:
        """Returns the counts and the means. A mean of nothing is None."""
        replies = [reply for group in self.prompts.values() for reply in group]
        return {
            "prompts": len(self.prompts),
            "replies": len(replies),
            "pairs": len(self.pairs),
            "reward": _mean([reply.reward for reply in replies]),
            "chosen_reward": _mean([chosen.reward for chosen, _ in self.pairs]),
            "rejected_reward": _mean([rejected.reward for _, rejected in self.pairs]),
            "length_correlation": self._length_correlation(),
            "chosen_longer": _mean([chosen.characters > rejected.characters for chosen, rejected in self.pairs]),
            "ties": self.ties,
            "unpaired": dict(self.unpaired.most_common()),
            "unscored": dict(self.unscored.most_common()),
        }

    def _length_correlation(self) -> float | None:
        """Returns Pearson's correlation of reward and characters within prompts, since a pair teaches only that."""
        groups = [[(reply.reward, reply.characters) for reply in group] for group in self.prompts.values() if group]
        # Subtracting the first reply leaves exact zeros where all are equal, which subtracting the mean would not.
        shifted = [np.subtract(group, group[0]) for group in groups]
        centred = np.concatenate([np.zeros((1, 2)), *(group - group.mean(0) for group in shifted)])
        norms = np.linalg.norm(centred, axis=0)
        return float(centred[:, 0] @ centred[:, 1] / norms.prod()) if norms.all() else None


def rank(rows: Sequence[Json], scores: Sequence[Score], pairing: str) -> Ranking:
    """Pairs each prompt's best reply with its worst or, with the ``pairing`` "all", each with every worse one."""
    ranking = Ranking()
    for row, score in zip(rows, scores, strict=True):
        group = ranking.prompts.setdefault(prompt_key(row), [])
        if score.value is None:
            ranking.unscored[str(score.reason)] += 1
        else:
            group.append(Scored(row, score.value))
    for group in ranking.prompts.values():
        best_first = sorted(_distinct(group), key=lambda reply: -reply.reward)
        candidates = [pair for pair in combinations(best_first, 2) if pair[0].reward > pair[1].reward]
        # Training ends a response with a stop token, so a chosen reply that was cut would teach stopping midway.
        pairs = [pair for pair in candidates if pair[0].has_stopped]
        if pairing == "all":
            ranking.ties += len(best_first) * (len(best_first) - 1) // 2 - len(candidates)
            ranking.pairs += pairs
        elif pairs:
            # Training would drop a reply that was cut within its reasoning.
            ranking.pairs.append(max(pairs, key=lambda pair: (pair[1].has_stopped, pair[0].reward - pair[1].reward)))
        else:
            ranking.ties += len(best_first) > 1 and not candidates
        if not pairs:
            ranking.unpaired[_ONE_REPLY if len(best_first) < 2 else _NONE_STOPPED if candidates else _TIED] += 1
    return ranking


def describe(summary: Json) -> Iterator[str]:
    """Yields the lines that tell a user about `Ranking.summary`."""
    yield f"{summary['pairs']:,} pairs from {summary['replies']:,} replies to {summary['prompts']:,} prompts"
    if summary["pairs"]:
        sides = f"chosen {summary['chosen_reward']:.4g}, rejected {summary['rejected_reward']:.4g}"
        yield f"  Mean reward        {summary['reward']:.4g} ({sides})"
        correlation = summary["length_correlation"]
        follows = "unknown" if correlation is None else f"{correlation:+.2f}"
        longer = f"the chosen reply is the longer in {summary['chosen_longer']:.0%} of pairs"
        yield f"  Reward and length  correlation {follows} within prompts; {longer}"
    yield f"  Ties left out      {summary['ties']:,}"
    yield from (f"{count:,} prompts gave no pair: {reason}" for reason, count in summary["unpaired"].items())
    yield from (f"{count:,} replies have no reward: {reason}" for reason, count in summary["unscored"].items())


def _distinct(group: Sequence[Scored]) -> list[Scored]:
    """Returns the first of each set of equal replies. A chat template may strip the white space around one."""
    first: dict[str, Scored] = {}
    for reply in group:
        first.setdefault(reply.row["output"].strip(), reply)
    return list(first.values())


def _pair_row(chosen: Scored, rejected: Scored) -> Json:
    rewards = {"chosen_reward": chosen.reward, "rejected_reward": rejected.reward}
    row = chosen.row
    if row.get(PLAIN_TEXT):
        return {"prompt": row["instruction"], "chosen": row["output"], "rejected": rejected.row["output"]} | rewards
    extras = template_arguments(row)
    return {"prompt": turns_of(row), "chosen": _response(row), "rejected": _response(rejected.row)} | rewards | extras


def _response(row: Json) -> list[Json]:
    reasoning = {"reasoning_content": row["reasoning"]} if row.get("reasoning") else {}
    return [message("assistant", row["output"]) | reasoning]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
