"""NeMo-Aligner's DPO trainer, extended with exact validation, a run folder and checks on resuming."""

import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from statistics import mean
from typing import cast

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from nemo_aligner.algorithms.dpo import DPOTrainer
from nemo_aligner.utils.distributed import Timer
from nemo_aligner.utils.trainer_utils import compute_limit_batches
from omegaconf import OmegaConf
from torch import Tensor

from nemo_mwpo.aligner.batch_builder import BatchBuilder, Sample, training_batches_to_score
from nemo_mwpo.aligner.config.method_keys import method_name
from nemo_mwpo.aligner.config.services import mlflow_settings
from nemo_mwpo.aligner.data.batches import INDEX_KEY, REFERENCE_KEY, Batch
from nemo_mwpo.aligner.data.datasets import BuiltInDataset, PairDataset
from nemo_mwpo.aligner.model.frozen_head import check_frozen_head
from nemo_mwpo.aligner.model.objective import aligner_metrics, without_nulls
from nemo_mwpo.aligner.resume import stored_run
from nemo_mwpo.aligner.resume.optimizer import clip_and_get_norm, schedule_length, with_learning_rate
from nemo_mwpo.aligner.resume.saved_model import SavedModel
from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.world import World
from nemo_mwpo.console import say
from nemo_mwpo.data.batches.order import in_batches
from nemo_mwpo.json_type import Json
from nemo_mwpo.methods import PairScores
from nemo_mwpo.revisions import pinned_commits
from nemo_mwpo.runs.collapse import Health, Sign
from nemo_mwpo.runs.dashboards import Dashboards, LoggedRun
from nemo_mwpo.runs.folder import Origin, RunFolder
from nemo_mwpo.runs.memory import dry_run_guard
from nemo_mwpo.runs.records import Records
from nemo_mwpo.runs.resume.earlier import end_restart
from nemo_mwpo.runs.resume.identity import method_code
from nemo_mwpo.runs.resume.lock import lock
from nemo_mwpo.runs.resume.rates import Rates
from nemo_mwpo.runs.resume.recorded import COMMITS
from nemo_mwpo.runs.stopping import largest, must_stop
from nemo_mwpo.scoring.fixed_scores import OutOfTime, ScoringRequest
from nemo_mwpo.scoring.metrics import Metrics, check_norm, metrics_of, no_scores, not_finite, pair_scores
from nemo_mwpo.scoring.store import PAIR_SCORES_SHAPE

_RANK_TIMEOUT_SECONDS = 600  # A rank that is silent for this long counts as dead.


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    """Makes a data loader's worker leave signals to its parent, then runs the user's ``worker_init_fn``."""
    signals.accept_sigterm_only_from_parent()
    if user_init:
        user_init(worker_id)


class _Signalled(Exception):
    """Breaks out of NeMo-Aligner's loop between steps. Its own exit validates first, for which there is no time."""


class _RunTimer:
    """Wraps NeMo-Aligner's run timer, to count the reference's scoring too and to expire when any rank gets SIGUSR1."""

    def __init__(self, timer: Timer) -> None:
        self.timer = timer
        timer.start_time()
        signals.handle_warning_signal()

    def start_time(self) -> None:
        """Does nothing: NeMo-Aligner calls this when its loop begins, but the timer is already running."""

    def is_finished(self) -> bool:
        return must_stop(self.timer.get_time_remaining() <= 0)

    def __getattr__(self, name: str) -> object:
        return getattr(self.timer, name)


class PreferenceTrainer(DPOTrainer):
    """Replaces ``DPOTrainer``. The loop is still NeMo-Aligner's; the step, validation and saving are overridden."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.model.length_multiple = multiple = self.pad_seq_length_to_mult
        self.batch_builder = BatchBuilder(
            self.model, lambda samples: self.collate_fn(samples, pad_length_to_multiple_of=multiple)
        )
        self.run_timer = _RunTimer(self.run_timer)  # type: ignore[has-type]
        self.train_data, self.validation_data = self.train_dataloader.dataset, self.val_dataloader.dataset
        self.identity = stored_run.identity(self.model.cfg, self.model.restored_from, self.train_data)
        self.model.record_lora_base(self.identity.get("model"))
        self.model.record_export_settings(self.train_data)
        self.tuning = {**stored_run.tuning(self.model.cfg), **method_code(self.model.objective.method)}
        self.saved_run = stored_run.check_own_checkpoint(self.model.trainer, self.model.cfg, self.identity)
        self.folder = RunFolder(self.model.trainer.default_root_dir)
        self.world = World(_RANK_TIMEOUT_SECONDS)
        self.records = Records(self.folder, self.world)
        self.saved_model = SavedModel(self.model, self.ckpt_callback, self.world)
        self.saved_step = self.saved_run.step if self.saved_run else 0
        saved_id = self.saved_run and stored_run.read_record(self.saved_run.path).get("id")
        self.run_id: str = self.world.on_rank_zero(lambda: saved_id or uuid.uuid4().hex)
        self.rates = Rates(schedule_length(self.scheduler))
        self.batch_started = time.perf_counter()
        self.collapse: list[Sign] = []  # of the finished model
        self.starting_chosen_logp: float | None = None  # on the held-out pairs, where the reference gives it
        # metrics.jsonl has the same metrics as under `nemo-mwpo train`, and none of NeMo-Aligner's own.
        empty_scores = no_scores(torch.device("cpu"), self.batch_builder.has_reference)
        self.recorded_names = list(metrics_of(self.model.objective.method, empty_scores))

        # NeMo-Aligner rounds each of these down, often to no validation at all.
        batches = math.ceil(len(self.validation_data) / self.model.cfg.global_batch_size)
        limit = self.cfg.limit_val_batches
        self.limit_val_batches = 0 if limit == 0 else max(1, compute_limit_batches(batches, limit))
        if isinstance(self.cfg.val_check_interval, float) and self.cfg.val_check_interval > 0:
            self.val_check_interval = every = max(1, self.val_check_interval)  # type: ignore[has-type]
            # The save interval must be a multiple of that, which the user could not know in advance.
            self.cfg.save_interval = math.ceil(self.cfg.save_interval / every) * every

    def fit(self) -> None:
        """Trains unless the run has already finished, and checks a finished model for collapse.

        There are no sample replies here, so only the chosen log-probability can show a collapse. NeMo chooses the best
        checkpoint, and may choose a collapsed one.
        """
        with self.world:
            if self._is_finished():
                self.records.rewind(self.step)
                if self.step:
                    self.saved_model.write_if_missing(self.step)
            else:
                self._open_folder()
                with self.records.training(self.max_steps), suppress(OutOfTime), self._open_dashboards():
                    self._train()
                    if self.step < self.max_steps:
                        raise OutOfTime  # so that no dashboard shows the run as finished
            if self.step >= self.max_steps:
                self.records.finish(self.max_steps)
                self.collapse = self.world.on_rank_zero(
                    lambda: Health(self.folder, self.starting_chosen_logp).signs(self.step)
                )
                self.world.on_rank_zero(lambda: end_restart(self.folder.path))

    def _train(self) -> None:
        if self.model.use_peft and self.step == 0 and isinstance(self.train_data, PairDataset):
            check_frozen_head(self.model, self.train_data.pairs, self.world)
        self.saved_model.set_aside(self.folder.path, self.step)
        self._warn_about_settings()
        if isinstance(self.train_data, BuiltInDataset):
            self._dry_run(self.train_data)
        left_in_epoch = self.num_steps_per_epoch - self.step % self.num_steps_per_epoch
        to_score = [
            training_batches_to_score(self.train_dataloader, self.max_steps - self.step, left_in_epoch, self.world),
            self._validation_batches(),
        ]
        try:
            self.batch_builder.store_reference(to_score, self.world, self.run_timer.is_finished)
        except OutOfTime as stop:
            say(str(stop))
            return
        if getattr(self.train_dataloader, "num_workers", 0):
            self.train_dataloader.worker_init_fn = partial(_start_worker, self.train_dataloader.worker_init_fn)
        with signals.deferred():
            with suppress(_Signalled):
                super().fit()
            if self.saved_step < self.step < self.max_steps:
                self.save()
            received = self.world.gather(signals.received())
            if any(received):
                self.logger.finalize()
            signals.exit_if_received(received, self.step, self.max_steps)

    def _is_finished(self) -> bool:
        """Whether no step is left to take. For a resumed run that goes on, this also restores ``self.rates``."""
        saved = self.saved_run
        if saved is None or saved.step != self.step:
            return self.step >= self.max_steps
        resumed = getattr(self.model.trainer, "preference_resumed", None)
        if resumed and not saved.tuning:
            saved = replace(saved, tuning={"model.optim.lr": resumed.peak_lr})
        if saved.is_finished(self.max_steps, self.identity, self.tuning):
            return True
        if resumed:
            self.rates = resumed.rates
            self.rates.resume(self.step, self.max_steps, schedule_length(self.scheduler), resumed.scheduled_lr)
        return False

    def augment_dataloader(self, dataloader: Iterable[list[Sample]]) -> Iterator[Batch]:
        """Yields collated batches with the reference's scores, and stops training if any rank has had a signal."""
        for samples in dataloader:
            if dataloader is self.train_dataloader and largest(signals.received()):
                raise _Signalled
            self.batch_started = time.perf_counter()
            yield self.batch_builder.batch(getattr(dataloader, "dataset", None), samples)

    def train_single_step(self, global_batch: Batch) -> tuple[float, dict[str, float]]:
        if not self.model.cfg.get("use_te_rng_tracker"):
            # Checkpoints hold no RNG state. Seeding by the step gives a resumed run the same dropout masks.
            stage = parallel_state.get_pipeline_model_parallel_rank()
            tensor_parallel.model_parallel_cuda_manual_seed(self.model.cfg.seed + 100 * stage + 100_003 * self.step)
        loss, metrics = self._compute_gradients(global_batch)
        self._check_scores(self.train_data)
        norm = clip_and_get_norm(self.model, self.optimizer, self.cfg.gradient_clip_val)
        if norm is not None:
            metrics["grad_norm"] = check_norm(norm, self.step + 1)
        with with_learning_rate(self.optimizer, self.rates, self.step + 1) as learning_rate:
            metrics["lr"] = learning_rate
            self.optimizer.step(closure=None)
        self.scheduler.step()
        logged = self.records.log(self.step + 1, "train", self._recorded_metrics(metrics), self.batch_started)
        return loss, metrics | without_nulls(logged)

    @torch.no_grad()
    def run_validation(self) -> tuple[float, dict[str, float]]:
        """Returns the validation loss and metrics, as exact means over the pairs.

        NeMo-Aligner's own validation drops the last partial batch, and takes a mean of the batches' means.
        """
        started = time.perf_counter()
        sums: Counter[str] = Counter()
        batch_metrics = defaultdict(list)
        data, scored = self.validation_data, []
        for indices in self._validation_batches().batches:
            batch = self.batch_builder.batch(data, self.batch_builder.local_samples(data, indices))
            _, step_metrics = self.validation_step(batch)
            for name, value in step_metrics.items():
                batch_metrics[name].append(value)
            self._check_scores(self.validation_data)
            sums.update(self.model.sums)
            scored += self.model.scored
        # Metrics that a subclass adds have no sums, so they are averaged over the batches.
        metrics = {name: mean(values) for name, values in batch_metrics.items()} | aligner_metrics(sums)
        metrics["validation_step_time"] = (time.perf_counter() - started) / self.limit_val_batches
        origins, scores, prompt_keys = self._gather_validation_scores(scored)
        logged = self.records.log_validation(
            self.step, self._recorded_metrics(metrics), started, origins, scores, prompt_keys
        )
        if scores.reference_chosen is not None and not self.model.cfg.dpo.get("reference"):
            self.starting_chosen_logp = float(scores.reference_chosen.mean())
        metrics |= without_nulls(logged)
        self.batch_started = time.perf_counter()
        return metrics["loss"], metrics

    def save(self, extra_candidates: dict[str, Tensor] | None = None, is_train_end: bool = False) -> None:
        candidates = dict(extra_candidates or {})
        # NeMo ranks checkpoints by val_loss. MWPO's weighted loss would mislead: it falls as pairs go badly wrong.
        if "val_unweighted_loss" in candidates:
            candidates["val_loss"] = candidates["val_unweighted_loss"]
        self.model.run_record = {
            "format": stored_run.FORMAT,
            "run": self.identity,
            "progress": self.state_dict(),
            "data_parallel": parallel_state.get_data_parallel_world_size(),
            "expert_parallel": parallel_state.get_expert_model_parallel_world_size(),
            "tuning": self.tuning,
            "rates": asdict(self.rates),
            "id": self.run_id,
        }
        with self.saved_model.atomic_save(self.step):
            super().save(candidates, is_train_end)
        self.saved_step = self.step

    def _recorded_metrics(self, metrics: dict[str, float]) -> Metrics:
        return {name: metrics.get(name) for name in self.recorded_names}

    def _validation_batches(self) -> ScoringRequest:
        batches = in_batches(np.arange(len(self.validation_data)), self.model.cfg.global_batch_size)
        return ScoringRequest(self.validation_data, batches[: self.limit_val_batches])

    def _gather_validation_scores(
        self, scored: list[list[Tensor | None]]
    ) -> tuple[Iterable[Origin], PairScores, np.ndarray | None]:
        """Returns each pair's origin, scores and prompt key in order, from all ranks' `PreferenceModel.scored`."""
        # Tensor- and context-parallel ranks hold the same scores, so only the first of them contributes.
        is_duplicate = parallel_state.get_tensor_model_parallel_rank() or parallel_state.get_context_parallel_rank()
        local = [] if is_duplicate else [[x if x is None else x.cpu() for x in row] for row in scored]
        micro_batches = [row for rows in self.world.gather(local) for row in rows]
        columns = zip(*micro_batches, strict=True)
        index, *inputs = (None if column[0] is None else torch.cat(column) for column in columns)
        assert index is not None
        index, order = index.sort(stable=True)
        inputs = [x if x is None else x[order] for x in inputs]

        data = self.validation_data
        origins = [data.origin(n) if isinstance(data, BuiltInDataset) else (None, None) for n in index.tolist()]
        prompt_keys = data.pairs.index["prompt_key"][index.numpy()] if isinstance(data, PairDataset) else None
        return origins, pair_scores(*inputs), prompt_keys  # type: ignore[arg-type]

    def _compute_gradients(self, batch: Batch) -> tuple[float, dict[str, float]]:
        self.optimizer.zero_grad()
        self.model.prepare_for_training_step()
        loss, metrics = self.model.get_loss_and_metrics(batch=batch, forward_only=False)
        self.model.finish_training_step()
        return loss, metrics

    def _dry_run(self, data: BuiltInDataset) -> None:
        """Runs forward and backward on the longest sample, so that a job that does not fit in memory fails early."""
        index, cfg = data.longest(), self.model.cfg
        in_flight = cfg.micro_batch_size * parallel_state.get_pipeline_model_parallel_world_size()
        samples = min(in_flight * parallel_state.get_data_parallel_world_size(), cfg.global_batch_size)
        batch = self.batch_builder.collate(self.batch_builder.local_samples(data, np.full(samples, index)))
        dummy_reference = torch.ones(len(batch[INDEX_KEY]), data.pairs_per_sample, *PAIR_SCORES_SHAPE)
        advice = "Lower model.micro_batch_size or model.data.seq_length, or split the model over more devices."
        with dry_run_guard(f"sample ({data.place(index)})", advice):
            self._compute_gradients({**batch, REFERENCE_KEY: dummy_reference})

    def _check_scores(self, data: object) -> None:
        """Raises if a score in the latest batch was not finite."""
        index = self.model.failed_sample
        if index is not None:
            raise not_finite(data.place(index) if isinstance(data, BuiltInDataset) else "A pair", self.step)

    def _open_folder(self) -> None:
        """Locks the run's folder, writes its config and dropped rows, and rewinds its records to the current step."""
        self.world.on_rank_zero(lambda: lock(self.folder.path))
        config = getattr(self.model.trainer, "preference_config", OmegaConf.create({"model": self.model.cfg}))
        splits = {"train": self.train_data, "validation": self.validation_data}
        dropped = {split: data.dropped for split, data in splits.items() if isinstance(data, BuiltInDataset)}
        settings = cast(Json, OmegaConf.to_container(config, resolve=True))
        commits = pinned_commits()
        if commits:
            settings[COMMITS] = commits
        self.records.describe(settings, method_name(self.model.cfg.dpo), self.model.objective.method, dropped)
        self.records.rewind(self.step, self.limit_val_batches > 0 and self.val_check_interval > 0)

    def _open_dashboards(self) -> Dashboards:
        """Starts logging to MLflow, if that is asked for. NeMo's own loggers serve TensorBoard and Weights & Biases."""
        mlflow = mlflow_settings(getattr(self.model.trainer, "preference_config", OmegaConf.create()))
        run = LoggedRun(self.folder, self.run_id, self.step, self.records.config)
        self.records.dashboards = dashboards = Dashboards(run, None, mlflow, tensorboard=False)
        return dashboards

    def _warn_about_settings(self) -> None:
        size = parallel_state.get_data_parallel_world_size()
        if self.saved_run and stored_run.read_record(self.saved_run.path)["data_parallel"] != size:
            say("The data-parallel size has changed, and with it NeMo-Aligner's order for the rest of this epoch.")
        length = schedule_length(self.scheduler) or self.max_steps
        if length < self.max_steps:
            say(f"The schedule ends at step {length} of {self.max_steps}. Raise model.optim.sched.max_steps.")
        if getattr(self.scheduler, "decay_steps", 1) <= 0 < self.max_steps - self.scheduler.warmup_steps:
            say(
                f"model.optim.sched.constant_steps={self.scheduler.constant_steps} leaves no steps for the decay: "
                f"after the warm-up, the learning rate drops to min_lr={self.scheduler.min_lr}."
            )
