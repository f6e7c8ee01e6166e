"""Finds the tokens of a pack for which the last layer must compute more than keys and values."""

from dataclasses import dataclass

import numpy as np

from nemo_mwpo.backends import Segments
from nemo_mwpo.data.batches.packing import Pack


@dataclass(frozen=True)
class NeededRows:
    """The end of each attention segment, from its first scored token on. Nothing reads the prompt's last outputs."""

    rows: np.ndarray  # places in the pack, in order
    segments: Segments  # with only those queries, and all the pack's keys
    scored: np.ndarray  # `Pack.scored`, as places in `rows`


def needed_rows(pack: Pack, multiple: int) -> NeededRows:
    """Returns the needed rows, and as many more as make a positive multiple of ``multiple``, if the pack has them."""
    lengths = np.array(pack.query_lengths)
    ends = lengths.cumsum()
    first_scored = np.r_[pack.scored, ends[-1]][pack.scored.searchsorted(ends - lengths)]
    counts = np.maximum(0, ends - first_scored)

    missing = -counts.sum() % multiple if counts.any() else multiple
    spare = lengths - counts
    counts += np.clip(missing - (spare.cumsum() - spare), 0, spare)

    kept = np.flatnonzero(counts)
    rows = np.concatenate([np.arange(ends[number] - counts[number], ends[number]) for number in kept])
    key_rows = pack.segments().key_rows()
    keys = [key_rows[number] for number in kept]
    segments = Segments(counts[kept].tolist(), list(map(len, keys)), key_index=np.concatenate(keys))
    return NeededRows(rows, segments, rows.searchsorted(pack.scored))
