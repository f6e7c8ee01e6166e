"""Builds the report's tables. Each ranks the runs that have the same validation pairs, from best to worst."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nemo_mwpo.methods import PairScores
from nemo_mwpo.report.flags import CollapseFlag, collapse_flags
from nemo_mwpo.report.intervals import KEYS, REFERENCE_METRICS, Estimate, differences, estimates, values_per_pair
from nemo_mwpo.report.learning import Learning, measure_learning
from nemo_mwpo.report.reading.groups import SeedGroup
from nemo_mwpo.report.reading.run import Run
from nemo_mwpo.runs.samples import Reply


@dataclass(frozen=True, eq=False)
class ReportRow(SeedGroup):
    """One configuration's runs, best seed first, with their metrics by title."""

    flags: dict[Run, list[CollapseFlag]]  # only for the runs that have any
    estimates: dict[str, Estimate]
    from_start: dict[str, Estimate]  # the differences from the starting model
    from_first: dict[str, Estimate]  # the differences from `Ranking.first`
    learning: Learning | None

    @property
    def replies(self) -> list[Reply]:
        """The sample replies of all its seeds, each at the step shown."""
        return [reply for run in self.runs for reply in run.replies.get(run.reply_step, [])]

    @property
    def has_collapsed(self) -> bool:
        """Whether any of its seeds has collapsed at the step shown."""
        return any(run.has_collapsed for run in self.runs)

    def sort_value(self, metric: str) -> float:
        """Returns the metric's value, rounded so that the order of a sum cannot break a tie."""
        return round(self.estimates[metric].value, 9)


@dataclass(frozen=True, eq=False)
class StartingModel:
    """A model from which runs began, which the table shows as their baseline."""

    name: str
    is_reference: bool  # whether it is the reference of `evaluate`
    scores: list[PairScores]  # for each seed of its first row
    estimates: dict[str, Estimate]
    replies: list[Reply]
    rows: list[ReportRow]  # those that began from it


@dataclass(frozen=True)
class Ranking:
    """The table for one validation set."""

    metric: str  # the title of the one that orders the rows
    rows: list[ReportRow]  # the best first, and those that have collapsed last
    first: ReportRow  # the first that the user named
    starts: list[StartingModel]
    lead: Estimate | None  # the best row's difference from the next
    prompts: int  # how many distinct ones the pairs have

    @property
    def pairs(self) -> int:
        return len(self.rows[0].runs[0].pairs["row"])


@dataclass(frozen=True)
class Report:
    """Everything that the report shows."""

    rankings: list[Ranking]  # one for each validation set
    unranked: list[ReportRow]  # the rows without scores
    at_last: bool  # whether each run is at its last validation, instead of its best
    sweep_size: int  # how many runs the sweeps have in all
    not_begun: list[Path]  # the folders of those that have not begun

    @property
    def is_unfinished(self) -> bool:
        return bool(self.not_begun) or any(run.state.is_unfinished for row in self.rows for run in row.runs)

    @property
    def rows(self) -> list[ReportRow]:
        return [*(row for ranking in self.rankings for row in ranking.rows), *self.unranked]


def make_report(groups: Sequence[SeedGroup], at_last: bool = False, sweep_folders: Sequence[Path] = ()) -> Report:
    """Ranks the groups. ``sweep_folders`` are those of all the sweeps' runs, whether they have begun or not."""
    by_validation_set: dict[bytes, list[SeedGroup]] = {}
    for group in groups:
        by_validation_set.setdefault(group.runs[0].validation_key, []).append(group)
    without_scores = by_validation_set.pop(b"", [])
    unranked = [_make_row(group, [], None, np.empty(0, int)) for group in without_scores]
    rankings = [_rank(comparable) for comparable in by_validation_set.values()]
    begun = {run.folder.resolve() for group in groups for run in group.runs}
    not_begun = [folder for folder in sweep_folders if folder.resolve() not in begun]
    return Report(rankings, unranked, at_last, len(sweep_folders), not_begun)


def _rank(groups: Sequence[SeedGroup]) -> Ranking:
    """Ranks groups that have the same validation pairs."""
    metric = _common_metric(groups)
    # An earlier release's folder knows only which pairs share a row, so the run with the fewest prompts knows best.
    prompt_ids = min((run.prompt_ids for group in groups for run in group.runs), key=np.max)
    first = _make_row(groups[0], [], metric, prompt_ids)
    rows = [first, *(_make_row(group, groups[0].scores, metric, prompt_ids) for group in groups[1:])]
    # Among the rows that have collapsed, those with a seed that has not come first.
    rows.sort(key=lambda row: (row.has_collapsed, row.runs[0].has_collapsed, -row.sort_value(metric)))
    lead = differences(rows[0].scores, rows[1].scores, prompt_ids).get(metric) if len(rows) > 1 else None
    return Ranking(metric, rows, first, _starting_models(rows, prompt_ids), lead, int(prompt_ids.max()) + 1)


def _common_metric(groups: Sequence[SeedGroup]) -> str:
    """Returns the title of the metric to rank by.

    It is the runs' own ``train.best_metric`` if they share it and it means the same in all, which a loss never does.
    Otherwise it is agreement, the reward accuracy for unpaired feedback, or SFT's log-probability per token.
    """
    runs = [group.runs[0] for group in groups]
    comparable = [differences(group.scores, groups[0].scores) for group in groups]
    own = [name for name, key in KEYS.items() if name != "agreement" and all(run.best_metric == key for run in runs)]
    all_average = all(run.method_settings.get("average_log_probs") for run in runs)
    agreement = "agreement per token" if all_average else "agreement"
    choices = (*own, agreement, "reward accuracy", "chosen log-probability per token")
    return next(name for name in choices if all(name in names for names in comparable))


def _make_row(
    group: SeedGroup, first_scores: Sequence[PairScores], metric: str | None, prompt_ids: np.ndarray
) -> ReportRow:
    """Computes a group's row. ``first_scores`` is empty for the first row, and ``metric`` None for an unranked one."""
    flags = {run: collapse_flags(run) for run in group.runs}
    runs = group.runs
    if metric:
        means = dict(zip(runs, np.nanmean(values_per_pair(group.scores)[metric], axis=1), strict=True))
        runs = sorted(runs, key=lambda run: (run.has_collapsed, -means[run]))
    return ReportRow(
        name=group.name,
        runs=runs,
        flags={run: found for run, found in flags.items() if found},
        estimates=estimates(group.scores, prompt_ids),
        from_start=differences(group.scores, _start_scores(group.runs), prompt_ids),
        from_first=differences(group.scores, first_scores, prompt_ids),
        learning=measure_learning(runs, prompt_ids),
    )


def _start_scores(runs: Sequence[Run]) -> list[PairScores]:
    return [run.start_scores for run in runs if run.start_scores is not None]


def _starting_models(rows: Sequence[ReportRow], prompt_ids: np.ndarray) -> list[StartingModel]:
    """Returns the rows' distinct starting models. Two count as the same if they score the pairs alike."""
    starts: list[StartingModel] = []
    for row in rows:
        scores, run = _start_scores(row.runs), row.runs[0]
        if not scores:
            continue
        chosen = scores[0].policy_chosen
        start = next((known for known in starts if known.scores[0].policy_chosen.allclose(chosen, rtol=1e-4)), None)
        if start is None:
            # The runs that began from it may have different references.
            metrics = estimates(scores, prompt_ids)
            metrics = {name: value for name, value in metrics.items() if name not in REFERENCE_METRICS}
            start = StartingModel(run.starting_model_name, run.is_evaluation, scores, metrics, replies=[], rows=[])
            starts.append(start)
        start.rows.append(row)
        if not start.replies:
            start.replies.extend(run.replies.get(0, []))
    return starts
