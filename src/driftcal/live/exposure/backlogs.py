"""Reports that come in a batch after a pause, as from a daily file or the end of a stall.

Such a report's delay is censored: it was ready at some time in the pause. Its delay is imputed
from the distribution of delays within that interval, so a feed in files looks like a steady one as
of its latest file. The distribution itself comes from Turnbull's EM algorithm for intervals.
"""

from typing import NamedTuple

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.ledger import GOLDEN_RATIO
from driftcal.live.table import Records

BATCH = 4  # Reports in one period, after an empty one.
ITERATIONS = 40


class Arrivals(NamedTuple):
    """When the last report came; the rows whose reports were batched; and their pauses' starts."""

    last: int
    batched: Ints
    paused: Ints


def arrivals_of(rows: Records, reported: Ints, period: int, now: int) -> Arrivals:
    """For the rows of a sample that have a report."""
    origin = int(rows[0]["period"]) * period
    times = rows["time"][reported] + np.rint(rows["delay"][reported] * np.float64(1e6)).astype(
        np.int64
    )
    # Files come at round times, and rounded delays must not split one between two periods.
    periods = (times.clip(None, now) - origin + period // 64) // period
    counts, latest = np.bincount(periods), np.full(periods.max(initial=0) + 1, origin - 1)
    np.maximum.at(latest, periods, times)
    before = np.maximum.accumulate(latest)
    is_batch = np.append(False, (counts[1:] >= BATCH) & (counts[:-1] == 0))
    batched = np.flatnonzero(is_batch[periods])
    return Arrivals(min(int(before[-1]), now), reported[batched], before[periods[batched] - 1])


def without_late_start(rows: Records, arrivals: Arrivals, period: int) -> Arrivals:
    """Impute nothing for a first batch, unless later ones are like it: it identifies no delays."""
    (last, batched, paused), pauses = arrivals, _pauses(rows, arrivals)
    is_kept = paused >= rows[0]["period"] * period
    is_kept |= pauses <= 2 * pauses[is_kept].max(initial=0)
    return Arrivals(last, batched[is_kept], paused[is_kept])


def blur_of(rows: Records, reported: Ints, arrivals: Arrivals) -> float:
    """The mean share of a report's delay that it may have spent waiting for its batch."""
    shares = _pauses(rows, arrivals) / (1e6 * rows["delay"][arrivals.batched].astype(float) + 1)
    return float(shares.clip(0, 1).sum()) / max(reported.size, 1)


def _pauses(rows: Records, arrivals: Arrivals) -> Floats:
    own = arrivals.batched
    pauses: Floats = rows["time"][own] + 1e6 * rows["delay"][own].astype(float) - arrivals.paused
    return pauses


def _intervals(rows: Records, arrivals: Arrivals, edges: Floats) -> tuple[Ints, Ints]:
    """The first and the last bin that each batched report's delay may be in."""
    own = rows.take(arrivals.batched)
    last = edges.searchsorted(np.minimum(own["delay"].astype(float) / own["window"], 1))
    seconds = ((arrivals.paused - own["time"]) / 1e6).clip(0).astype(np.float32)
    shortest = seconds.astype(float) / own["window"]
    return np.minimum(edges.searchsorted(shortest, "right"), last), last


def distribution_of(rows: Records, reported: Ints, arrivals: Arrivals, edges: Floats) -> Floats:
    """The share of the reports whose true delays are within each edge."""
    first, last = _intervals(rows, arrivals, edges)
    delays = np.minimum(rows["delay"][reported].astype(float) / rows["window"][reported], 1)
    counts = np.bincount(edges.searchsorted(delays), minlength=edges.size).astype(float)
    is_wide = first < last
    exact = counts - np.bincount(last[is_wide], minlength=edges.size)
    keys, weights = np.unique(first[is_wide] * edges.size + last[is_wide], return_counts=True)
    bins = np.arange(edges.size)
    firsts, lasts = np.divmod(keys[:, None], edges.size)
    within = ((bins >= firsts) & (bins <= lasts)).astype(float)
    counts += 1e-3
    for _ in range(ITERATIONS if keys.size else 0):
        counts = exact + 1e-3 + counts * (weights / (within @ counts) @ within)
    shares: Floats = counts.cumsum() / counts.sum()
    return shares


def with_imputed_delays(
    rows: Records, arrivals: Arrivals, edges: Floats, shares: Floats
) -> Records:
    """The same rows, with the delays that batched reports might have had."""
    first, last = _intervals(rows, arrivals, edges)
    if not (wide := np.flatnonzero(first < last)).size:
        return rows
    own, first, last, rows = arrivals.batched[wide], first[wide], last[wide], rows.copy()
    below = shares[first - 1]
    draws = below + (shares[last] - below) * (own * GOLDEN_RATIO % 1)
    bins = shares.searchsorted(draws).clip(first, last)
    # Just under the edge, so that rounding cannot move it to the next bin.
    drawn = edges[bins] * rows["window"][own] * (1 - 2e-7)
    rows["delay"][own] = np.minimum(drawn, rows["delay"][own])
    return rows
