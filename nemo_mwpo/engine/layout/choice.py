"""Sets up the layout search from a job's settings, models and data, and chooses the best layout."""

from collections.abc import Iterator, Mapping

from nemo_mwpo.config.overrides import as_typed
from nemo_mwpo.config.settings import Settings
from nemo_mwpo.console import say
from nemo_mwpo.data.batches.order import held_out_batches
from nemo_mwpo.data.tokens.pairs import PairSet
from nemo_mwpo.engine.inputs import Inputs
from nemo_mwpo.engine.layout.advice import why_nothing_fits
from nemo_mwpo.engine.layout.estimates.memory import gib
from nemo_mwpo.engine.layout.estimates.setup import Machine, Training
from nemo_mwpo.engine.layout.estimates.workload import AssumedWorkload, MeasuredWorkload, Workload
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.notices import notices
from nemo_mwpo.engine.layout.search import LayoutSearch
from nemo_mwpo.engine.layout.sizes import size_of
from nemo_mwpo.errors import UserError
from nemo_mwpo.models.source import ModelSource

_ASSUMED_LENGTH = 2048


def layout_search(
    settings: Settings,
    machine: Machine,
    model: ModelSource,
    reference: ModelSource | None,
    data: Mapping[str, PairSet],
    trains: bool,
) -> LayoutSearch:
    """Returns the layout search. Without data, it assumes a sequence length."""
    size = size_of(model, settings.lora.targets)
    pairs = data.get("train" if trains else "validation")
    workload: Workload
    if not pairs:
        workload = AssumedWorkload.of(settings.data.max_length or min(model.positions, _ASSUMED_LENGTH), settings)
    elif trains:
        workload = MeasuredWorkload(pairs, settings.batches(pairs), size)
    else:
        batches = held_out_batches(pairs, settings.train.global_batch_size)
        workload = MeasuredWorkload(pairs, batches, size)
    training = Training(settings.lora.rank, bool(settings.make_method().needs.moving_reference)) if trains else None
    reference_size = size_of(reference) if reference and reference is not model else None
    return LayoutSearch(settings, machine, size, reference_size, training, workload)


def choose_layout(settings: Settings, machine: Machine, inputs: Inputs, trains: bool) -> Layout:
    search = layout_search(settings, machine, inputs.model, inputs.reference, inputs.data, trains)
    layout = search.best()
    if layout is None:
        raise UserError(why_nothing_fits(search))
    say(f"Layout: {as_arguments(layout.keys())}")
    for line in describe_layout(search, layout):
        say(line)
    return layout


def describe_layout(search: LayoutSearch, layout: Layout) -> Iterator[str]:
    """Yields lines with the layout's estimates, and with what makes it waste devices."""
    machine = search.machine
    yield f"Estimated memory per rank, of {gib(machine.memory)}: {layout.memory}, at {layout.longest:,} tokens"
    if search.training and machine.rates.is_known:
        yield f"Estimated time of a step: {layout.step}"
    yield from notices(search, layout)


def as_arguments(keys: Mapping[str, object]) -> str:
    """Formats settings as command-line overrides."""
    return " ".join(f"{key}={as_typed(value)}" for key, value in keys.items())
