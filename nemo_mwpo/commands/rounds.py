"""``nemo-mwpo rounds``: goes from prompts and a reward to a better model, by generating, ranking and training."""

import math
from pathlib import Path

from nemo_mwpo.cluster.launch import started_nodes, started_ranks
from nemo_mwpo.config.compose import parser_for
from nemo_mwpo.config.overrides import documented_keys
from nemo_mwpo.console import say
from nemo_mwpo.errors import UserError
from nemo_mwpo.report.rounds import rounds_as_json, rounds_lines
from nemo_mwpo.rounds.loop import run_rounds
from nemo_mwpo.rounds.settings import NOT_TAKEN, PREFIX, RoundsSettings, read_rounds_settings
from nemo_mwpo.rounds.training import Paused

_DESCRIPTION = (
    "Sample replies, rank them by a reward and train on the pairs, for as long as the held-out reward rises. "
    "The same command resumes."
)


def main(arguments: list[str]) -> None:
    parser = parser_for("rounds", _DESCRIPTION, dict(documented_keys(RoundsSettings, PREFIX)), without=NOT_TAKEN)
    rounds, settings = read_rounds_settings(parser.parse_intermixed_args(arguments).overrides)
    if (started_nodes() or math.prod(started_ranks() or ())) > 1:
        raise UserError(
            "`rounds` uses the devices of one node, and starts their processes itself. Start it once, without a "
            "launcher. For several nodes, run `generate`, `rank` and `train` in turn."
        )
    try:
        record = run_rounds(rounds, settings)
    except Paused:
        say("Stopped in time. Run the same command to go on.")
    else:
        say("\n".join(["", *rounds_lines(rounds_as_json(record, Path(str(settings.output_dir))))]))
