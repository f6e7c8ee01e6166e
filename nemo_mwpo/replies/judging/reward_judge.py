"""Gets verdicts from a reward: the reply with the higher score wins."""

from collections.abc import Sequence

from nemo_mwpo.replies.judging.matches import Match, Verdict
from nemo_mwpo.replies.rewards.reward import Reward, Score


class RewardJudge:
    """Scores both replies of every match, also identical ones, which count in the mean rewards."""

    def __init__(self, reward: Reward) -> None:
        self.reward = reward

    def verdicts(self, matches: Sequence[Match]) -> list[Verdict]:
        scores = self.reward.scores([row for match in matches for row in (match.a, match.b)])
        return list(map(_compare, matches, scores[::2], scores[1::2]))


def _compare(match: Match, a: Score, b: Score) -> Verdict:
    if a.value is None or b.value is None:
        return Verdict(0.5) if match.is_identical else Verdict(None, a.reason or b.reason)
    is_tie = match.is_identical or a.value == b.value
    return Verdict(0.5 if is_tie else float(a.value > b.value), evidence={"score_a": a.value, "score_b": b.value})
