"""The one rule for whether a run's model has collapsed. docs/training.md has the evidence for its thresholds.

Preference metrics keep rising while a model falls apart, so the rule reads none of them. It compares the model with the
starting model, on what the run's folder records: the chosen responses' log-probability, and the sample replies.

The log-probability is that of the validation set or, without one, of a few training pairs. If the folder has no score
of the starting model on either, the latest training batches are compared with the first.
"""

import json
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from nemo_mwpo.json_type import Json
from nemo_mwpo.runs.folder import RunFolder, validation_at
from nemo_mwpo.runs.progress import RunProgress
from nemo_mwpo.runs.samples import Reply, replies_by_step

_LARGEST_FALL = 1.0  # of the chosen responses' log-probability, per token
_FEWEST_PAIRS = 32  # over which training batches are pooled, since two batches differ by chance too
_BAD_SHARE, _FEWEST_BAD = 1 / 3, 2  # of the replies, beyond the starting model's
_PHRASE = 16  # characters
_LOOPING_SHARE = 0.6  # of a reply's phrases that repeat an earlier one
_HIGHEST_ADVISED_RATE = 1e-4
_LEAST_CHANGE, _LEAST_SHARE = 0.5, 0.02  # of a response's log-probability. Either shows that the model has moved.


@dataclass(frozen=True)
class Sign:
    """One reason to call a model collapsed."""

    kind: str  # chosen_logp, looping, stopping, empty_replies or diverged
    text: str  # a sentence, with the figures and the step


class Health:
    """Finds the signs of a collapse in a run's folder. Make a new one after the run has logged more."""

    def __init__(self, folder: RunFolder, starting_chosen_logp: float | None = None) -> None:
        """``starting_chosen_logp`` is the starting model's mean on the validation set, if the folder lacks it."""
        self._folder, self._given_start = folder, starting_chosen_logp
        self._replies = replies_by_step(folder)
        # The mean scores of the held-out pairs or, with none, of a few training pairs
        watched = folder.watched()
        self._scores = {line["step"]: line for line in _with_chosen([*watched, *folder.metrics("validation")])}
        self._watched_start = next((line for line in watched if line["step"] == 0), None)
        self.watched_steps = sorted({*self._scores, *self._replies})

    def signs(self, step: int) -> list[Sign]:
        """Returns the signs of a collapse in the weights after ``step``. A sound model has none.

        A step with no scores or replies of its own takes the signs of the latest one before it, and those of its
        training batches.
        """
        earlier = self.watched_steps[: bisect_right(self.watched_steps, step)]
        watched = earlier[-1] if earlier else 0
        signs = list(self._fallen_logp(watched))
        if not signs and (watched < step or self._start_of(watched) is None):
            signs = list(self._training_logp(step))
        return [*signs, *self._bad_replies(step), *self._divergence(step)]

    def is_sound(self, step: int) -> bool:
        return not self.signs(step)

    def has_hardly_moved(self, step: int) -> bool:
        """Whether the chosen and the rejected responses are both about as likely as under the starting model."""
        if (start := self._start_of(step)) is None:
            return False
        scores = [(start.get(name), self._scores[step][name]) for name in ("chosen_logp", "rejected_logp")]
        return all(
            abs(after - before) < min(_LEAST_CHANGE, _LEAST_SHARE * abs(before))
            for before, after in scores
            if before and after  # SFT has no rejected response.
        )

    def _fallen_logp(self, step: int) -> Iterator[Sign]:
        if (start := self._start_of(step)) is None:
            return
        line = self._scores[step]
        before, after, tokens = start["chosen_logp"], line["chosen_logp"], line["chosen_tokens"]
        if before - after > _LARGEST_FALL * tokens:
            text = f"The {_fall(before, after)} by step {step}, in responses of {tokens:.0f} tokens on average."
            yield Sign("chosen_logp", text)

    def _start_of(self, step: int) -> Json | None:
        """Returns the starting model's mean scores on the pairs that were scored at ``step``, if they are known."""
        if (line := self._scores.get(step)) is None:
            return None
        for start in filter(None, (self._held_out_start, self._watched_start)):
            # A run may have resumed with other pairs.
            if all(math.isclose(start[name], line[name], rel_tol=1e-5) for name in ("pairs", "chosen_tokens")):
                return start
        if self._given_start is not None and self._held_out_start is None:
            return {"chosen_logp": self._given_start}
        return None

    @cached_property
    def _held_out_start(self) -> Json | None:
        path = self._folder.path / validation_at(0)
        if not path.exists():
            return None
        pairs = [json.loads(line) for line in path.read_bytes().splitlines()]
        chosen = [pair for pair in pairs if pair.get("desirable", 1)]
        undesirable = [pair["policy_chosen"] for pair in pairs if not pair.get("desirable", 1)]
        if not chosen:
            return None
        return {
            "pairs": len(pairs),
            "chosen_tokens": fmean(pair["chosen_tokens"] for pair in chosen),
            "chosen_logp": fmean(pair["policy_chosen"] for pair in chosen),
            "rejected_logp": fmean(undesirable or [pair["policy_rejected"] for pair in pairs]),
        }

    def _training_logp(self, step: int) -> Iterator[Sign]:
        # A batch is scored before its update, so that of the next step is the first under these weights.
        lines = [line for line in _with_chosen(self._training) if line["step"] <= step + 1]
        half = len(lines) // 2
        if not half:
            return
        before, after = _logp_per_token(lines[:half]), _logp_per_token(reversed(lines[half:]))
        if before - after > _LARGEST_FALL:
            yield Sign("chosen_logp", f"In the training batches, the {_fall(before, after)} per token by step {step}.")

    @cached_property
    def _training(self) -> list[Json]:
        return self._folder.metrics("train")

    def _bad_replies(self, step: int) -> Iterator[Sign]:
        """Judges the latest replies up to ``step``. A validation has none after a signal, or if they are off."""
        step = max((other for other in self._replies if other <= step), default=0)
        replies = self._replies.get(step, [])
        at_start = {reply.prompt: reply for reply in self._replies.get(0, [])}
        compared = [(at_start[reply.prompt], reply) for reply in replies if reply.prompt in at_start]
        # Where a resumed run has raised its limit, nothing is known of how the starting model would have gone on.
        compared = [(before, after) for before, after in compared if before.stopped or after.tokens <= before.tokens]
        faults: list[tuple[str, str, Callable[[Reply], bool], list[tuple[Reply, Reply]]]] = [
            ("looping", "loop", lambda reply: loops(reply.text), compared),
            ("empty_replies", "are empty", lambda reply: not reply.text.strip(), compared),
            ("stopping", "do not stop", lambda reply: not reply.stopped, self._with_room_to_stop(step, compared)),
        ]
        for kind, fault, is_bad, counted in faults:
            bad_before = sum(is_bad(before) for before, _ in counted)
            bad_after = sum(is_bad(after) for _, after in counted)
            if bad_after - bad_before >= max(_FEWEST_BAD, _BAD_SHARE * len(compared)):
                count = f"{bad_after} of {len(compared)} replies"
                yield Sign(kind, f"{count} {fault} at step {step}, against {bad_before} at the start.")

    def _with_room_to_stop(self, step: int, compared: list[tuple[Reply, Reply]]) -> list[tuple[Reply, Reply]]:
        """Keeps the replies whose limit was at least twice the data's mean length and the starting model's reply."""
        limit = max((after.tokens for _, after in compared if not after.stopped), default=0)
        if not limit:
            return []
        lines = [self._scores[step]] if step in self._scores else _with_chosen(self._training)
        if not lines or limit < 2 * fmean(line["chosen_tokens"] for line in lines):
            return []
        return [(before, after) for before, after in compared if not before.stopped or limit >= 2 * before.tokens]

    def _divergence(self, step: int) -> Iterator[Sign]:
        if self._diverged_after is not None and step >= self._diverged_after:
            text = f"The run diverged: after step {self._diverged_after}, a score or a gradient was not finite."
            yield Sign("diverged", text)

    @cached_property
    def _diverged_after(self) -> int | None:
        progress = RunProgress.read(self._folder)
        has_diverged = progress is not None and progress.state == "diverged"
        return self._training[-1]["step"] if has_diverged and self._training else None


def loops(text: str) -> bool:
    """Whether most of ``text`` repeats earlier phrases. Characters, unlike words, serve every language."""
    phrases = [text[start : start + _PHRASE] for start in range(len(text) - _PHRASE + 1)]
    return len(phrases) >= 2 * _PHRASE and 1 - len(set(phrases)) / len(phrases) > _LOOPING_SHARE


def describe(signs: Sequence[Sign]) -> str:
    return " ".join(sign.text for sign in signs)


def remedy(rate: float | None, key: str = "optim.lr") -> str:
    """Returns advice for a run that collapsed at the peak learning rate ``rate``, which the setting ``key`` holds."""
    example = f", such as {key}={min(rate / 5, _HIGHEST_ADVISED_RATE):.2g}" if rate else f" ({key})"
    return f"Train again with a lower learning rate{example}, or for fewer steps."


def _with_chosen(lines: Iterable[Json]) -> list[Json]:
    """Leaves out the metrics of unpaired feedback in which no response was desirable."""
    return [line for line in lines if line.get("desirable_share") != 0]


def _logp_per_token(batches: Iterable[Json]) -> float:
    """Returns the chosen responses' log-probability per token, over as many ``batches`` as hold enough pairs."""
    logp = tokens = pairs = 0.0
    for batch in batches:
        count = batch["pairs"] * batch.get("desirable_share", 1)
        logp += batch["chosen_logp"] * count
        tokens += batch["chosen_tokens"] * count
        pairs += count
        if pairs >= _FEWEST_PAIRS:
            break
    return logp / tokens


def _fall(before: float, after: float) -> str:
    return f"chosen log-probability has fallen from {before:.2f} to {after:.2f}".replace(" -", " −")
