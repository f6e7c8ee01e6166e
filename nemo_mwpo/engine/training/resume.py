"""Finds out whether a run starts anew, resumes from its checkpoint or is finished, and checks that it may."""

import uuid
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import torch

from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import DEFAULT_RATES, DEFAULT_SAMPLE_TOKENS, OptimSettings, Settings
from nemo_mwpo.console import say
from nemo_mwpo.engine.checkpoint import format1
from nemo_mwpo.engine.checkpoint.best import History
from nemo_mwpo.engine.checkpoint.format import Checkpoint, Notes, latest_checkpoint, start_of
from nemo_mwpo.engine.export.run_exports import check_replaceable, set_exports_aside, written_exports
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.runs.best import DIRECTIONS, metric_in
from nemo_mwpo.runs.folder import CHECKPOINTS, SAMPLES, RunFolder
from nemo_mwpo.runs.resume import earlier
from nemo_mwpo.runs.resume.identity import DATA, Aspects, SavedRun, how_to_start_anew, method_code
from nemo_mwpo.runs.resume.rates import Rates
from nemo_mwpo.scoring.metrics import no_scores, pair_metrics

_FOLDER_KEY = "output_dir"
_FEW_STEPS = 10


@dataclass
class RunState:
    """A run's batches, learning-rate schedule and validations so far, and the checkpoint from which it resumes."""

    optim: OptimSettings  # with the learning rate filled in
    steps: int  # in the whole run
    identity: Aspects  # what must not change between a checkpoint and its resume
    tuning: Aspects  # what may change: the optimizer's settings, the precision and the method's code
    rates: Rates
    id: str
    history: History
    checkpoint: Checkpoint | None = None
    is_finished: bool = False  # whether no step is left to take
    batches: list[np.ndarray] = field(default_factory=list)  # each step's indices into the training pairs
    is_cut_short: bool = False  # by train.max_steps

    @property
    def step(self) -> int:
        """The last step that an earlier job took, or 0."""
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def saved_notes(self) -> Notes:
        return self.checkpoint.state["notes"] if self.checkpoint else {}

    def resolve(self, settings: Settings) -> Settings:
        """Returns ``settings`` with the defaults that depend on the run filled in. A resumed run keeps its own."""
        # Replies are compared with the starting model's, which were cut at the first job's limit.
        limit = settings.train.sample_tokens or self.saved_notes.get("sample_tokens") or DEFAULT_SAMPLE_TOKENS
        return replace(settings, optim=self.optim, train=replace(settings.train, sample_tokens=limit))

    def rate(self, step: int) -> float:
        """Returns the learning rate of ``step``, and records it as the latest."""
        return self.rates.take(step, self.optim.rate(step, self.steps))

    def is_due(self, step: int, interval: int) -> bool:
        """Whether ``step`` is a multiple of ``interval``, or the last. An interval of 0 means the last alone."""
        return step == self.steps or (interval > 0 and step % interval == 0)

    def notes(self, inputs: Inputs, sample_tokens: int | None) -> Notes:
        """Returns what a checkpoint stores of this state."""
        return Notes(
            id=self.id,
            tuning=dict(self.tuning),
            rates=asdict(self.rates),
            sample_tokens=sample_tokens,
            choosing=self.history.notes(),
            start=start_of(inputs.model, inputs.chat_template, inputs.data["train"]),
        )


def find_run_state(settings: Settings, inputs: Inputs, folder: RunFolder, world: World) -> RunState:
    """Returns the state in which the run starts or resumes, after checking that it can."""
    batches = settings.batches(inputs.data["train"])
    _check_best_settings(settings, inputs, len(batches))
    state = world.on_rank_zero(lambda: _start_or_resume(settings, inputs, folder, len(batches)))
    return replace(state, batches=batches, is_cut_short=len(batches) == settings.train.max_steps)


def few_steps_notice(state: RunState) -> str | None:
    """Returns a warning if the run is too short to learn much, unless the user has cut it short."""
    pairs = sum(map(len, state.batches))
    if state.steps >= _FEW_STEPS or state.is_cut_short:
        return None
    return (
        f"This run has only {state.steps} step{'s' if state.steps > 1 else ''}, for {pairs:,} pairs. "
        "For more, lower train.global_batch_size or raise train.epochs."
    )


def _start_or_resume(settings: Settings, inputs: Inputs, folder: RunFolder, steps: int) -> RunState:
    """Does the work of `find_run_state` on rank 0, and moves results that are out of date to ``earlier/``."""
    path, train = folder.path, settings.train
    identity, optional = _identity(settings, inputs)
    check_replaceable(path, inputs.adapter is not None)
    if train.restart:
        _check_reference_moves(settings, inputs, steps)
        _restart(settings, inputs, folder, identity, steps)

    checkpoint = latest_checkpoint(path / CHECKPOINTS)
    held_out = inputs.data.get("validation")
    held_out_digest = held_out.digest() if held_out else None
    saved_rate = checkpoint.state["notes"]["tuning"]["optim.lr"] if checkpoint else None
    optim = _with_default_rate(settings.optim, settings.default_rate() if saved_rate is None else saved_rate)
    tuning = {**_tuning(optim, train.precision), **method_code(inputs.method)}
    if train.sample_prompts and (path / SAMPLES).exists() and not folder.has_samples():
        raise UserError(
            f"{path / SAMPLES} is not a run's, and this one would write there. Move it, or set train.sample_prompts=0."
        )

    if checkpoint is None:
        if any((path / CHECKPOINTS).glob("[!.]*")) or written_exports(path):
            advice = how_to_start_anew(_FOLDER_KEY)
            raise UserError(f"{path} holds results that this run cannot resume, and would replace. {advice}")
        _check_reference_moves(settings, inputs, steps)
        history = History(train.best_metric, held_out_digest)
        return RunState(optim, steps, identity, tuning, Rates(steps), uuid.uuid4().hex, history)

    notes, step = checkpoint.state["notes"], checkpoint.step
    saved = SavedRun(str(checkpoint.path), step, checkpoint.state["run"], notes["tuning"], _FOLDER_KEY)
    _check_implementations(checkpoint, inputs)
    saved.check({**identity, **optional}, settings.accept_changed_data)
    if not inputs.adapter:
        _check_parameter_names(checkpoint, inputs.model)
    history = History.read(folder, checkpoint, train.best_metric, held_out_digest)
    last_step = min(step, steps) if history.has_stalled(train.patience) else steps
    is_finished = saved.is_finished(last_step, identity, tuning)
    rates = format1.saved_rates(checkpoint, folder, steps)
    set_exports_aside(path, unless=checkpoint if is_finished else None)
    if not is_finished:
        rates.resume(step, steps, steps, optim.rate(step, steps))
    return RunState(optim, steps, identity, tuning, rates, notes["id"], history, checkpoint, is_finished)


def _identity(settings: Settings, inputs: Inputs) -> tuple[Aspects, Aspects]:
    """Returns what must not change on a resume, as a checkpoint stores it, and its optional entries.

    An optional entry is None at its default. It is then not stored, but is still compared with the checkpoint's.
    """
    identity = {
        "method": settings.method["name"],
        "model": inputs.model.digest(),
        "reference": inputs.reference and inputs.reference.digest(),
        DATA: inputs.data["train"].digest(),
        "global_batch_size": settings.train.global_batch_size,
        "seed": settings.train.seed,
        **format1.implementation_entries(inputs),
    }
    adapter = inputs.adapter.adapter.summary() if inputs.adapter else None
    optional = inputs.method.identity() | settings.data.identity() | {"adapter": adapter}
    identity |= {key: value for key, value in optional.items() if value is not None}
    return identity, optional


def _restart(settings: Settings, inputs: Inputs, folder: RunFolder, identity: Aspects, steps: int) -> None:
    """Moves the folder's run to ``earlier/``, unless the same command has already restarted it."""
    path = folder.path
    results = [*written_exports(path), path / CHECKPOINTS, path / "tensorboard", path / "wandb"]
    if folder.has_samples():
        results.append(path / SAMPLES)
    needed_models = [name for model in inputs.models.values() for name in (model.name, model.base_name)]
    # The command is recognised by a digest, which must not depend on the default rate that a release picks.
    optim = _with_default_rate(settings.optim, DEFAULT_RATES["preferences", "all"])
    earlier.restart(path, results, needed_models, [identity, _tuning(optim, settings.train.precision), steps])


def _with_default_rate(optim: OptimSettings, default: float) -> OptimSettings:
    return replace(optim, lr=default) if optim.lr is None else optim


def _tuning(optim: OptimSettings, precision: str) -> Aspects:
    return {f"optim.{key}": value for key, value in asdict(optim).items()} | {"train.precision": precision}


def _check_implementations(checkpoint: Checkpoint, inputs: Inputs) -> None:
    """Checks that each model is native, or transformers' own, as it was for the checkpoint."""
    models = inputs.models
    roles = [role for role in models if checkpoint.state["run"].get(role)]
    saved = {role: format1.saved_implementation(checkpoint, role) for role in roles}
    setting = saved["model"] if len(set(saved.values())) == 1 else "auto"
    for role in roles:
        if saved[role] != models[role].implementation:
            raise UserError(
                f"The checkpoint {checkpoint.path} was trained with the {saved[role]} implementation of its {role}, "
                f"and this run has the {models[role].implementation} one. To resume with the same {role}, set "
                f"model.implementation={setting}. {how_to_start_anew(_FOLDER_KEY)}"
            )


def _check_parameter_names(checkpoint: Checkpoint, model: ModelSource) -> None:
    """Checks that the same parameters are trained. Another release of transformers may have renamed them."""
    saved = {key.rpartition("/")[0] for key in checkpoint.state["pieces"]}
    recorded = set(model.recorded_parameters())
    differing = saved ^ recorded
    if recorded and differing:
        raise UserError(
            f"The checkpoint {checkpoint.path} and this run differ in whether they train {min(differing)}. Resume "
            f"with the data and the release of transformers that it began with. {how_to_start_anew(_FOLDER_KEY)}"
        )


def _check_best_settings(settings: Settings, inputs: Inputs, steps: int) -> None:
    """Checks that the run can use ``train.patience`` and ``train.best_metric``."""
    metric, patience = settings.train.best_metric, settings.train.patience
    name = settings.method["name"]
    if patience and "validation" not in inputs.data:
        raise UserError("train.patience goes by held-out pairs. Set data.validation or data.validation_size.")
    if patience and not 0 < (patience + 1) * settings.train.validation_interval < steps:
        say(f"train.patience={patience} cannot end this run: train.validation_interval gives too few validations.")
    scores = no_scores(torch.device("cpu"), inputs.reference is not None)
    scores.mean_chosen_length = scores.policy_chosen
    scores.desirable = scores.policy_chosen if inputs.data["train"].is_unpaired else None
    available = pair_metrics(inputs.method, scores)
    if metric_in(available, metric) not in available:
        choices = ", ".join(other for other in DIRECTIONS if other in available)
        raise UserError(f"train.best_metric={metric} is not among the metrics of {name}. Choose from {choices}.")


def _check_reference_moves(settings: Settings, inputs: Inputs, steps: int) -> None:
    """Checks that a run with a moving reference goes on beyond its first move."""
    moving = inputs.method.needs.moving_reference
    if moving and steps <= moving[0]:
        raise UserError(
            f"{settings.method['name']} first moves its reference after step {moving[0]}, but this run ends at step "
            f"{steps}, so it would be plain DPO. Set method.sync_steps below {steps}, or train for longer."
        )
