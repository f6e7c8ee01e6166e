"""Validates the policy during a run: scores the held-out pairs, samples replies, and checks for a collapse."""

import math
import time
from dataclasses import replace

import numpy as np

from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import TrainSettings
from nemo_mwpo.console import say
from nemo_mwpo.data.tokenizer import HuggingFaceTokenizer
from nemo_mwpo.engine.checkpoint.best import History
from nemo_mwpo.engine.checkpoint.format import Notes
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.policy import Policy
from nemo_mwpo.engine.sampling import Sampler, evenly_spaced_pairs
from nemo_mwpo.engine.scored_set import ScoredSet, StoredScores, live_scores
from nemo_mwpo.engine.training.reference import Reference
from nemo_mwpo.models.hub.tokenizer_files import stop_tokens
from nemo_mwpo.runs.collapse import Health, describe
from nemo_mwpo.runs.folder import TEXTS, WATCHED, validation_at
from nemo_mwpo.runs.records import Records
from nemo_mwpo.runs.samples import replies_by_step
from nemo_mwpo.runs.stopping import largest
from nemo_mwpo.runs.texts import Decoder
from nemo_mwpo.scoring.metrics import Metrics, not_finite

_TRAINING_PAIRS = 16  # how many are scored if there is no validation set


class Validation:
    """Runs each validation, and adds its result to ``history``. Every rank calls each method.

    Without a validation set, a few training pairs are scored and replied to, only to detect a collapse.
    """

    def __init__(
        self,
        train: TrainSettings,
        inputs: Inputs,
        world: World,
        records: Records,
        history: History,
        last_step: int,
        held_out: ScoredSet | None,
        reference: Reference,
    ) -> None:
        self.model = inputs.model
        self.training_pairs = inputs.data["train"]
        self.world = world
        self.records = records
        self.history = history
        self.last_step = last_step
        self.held_out = held_out
        self.reference = reference
        self.notes: Notes = {}  # the metrics that the next checkpoint stores
        self.sampler: Sampler | None = None
        if held_out or train.sample_prompts:
            self.decoder = Decoder(HuggingFaceTokenizer(inputs.model.tokenizer()))
        if train.sample_prompts:
            assert train.sample_tokens
            pairs = held_out.pairs if held_out else self.training_pairs
            stops = stop_tokens(inputs.metadata_files())
            self.sampler = Sampler(pairs, train.sample_prompts, train.sample_tokens, stops, self.decoder)

    def score_starting_model(self, score: StoredScores) -> None:
        """Records the validation set's scores before training, and its texts for the report."""
        data = self.held_out
        if data is None:
            return
        scores = data.all_scores(score(self.model, "the starting model", data.scoring_requests()))
        self.notes["before"] = data.metrics(scores)
        folder = self.records.folder
        prompt_keys = data.pairs.index["prompt_key"]
        self.world.on_rank_zero(lambda: folder.write_pairs(validation_at(0), data.origins(), scores, prompt_keys))
        self.world.on_rank_zero(lambda: folder.write_lines(TEXTS, self.decoder.of_pairs(data.pairs)))

    def begin(self, policy: Policy, step: int) -> None:
        """Records the starting model's replies, with which later ones are compared. A resumed run has them already."""
        if step > 0:
            self._check_prompts()
            return
        self._sample_replies(policy, 0)
        if self.sampler and not self.held_out:
            self._score_training_pairs(policy, 0)

    def run(self, policy: Policy, step: int) -> None:
        """Validates the policy after ``step``."""
        # After a signal, there is no time to generate: the checkpoint must be written before the job is killed.
        is_signalled = largest(bool(signals.received()))
        replies = {} if is_signalled else self._sample_replies(policy, step)
        metrics = None
        if self.held_out:
            metrics = self._validate(self.held_out, policy, step, replies)
        elif self.sampler and not is_signalled:
            self._score_training_pairs(policy, step)
        else:
            return
        # Rank 0's result is broadcast, since all ranks must decide alike when to save and when to stop.
        signs, metrics = self.world.on_rank_zero(lambda: (Health(self.records.folder).signs(step), metrics))
        self.history.add(step, not signs, metrics)
        if signs and step < self.last_step:  # After the last step, the summary says it.
            say(f"The model has collapsed. {describe(signs)}")

    def _check_prompts(self) -> None:
        """Warns if a resumed run samples other prompts than its starting model replied to."""
        if self.sampler is None:
            return
        at_start = self.world.on_rank_zero(lambda: replies_by_step(self.records.folder).get(0, []))
        if {reply.prompt for reply in at_start}.isdisjoint(map(self.decoder.of, self.sampler.prompts)):
            say("The starting model did not reply to these prompts, so the replies cannot show a collapse. Read them.")

    def _sample_replies(self, policy: Policy, step: int) -> Metrics:
        """Logs the policy's replies to the sample prompts, and returns their metrics."""
        lines = self.sampler.run(policy, step) if self.sampler else []
        if not lines:
            return {}
        return self.records.log_samples(step, lines, validates=step > 0 and self.held_out is not None)

    def _validate(self, data: ScoredSet, policy: Policy, step: int, replies: Metrics) -> Metrics:
        started = time.perf_counter()
        self.reference.prepare_validation(data, step)
        scores = data.all_scores(live_scores(policy, data.scoring_requests(), step))
        metrics = self.records.log_validation(
            step, data.metrics(scores) | replies, started, data.origins(), scores, data.pairs.index["prompt_key"]
        )
        self.notes |= {"after": metrics, "validated": [step, data.pairs.digest()]}
        return metrics

    def _score_training_pairs(self, policy: Policy, step: int) -> None:
        """Logs the mean log-probabilities of the same few training pairs each time.

        They show a collapse into gibberish, which need not make the replies repetitive or endless.
        """
        pairs, folder = self.training_pairs, self.records.folder
        if pairs.is_unpaired:  # An undesirable response is meant to become unlikely.
            pairs = replace(pairs, index=pairs.index[pairs.index["label"] == 1])
            if not len(pairs):
                return
        indices = np.array(evenly_spaced_pairs(pairs, _TRAINING_PAIRS))
        chosen, rejected = policy.score(pairs.examples(indices))[..., 0].mean(axis=0).tolist()
        if not math.isfinite(chosen + rejected):
            raise not_finite("A training pair", step)
        line = {
            "step": step,
            "pairs": len(indices),
            "chosen_tokens": float(pairs.index["scored"][indices, 0].mean()),
            "chosen_logp": chosen,
            "rejected_logp": rejected,
        }
        self.world.on_rank_zero(lambda: folder.write_lines(WATCHED, [*folder.watched(), line]))
