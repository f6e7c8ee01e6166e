"""``nemo-mwpo doctor``: tests this machine's kernels, collectives and training step against plain computations."""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import torch

from nemo_mwpo.cluster.environment import use_backend_for_ranks
from nemo_mwpo.cluster.launch import start_local_ranks
from nemo_mwpo.cluster.world import World
from nemo_mwpo.config.compose import keys_of, parser_for, read_settings
from nemo_mwpo.config.overrides import key_of
from nemo_mwpo.console import say
from nemo_mwpo.doctor import numerics, step
from nemo_mwpo.errors import UserError
from nemo_mwpo.versions import versions

_COLLECTIVE_TIMEOUT_SECONDS = 120


def main(arguments: list[str]) -> None:
    parser = parser_for("doctor", "Test this machine against the plain computation, or all nodes of a launcher's job.")
    overrides = parser.parse_args(arguments).overrides
    settings = read_settings(overrides)
    unknown = {key_of(text) for text in overrides} - keys_of("doctor").keys()
    if unknown:
        raise UserError(f"doctor has no setting {min(unknown)}. It takes backend and devices.")
    backend = use_backend_for_ranks(settings.backend, splits_layers=True)
    start_local_ranks(settings.devices, backend.device_count())
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")

    say(f"Versions: {', '.join(f'{package} {version}' for package, version in versions().items())}")
    # Each check returns its error, and stands beside the largest error that passes.
    checks: dict[str, tuple[Callable[[], float], float]] = {
        "attention, float32": (partial(numerics.attention, torch.float32), 1e-5),
        "attention, bf16": (partial(numerics.attention, torch.bfloat16), 2e-2),
        "output head, float32": (partial(numerics.output_head, torch.float32), 1e-5),
        "output head, bf16": (partial(numerics.output_head, torch.bfloat16), 2e-2),
        f"collectives, {backend.collectives}": (numerics.collectives, 0),
        f"training step, {step.trainer_command()}": (step.training_step, 1e-4),
    }
    # The training step runs in a child, whose progress the watchdog cannot see. It has a limit of its own.
    with World.start(backend, _COLLECTIVE_TIMEOUT_SECONDS, ends_stuck=False) as world:
        say(f"Backend: {backend.name}. Ranks: {world.size}")
        passed = [
            _print_result(name, world.gather(_run_check(check)), limit) for name, (check, limit) in checks.items()
        ]
    sys.exit(0 if all(passed) else 1)


def _run_check(check: Callable[[], float]) -> float | str:
    """Returns the check's numerical error, or the text of the exception that it raised."""
    try:
        return check()
    except Exception as error:  # Whatever a broken device raises is the finding.
        return f"{type(error).__name__}: {error}"


def _print_result(name: str, outcomes: list[float | str], limit: float) -> bool:
    """Prints whether a check passed on every rank, and returns that. ``outcomes`` are by rank, and a NaN fails."""
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str) or not outcome <= limit:
            cause = outcome if isinstance(outcome, str) else f"the error is {outcome:.1e}, and the limit {limit:g}"
            say(f"FAIL  {name:26}on rank {rank}: {cause}")
            return False
    say(f"pass  {name:26}error {max(map(float, outcomes)):.1e}")
    return True
