"""Shows where a run gained and lost: by length, by data source, pair by pair, and in its sample replies."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nemo_mwpo.json_type import Json
from nemo_mwpo.report.intervals import values_per_pair
from nemo_mwpo.report.ranking import Ranking, ReportRow, StartingModel
from nemo_mwpo.report.reading.run import Run
from nemo_mwpo.runs.samples import Reply
from nemo_mwpo.runs.texts import own_parts

_Masks = dict[str, np.ndarray]  # for each subset's name, [pairs] booleans that say which validation pairs are in it
_WORST_PAIRS_SHOWN = 5
_REPLIES_SIDE_BY_SIDE = 4


@dataclass(frozen=True)
class Breakdown:
    """One metric's means on subsets of the validation pairs."""

    metric: str
    counts: dict[str, int]  # the pairs in each subset, by its name
    means: dict[ReportRow | StartingModel, list[float]]  # in the order of ``counts``


class ShownReply(NamedTuple):
    """A sample reply, and the model that generated it."""

    row: ReportRow | None  # None for the starting model
    step: int
    reply: Reply


def by_length(ranking: Ranking) -> Breakdown | None:
    """Splits the pairs by how much longer or shorter the chosen response is. Each sign is split again at its median."""
    pairs = ranking.rows[0].runs[0].pairs
    if not pairs["rejected_tokens"].all():
        return None
    extra_tokens = (pairs["chosen_tokens"] - pairs["rejected_tokens"]).astype(int)
    sizes = np.abs(extra_tokens)
    buckets = np.sign(extra_tokens)  # from −2 for much shorter to 2 for much longer
    for has_sign in (extra_tokens < 0, extra_tokens > 0):
        if has_sign.any():
            buckets[has_sign & (sizes > np.median(sizes[has_sign]))] *= 2
    masks = {}
    for bucket in np.unique(buckets):
        mask = buckets == bucket
        least, most = sizes[mask].min(), sizes[mask].max()
        span = f"{least}" if least == most else f"{least} to {most}"
        direction = "longer" if bucket > 0 else "shorter"
        masks[f"{span} {direction}" if bucket else "as long"] = mask
    return _breakdown(ranking, masks)


def by_source(ranking: Ranking) -> Breakdown | None:
    """Splits the pairs by the data source that they came from."""
    return _breakdown(ranking, _source_masks(ranking.rows[0].runs[0]))


def _source_masks(run: Run) -> _Masks:
    """Returns the pairs of each data source, or nothing if the folder does not show them."""
    # The pairs are in the order of their sources, and the validation's metrics count each source's.
    counts = {
        key.removeprefix("pairs/"): int(count or 0) for key, count in run.validation.items() if key.startswith("pairs/")
    }
    if sum(counts.values()) == len(run.pairs["row"]):
        names = np.repeat(list(counts), list(counts.values()))
        return {name: names == name for name, count in counts.items() if count}
    # Earlier releases have no such counts. The pairs' files will do, if each source is one file.
    files = dict.fromkeys(run.pairs["file"])
    sources = run.setting("data.validation") or run.setting("data.train")
    if not isinstance(sources, list) or len(sources) != len(files):
        return {}
    return {str(file): run.pairs["file"] == file for file in files}


def _breakdown(ranking: Ranking, masks: _Masks) -> Breakdown | None:
    """Returns each row's and starting model's mean on each subset, or None for one subset or unpaired rows."""
    if len(masks) < 2 or ranking.rows[0].scores[0].desirable is not None:
        return None
    metric = ranking.metric if ranking.metric.endswith("per token") else "agreement"
    if metric not in ranking.rows[0].estimates:
        metric = "chosen log-probability per token"
    rows: list[ReportRow | StartingModel] = [*ranking.starts, *ranking.rows]
    means = {}
    for row in rows:
        values = values_per_pair(row.scores)[metric]  # [seeds, pairs]
        means[row] = [float(values[:, mask].mean()) for mask in masks.values()]
    return Breakdown(metric, {name: int(mask.sum()) for name, mask in masks.items()}, means)


def worst_pairs(row: ReportRow) -> list[Json]:
    """Returns the pairs whose margin, averaged over the seeds, fell furthest below the starting model's."""
    run = next((run for run in row.runs if run.start_scores is not None), None)
    if run is None or "chosen log-probability" not in row.estimates:
        return []
    assert run.start_scores is not None
    metric = "absolute margin" if "absolute margin" in row.estimates else "chosen log-probability per token"
    before = values_per_pair([run.start_scores])[metric][0]  # [pairs]
    after = values_per_pair(row.scores)[metric].mean(axis=0)
    worst_first = np.argsort(after - before, kind="stable")
    indices = [index for index in worst_first[:_WORST_PAIRS_SHOWN] if after[index] < before[index]]
    texts = run.pair_texts(indices)
    prompts = own_parts([str(text.get("prompt", "")) for text in texts])
    return [
        {
            "prompt": prompt,
            "chosen": str(text.get("chosen") or ""),
            "rejected": str(text.get("rejected") or ""),
            "file": run.pairs["file"][index],
            "row": run.pairs["row"][index],
            "metric": metric,
            "before": before[index],
            "after": after[index],
        }
        for index, prompt, text in zip(indices, prompts, texts, strict=True)
    ]


def side_by_side(rows: list[ReportRow]) -> list[tuple[str, list[ShownReply]]]:
    """Returns each sample prompt with the replies of the starting model and of the best rows.

    If there is room, the best run's last replies follow.
    """
    rows = [row for row in rows if row.runs[0].reply_step in row.runs[0].replies]
    if not rows:
        return []
    best = rows[0].runs[0]
    columns: list[tuple[ReportRow | None, Run, int]] = [(None, best, 0)]
    columns += [(row, row.runs[0], row.runs[0].reply_step) for row in rows]
    last_step = max(best.replies)
    if last_step != best.reply_step:
        columns.append((rows[0], best, last_step))
    by_prompt: dict[str, list[ShownReply]] = {reply.prompt: [] for reply in best.replies[best.reply_step]}
    for row, run, step in columns[:_REPLIES_SIDE_BY_SIDE]:
        replies = {reply.prompt: reply for reply in run.replies.get(step, [])}
        for prompt, shown in by_prompt.items():
            if prompt in replies:
                shown.append(ShownReply(row, step, replies[prompt]))
    return list(zip(own_parts(list(by_prompt)), by_prompt.values(), strict=True))
