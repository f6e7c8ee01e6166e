"""Tells the user what makes the chosen layout waste devices: ranks without pairs, and a few very long rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nemo_mwpo.engine.layout.estimates.workload import MeasuredWorkload
from nemo_mwpo.engine.layout.layout import Layout
from nemo_mwpo.engine.layout.search import LayoutSearch

_OUTLIER = 2  # times the length that 99% of the rows stay within
_MIN_LOSS = 1.1  # The factor by which outliers must slow the other steps down, to be worth a notice


def notices(search: LayoutSearch, layout: Layout) -> Iterator[str]:
    setup, pairs = layout.setup, search.settings.train.global_batch_size
    if setup.batches.idle:
        replicas = setup.replicas // layout.split.context
        idle = setup.batches.idle * setup.machine.ranks // replicas
        yield (
            f"{idle:,} of the {setup.machine.ranks:,} devices get no pair in a usual step, with "
            f"train.global_batch_size={pairs} and {replicas:,} data-parallel ranks. Use fewer devices, or larger steps."
        )
    if notice := long_rows_notice(search, layout):
        yield notice


def long_rows_notice(search: LayoutSearch, layout: Layout | None) -> str | None:
    """Names the longest row, if it and a few like it alone decide the layout, or make the job fit in none."""
    workload = search.workload
    if not isinstance(workload, MeasuredWorkload):
        return None
    lengths = workload.pairs.sequence_lengths
    used = np.unique(np.concatenate(workload.batches))
    is_long = lengths > _OUTLIER * np.quantile(lengths[used], 0.99, method="lower")
    long_rows = used[is_long[used]]
    if not len(long_rows):
        return None
    batches = [kept for batch in workload.batches if len(kept := batch[~is_long[batch]])]
    others = replace(search, workload=MeasuredWorkload(workload.pairs, batches, search.model))
    best = others.best()
    if best is None:
        return None
    effect = "the job would fit"
    if layout:
        forced = replace(others, settings=layout.applied_to(search.settings)).best()
        if forced is None or forced.step.total < _MIN_LOSS * best.step.total:
            return None
        effect = f"another layout would be an estimated {forced.step.total / best.step.total:.1f} times as fast"
    longest = int(long_rows[lengths[long_rows].argmax()])
    more = f" and {len(long_rows) - 1:,} more above {others.workload.length:,}" if len(long_rows) > 1 else ""
    return (
        f"The layout is decided by {workload.pairs.place(longest)}, which has {lengths[longest]:,} tokens{more}. "
        f"With data.max_length={others.workload.length}, {effect}."
    )
