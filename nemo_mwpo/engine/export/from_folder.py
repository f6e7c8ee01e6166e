"""``export``: writes any of a run's checkpoints as a model. It needs only the run's folder and its starting model."""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import yaml

from nemo_mwpo.backends import use_backend
from nemo_mwpo.cluster.launch import start_local_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import LoraSettings, ParallelSettings
from nemo_mwpo.console import say
from nemo_mwpo.destinations import require_local
from nemo_mwpo.engine.checkpoint import format1
from nemo_mwpo.engine.checkpoint.best import History
from nemo_mwpo.engine.checkpoint.format import Checkpoint, Pruned, kept_checkpoints, latest_checkpoint, open_checkpoint
from nemo_mwpo.engine.export.run_exports import EXPORTS
from nemo_mwpo.engine.export.targets import LocalTarget, RemoteTarget, Target
from nemo_mwpo.engine.export.writer import Exporter
from nemo_mwpo.engine.lora.starting_adapter import prepare_for_lora, starting_adapter
from nemo_mwpo.engine.weight_files import download, hash_weights
from nemo_mwpo.errors import UserError
from nemo_mwpo.hub_answers import keeping_hub_answers
from nemo_mwpo.json_type import Json
from nemo_mwpo.models.loading import open_model
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.runs.collapse import Health, describe, remedy
from nemo_mwpo.runs.folder import CHECKPOINTS, CONFIG, RunFolder, checkpoint_at
from nemo_mwpo.urls import Url, is_url

_RETRIES = 10  # of the choice of a checkpoint, which a run that is still training may prune meanwhile
_IF_MOVED = "If it has moved, name it with --model."


@keeping_hub_answers()
def export_step(
    run: Path, name: str, step: int | str | None, model_name: str | None, trust_code: bool, adapter_alone: bool
) -> None:
    """Exports a checkpoint of the run in ``run`` to ``name``, a new folder or URL, on the CPUs of a launcher's ranks.

    ``step`` is a number, "best" or "last". The default is the best or, failing that, the last that has not collapsed.
    ``model_name`` says where the starting model is now, if it has moved.
    """
    start_local_ranks(None, None)
    with World.start(use_backend("cpu"), ParallelSettings().timeout_seconds) as world:
        with world.fail_together():  # on each rank, since a node may not see the folder
            if not kept_checkpoints(run / CHECKPOINTS):
                advice = "For a .nemo from `aligner`, use `nemo-mwpo convert`."
                raise UserError(f"{run} is not the folder of a run of `train` that has saved a checkpoint. {advice}")
        target = world.on_rank_zero(partial(_new_target, name, run))
        config = world.on_rank_zero(partial(_read_config, run))
        checkpoint = world.on_rank_zero(partial(_choose_despite_pruning, run, step))
        if adapter_alone and "adapter" not in checkpoint.state["run"]:
            raise UserError(f"{run} trained all weights, so it has no adapter. Leave out --adapter.")
        exporter = _prepare(checkpoint, config, model_name, trust_code, world)
        if adapter_alone:
            exporter.write_adapter(target)
        else:
            exporter.write_model(target)


def _new_target(name: str, run: Path) -> Target:
    """Returns the folder or URL ``name``, if an export can take its place."""
    if is_url(name) and Url(name).kind != "file":
        remote = RemoteTarget(Url(name))
        remote.check_empty()
        return remote
    require_local(name, "The target")
    target = Path(name).expanduser().resolve()
    if target.parent == run.resolve() and target.name in EXPORTS:
        raise UserError(f"{target} is for the run's own last step, and marks it as finished. Choose another name.")
    is_empty = target.is_dir() and not any(target.iterdir())
    if target.exists() and (not is_empty or target.is_mount() or target == Path.cwd()):
        raise UserError(f"{target} exists. Name a new folder.")
    return LocalTarget(target)


def _read_config(run: Path) -> Json:
    try:
        config = yaml.safe_load((run / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"{run / CONFIG} cannot be read: {error}") from error
    if not isinstance(config, dict) or not config.keys() >= {"model", "data"}:
        raise UserError(f"{run / CONFIG} does not hold a run's settings. The run's own command writes it again.")
    return config


def _choose_despite_pruning(run: Path, step: int | str | None) -> Checkpoint:
    for _ in range(_RETRIES):
        with suppress(Pruned):
            return _choose(run, step)
    return _choose(run, step)


def _choose(run: Path, step: int | str | None) -> Checkpoint:
    """Opens the checkpoint that ``step`` asks for. A collapsed one must be asked for by its number, or as "last"."""
    kept = kept_checkpoints(run / CHECKPOINTS)
    folder = RunFolder(run)
    if isinstance(step, int):
        if step not in kept:
            raise UserError(f"{run} has no checkpoint of step {step}. {_describe_steps(kept)}")
        checkpoint = open_checkpoint(kept[step])
    else:
        latest = latest_checkpoint(run / CHECKPOINTS)
        assert latest
        checkpoint = latest if step == "last" else _recommended(folder, latest, kept, must_be_best=step == "best")
        if checkpoint is latest:
            say(f"The last checkpoint is of step {latest.step}.")
    if signs := Health(folder).signs(checkpoint.step):
        say(f"The model of step {checkpoint.step} has collapsed, so do not use it. {describe(signs)}")
    return checkpoint


def _describe_steps(kept: Collection[int]) -> str:
    return f"It has the checkpoints of these steps: {', '.join(map(str, kept))}."


def _recommended(folder: RunFolder, latest: Checkpoint, kept: Collection[int], must_be_best: bool) -> Checkpoint:
    """Returns the best checkpoint or, if none was validated, the last one that has not collapsed.

    ``kept`` has the steps that had a checkpoint, damaged or not, when the choice began.
    """
    run = folder.path
    history = History.read(folder, latest)
    steps = _describe_steps(kept)
    # The best as of `latest` may have gone since, and then `history` has a worse one, or none.
    if max(kept_checkpoints(run / CHECKPOINTS), default=0) > max(kept, default=0):
        raise Pruned(f"{run} saves new checkpoints faster than its best can be chosen. Try again once it has ended.")
    if history.best_step:
        say(f"The best checkpoint is of {history.describe_best()}.")
        return open_checkpoint(run / CHECKPOINTS / checkpoint_at(history.best_step))
    signs = Health(folder).signs(latest.step)
    if signs and not history.last_sound:
        raise UserError(
            f"The model in {run} has collapsed, and no checkpoint is known to be sound. {describe(signs)} "
            f"{remedy(latest.state['notes']['tuning']['optim.lr'])} To export one all the same, give --step N. {steps}"
        )
    if must_be_best:
        collapse = f"The last has collapsed, and the last sound one is of step {history.last_sound}. " if signs else ""
        raise UserError(
            f"No sound checkpoint of {run} was validated, so none is known to be the best. {collapse}{steps}"
        )
    if signs and history.last_sound:
        say(f"The run has collapsed. {describe(signs)} Its last sound checkpoint is of step {history.last_sound}.")
        return open_checkpoint(run / CHECKPOINTS / checkpoint_at(history.last_sound))
    return latest


def _prepare(checkpoint: Checkpoint, config: Json, name: str | None, trust_code: bool, world: World) -> Exporter:
    """Opens the run's starting model, and checks that it, its tokenizer and the LoRA settings are unchanged."""
    identity = checkpoint.state["run"]
    name = name or format1.saved_model_name(checkpoint, config)
    open_start = partial(_open_starting_model, name, format1.saved_implementation(checkpoint, "model"), trust_code)
    download(world, lambda: open_start().weight_files)
    lora = LoraSettings(**config.get("lora", {}))
    with world.fail_together():
        model = prepare_for_lora(open_start(), lora, False)
    hash_weights(model, world)
    model = model.as_resumed(identity["model"])
    if model.digest() != identity["model"]:
        raise UserError(f"{name} is not the model that the run started from, or has changed since. {_IF_MOVED}")

    start = format1.saved_start(checkpoint, model, config, world)
    if start["tokenizer"] != model.tokenizer_digest:
        raise UserError(
            f"The vocabulary or chat template of {name} has changed since the run was trained, and the export would "
            "get the new one. Put the original tokenizer back, or name a copy of the original model with --model."
        )

    model = model.with_recorded_parameters(start["trained"])
    adapter = starting_adapter(model, lora, cast(int, identity["seed"]))
    # The checkpoint's summary has been through JSON, which turns tuples into lists.
    summary = json.loads(json.dumps(adapter.adapter.summary())) if adapter else None
    if summary != identity.get("adapter"):
        raise UserError(f"The lora settings in {CONFIG} are not those of the checkpoint: {identity.get('adapter')}.")
    return Exporter(checkpoint, model, adapter, model.metadata_files(start["chat_template"], start["stop_ids"]), world)


def _open_starting_model(name: str, implementation: str, trust_code: bool) -> ModelSource:
    try:
        model, _ = open_model(name, implementation, trust_code)
    except UserError as error:
        cause = str(error).replace("model.trust_remote_code=true", "--trust-remote-code")
        message = f"The export needs the run's starting model. {cause}"
        if not Path(name).expanduser().is_dir():
            message += f" {_IF_MOVED}"
        raise UserError(message) from error
    return model
