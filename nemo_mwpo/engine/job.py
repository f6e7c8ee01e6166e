"""Starts a job of ``train`` or ``evaluate``: its ranks, output folder, inputs, layout and process groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.machinery import PathFinder

from nemo_mwpo.backends import current_backend
from nemo_mwpo.cluster import signals
from nemo_mwpo.cluster.environment import use_backend_for_ranks
from nemo_mwpo.cluster.launch import start_local_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.data.tokens.rules import TokenRules
from nemo_mwpo.engine.checkpoint import format1
from nemo_mwpo.engine.implementations import implementation_of
from nemo_mwpo.engine.input_loading import check_weights, fetch_inputs, fetch_weights, read_inputs
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.layout.checks import data_parallel_size
from nemo_mwpo.engine.layout.choice import choose_layout
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.machine import running_machine
from nemo_mwpo.engine.megatron_setup import require_library_versions, set_up_megatron
from nemo_mwpo.engine.weight_files import download
from nemo_mwpo.errors import UserError
from nemo_mwpo.hub_answers import keeping_hub_answers
from nemo_mwpo.models.source import ModelSource
from nemo_mwpo.revisions import pinned_commits, pinning
from nemo_mwpo.runs.folder import RunFolder
from nemo_mwpo.runs.records import Records
from nemo_mwpo.runs.resume.lock import lock
from nemo_mwpo.runs.resume.recorded import COMMITS, recorded_commits, resumed_config
from nemo_mwpo.runs.stopping import is_older, must_stop


@dataclass(frozen=True)
class Job:
    """One invocation of ``train`` or ``evaluate``. A run that is stopped and resumed takes several jobs."""

    settings: Settings
    world: World
    inputs: Inputs
    records: Records
    layout: Layout
    commits: dict[str, str] = field(default_factory=dict)  # of the models and data that came from the hub

    def must_stop(self) -> bool:
        """Whether any rank has had a signal to stop, or is out of time. This is a collective."""
        return must_stop(bool(signals.received()) or is_older(self.settings.train.time_limit))

    def describe(self, command: str) -> None:
        """Writes the job's settings, its method and the rows that were dropped to the output folder."""
        config = {"command": command, **asdict(self.settings)}
        if self.commits:
            config[COMMITS] = self.commits
        dropped = {split: pairs.dropped for split, pairs in self.inputs.data.items()}
        self.records.describe(config, self.settings.method["name"], self.inputs.method, dropped)


@contextmanager
def start_world(runs: Sequence[Settings]) -> Iterator[World]:
    """Starts the ranks for one run, or for all the runs of a sweep. A process that launches them never returns."""
    require_library_versions()
    first = runs[0]
    backend = use_backend_for_ranks(first.backend, all(map(_may_split_layers, runs)))
    if any(run.train.transformer_engine for run in runs) and not PathFinder.find_spec("transformer_engine"):
        raise UserError("train.transformer_engine=true needs Transformer Engine, which is not installed.")
    start_local_ranks(
        first.devices,
        backend.device_count(),
        lambda ranks: [data_parallel_size(run.parallel.split, ranks) for run in runs],
    )
    set_up_megatron()
    with World.start(backend, first.parallel.timeout_seconds) as world:
        yield world


def _may_split_layers(settings: Settings) -> bool:
    """Whether the layout, which is planned only once the devices are running, can have tensor or context ranks."""
    parallel = settings.parallel
    is_unsplit = parallel.tensor == 1 and parallel.context == 1
    return not (is_unsplit or parallel.asks_for_sharding or settings.model.implementation == "transformers")


@keeping_hub_answers()
def start_job(world: World, settings: Settings, data_settings: DataSettings, trains: bool) -> Job:
    """Does all that comes before loading weights. The job's settings have the layout that was chosen."""
    from nemo_mwpo.engine.parallel.groups import start_groups  # It imports Megatron, which `start_world` has set up.

    method = settings.make_method()
    current_backend().reset_peak_memory()
    say(f"Method: {settings.method['name']} ({method.describe() or 'no settings'})")
    folder = _lock_folder(settings, world)

    # A run that resumes keeps its truncation rule, its hub commits and its implementations.
    resumed = world.on_rank_zero(partial(resumed_config, folder.path, settings.train.restart)) if trains else {}
    implementations = world.on_rank_zero(partial(format1.saved_implementations, folder)) if resumed else {}
    default_truncation = format1.saved_truncation(resumed) if resumed else TokenRules.truncation
    truncation = data_settings.truncation or default_truncation
    data_settings = replace(data_settings, truncation=truncation)
    settings = replace(settings, data=replace(settings.data, truncation=truncation))
    with pinning(recorded_commits(resumed)):
        download(world, partial(fetch_inputs, settings, data_settings))
        with world.fail_together():
            inputs = read_inputs(settings, data_settings, method, implementations)
        commits = pinned_commits()
    for name, commit in commits.items():
        say(f"From the hub: {name}, at the commit {commit}")
    digests = world.gather([pairs.digest() for pairs in inputs.data.values()])
    if any(other != digests[0] for other in digests):
        raise UserError("The ranks have read different data. Give every node the same files and tokenizer.")

    machine = running_machine(settings, world)
    layout = world.on_rank_zero(partial(choose_layout, settings, machine, inputs, trains))
    settings = _with_layout(settings, layout)
    start_groups(settings.parallel)
    say(_describe_ranks(settings, world))
    if settings.parallel.split.shards > 1 and (advice := current_backend().sharding_advice()):
        say(advice)

    download(world, partial(fetch_weights, inputs))
    check_weights(inputs, world)
    inputs = _probed(inputs, settings, world)
    return Job(settings, world, inputs, Records(folder, world), layout, commits)


def _lock_folder(settings: Settings, world: World) -> RunFolder:
    """Locks the output folder against other jobs, and checks that every rank can see it."""
    assert settings.output_dir
    folder = RunFolder(settings.output_dir)
    world.on_rank_zero(partial(lock, folder.path))
    with world.fail_together():
        if not folder.path.is_dir():
            raise UserError(f"Rank {world.rank} cannot see {folder.path}. Put it on storage that all nodes share.")
    return folder


def _with_layout(settings: Settings, layout: Layout) -> Settings:
    """Returns ``settings`` with the planner's choice for whatever the user has left open."""
    settings, machine = layout.applied_to(settings), layout.setup.machine
    # A number of devices that an outside launcher chose is recorded only if it is also the default.
    if machine.devices == current_backend().device_count():
        settings = replace(settings, devices=machine.devices)
    return settings


def _describe_ranks(settings: Settings, world: World) -> str:
    split = settings.parallel.split
    text = (
        f"Backend: {current_backend().name}, {settings.train.precision}. Ranks: {world.size} = tensor {split.tensor} "
        f"× pipeline {split.pipeline} × context {split.context} × data {data_parallel_size(split, world.size)}"
    )
    if split.expert > 1:
        text += f", with the experts spread over {split.expert}"
    if split.shards > 1:
        text += f", with weights sharded over {split.shards}"
    return text


def _probed(inputs: Inputs, settings: Settings, world: World) -> Inputs:
    """Returns ``inputs`` with each model probed, if its implementation needs that."""
    tokens = settings.train.micro_batch_tokens or current_backend().micro_batches.usual
    longest = max(int(pairs.sequence_lengths.max()) for pairs in inputs.data.values())
    tokens = min(tokens, 2 * longest * settings.train.global_batch_size)

    def probe(role: str, source: ModelSource) -> ModelSource:
        implementation = implementation_of(source)
        source = implementation.probe(source, inputs.data.values(), tokens, world)
        for line in implementation.describe_probe(source):
            say(line)
        return source

    return inputs.with_models(probe)
