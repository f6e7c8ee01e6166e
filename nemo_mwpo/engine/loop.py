"""``train``, from top to bottom: resume, dry run, reference, steps, export."""

from contextlib import closing
from dataclasses import replace
from functools import partial

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster import signals
from nemo_mwpo.console import Progress, say
from nemo_mwpo.engine.checkpoint import format1
from nemo_mwpo.engine.checkpoint.async_save import Saver
from nemo_mwpo.engine.checkpoint.format import Checkpoint
from nemo_mwpo.engine.export.run_exports import export_last_step
from nemo_mwpo.engine.job import Job
from nemo_mwpo.engine.optimizer.base import Optimizer
from nemo_mwpo.engine.scored_set import ScoredSet, stored_scores
from nemo_mwpo.engine.training.disk import check_disk
from nemo_mwpo.engine.training.dry_run import dry_run, needs_dry_run
from nemo_mwpo.engine.training.learner import Learner
from nemo_mwpo.engine.training.reference import Reference, make_reference, score_reference
from nemo_mwpo.engine.training.resume import RunState, few_steps_notice, find_run_state
from nemo_mwpo.engine.training.step import take_step
from nemo_mwpo.engine.training.summary import summary_lines
from nemo_mwpo.engine.training.validation import Validation
from nemo_mwpo.runs.dashboards import Dashboards, LoggedRun
from nemo_mwpo.runs.folder import CHECKPOINTS
from nemo_mwpo.runs.stopping import stopped_in_time
from nemo_mwpo.scoring.fixed_scores import OutOfTime


def train(job: Job) -> None:
    """Trains from the run's last checkpoint, if any, and exports the model. Raises `OutOfTime` if it stops early."""
    folder, settings = job.records.folder, job.settings.train
    if not settings.restart:
        job = replace(job, inputs=format1.inputs_as_resumed(job.inputs, folder, job.world))
    state = find_run_state(job.settings, job.inputs, folder, job.world)
    job = replace(job, settings=state.resolve(job.settings))

    if state.checkpoint and state.is_finished:
        checkpoint = state.checkpoint
        job.records.rewind(checkpoint.step)
    else:
        with job.records.training(state.steps):
            checkpoint = _prepare_and_train(job, state)
    if checkpoint.step < state.steps:
        patience = settings.patience
        say(f"The run ends after step {checkpoint.step} of {state.steps}, since train.patience={patience} has run out.")

    current_backend().release_memory()
    export_last_step(checkpoint, job.inputs, folder.path, job.world)
    job.records.finish(state.steps)
    say(job.world.on_rank_zero(lambda: "\n".join(summary_lines(checkpoint, job.inputs, state, folder))))


def _prepare_and_train(job: Job, state: RunState) -> Checkpoint:
    """Loads the policy, does a dry run, scores the reference and takes the steps. Returns the last checkpoint."""
    settings, inputs, world, records = job.settings, job.inputs, job.world, job.records
    storage = job.layout.storage
    world.on_rank_zero(partial(check_disk, records.folder.path, storage, settings.train, state.step, state.steps))
    job.describe("train")
    say(f"Steps: {state.steps:,}, at a peak learning rate of {state.optim.peak_rate:g}")
    if notice := few_steps_notice(state):
        say(notice)
    records.rewind(state.step, "validation" in inputs.data)

    data = ScoredSet(inputs.method, inputs.data["train"], state.batches)
    held_out = ScoredSet.held_out(inputs, settings.train.global_batch_size)
    reference = make_reference(inputs.reference, inputs.method)
    validation = Validation(settings.train, inputs, world, records, state.history, state.steps, held_out, reference)
    learner = Learner(settings, inputs, world, reference, state.checkpoint)
    if needs_dry_run(job):
        dry_run(learner.optimizer, data, state.step)

    score = partial(stored_scores, settings, world, job.must_stop, reuse=learner.reuse_or_unload)
    score_reference(inputs.reference, score, data, held_out, state.step)
    validation.score_starting_model(score)
    optimizer = learner.optimizer  # This loads the policy, unless it is in memory from the work above.

    with world.fail_together():
        run = LoggedRun(records.folder, state.id, state.step, records.config)
        dashboards = Dashboards(run, settings.wandb, settings.mlflow)
    records.dashboards = dashboards
    with dashboards:
        validation.begin(optimizer.policy, state.step)
        return _take_steps(job, state, optimizer, data, reference, validation)


def _take_steps(
    job: Job, state: RunState, optimizer: Optimizer, data: ScoredSet, reference: Reference, validation: Validation
) -> Checkpoint:
    """Trains until the last step or early stopping, and returns the last checkpoint.

    At the time limit it raises `OutOfTime`, and at a signal `Interrupted`.
    """
    settings, history = job.settings.train, state.history
    checkpoints = job.records.folder.path / CHECKPOINTS
    saver = Saver(optimizer, job.world, checkpoints, settings.keep_checkpoints, job.settings.device_bytes)
    with signals.deferred(), closing(saver):
        with Progress("Training", state.steps, "steps", state.step) as progress:
            for step in range(state.step + 1, state.steps + 1):
                metrics = take_step(optimizer, data, reference, job, step, state.rate(step))
                progress.advance(note=f"loss {metrics['loss']:.4f}")
                saver.check()
                if state.is_due(step, settings.validation_interval):
                    validation.run(optimizer.policy, step)
                reference.after_step(step)
                stops = history.has_stalled(settings.patience) or job.must_stop()
                if stops or step == history.best_step or state.is_due(step, settings.save_interval):
                    notes = state.notes(job.inputs, settings.sample_tokens) | validation.notes
                    history.add_checkpoint(step)
                    saver.save(step, state.identity, notes, history.kept_steps, is_last=stops or step == state.steps)
                    if stops or job.must_stop():  # The save may have waited long for the one before it.
                        break
            checkpoint = saver.wait()
        signals.exit_if_received(job.world.gather(signals.received()), step, state.steps)
    if checkpoint.step < state.steps and not history.has_stalled(settings.patience):
        raise OutOfTime(stopped_in_time(checkpoint.step, state.steps))
    return checkpoint
