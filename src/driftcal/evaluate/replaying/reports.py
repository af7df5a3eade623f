"""Outcomes that wait for their time to come."""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints

Reports = NDArray[np.void]


class ReportQueue:
    """Keeps a sorted run for each addition, and merges only what falls due."""

    def __init__(self) -> None:
        self._runs: list[Reports] = []

    def add(
        self, times: Floats, deadlines: Floats, rows: Ints, ids: NDArray[Any], outcomes: Floats
    ) -> None:
        """Queue some outcomes, with their forecasts' deadlines, rows and ids."""
        columns = times, deadlines, rows, ids, outcomes
        reports, order = np.empty(times.size, _dtype(ids.dtype)), order_of(times)
        for name, column in zip(reports.dtype.names or (), columns, strict=True):
            reports[name] = column[order]
        self._runs += [reports] * bool(times.size)

    def take_before(self, time: float) -> Reports:
        """Remove those timed before `time`, and return them in order."""
        due, later = [], []
        for run in self._runs:
            n_due = bisect_left(run["time"], time)
            due += [run[:n_due]] * bool(n_due)
            rest = run[n_due:]
            if rest.size:  # A few slow outcomes must not keep their whole run in memory.
                later.append(rest.copy() if 2 * rest.size < len(rest.base) else rest)  # type: ignore[arg-type]
        self._runs = later
        return _in_order(_joined(due))


class DueReports:
    """Those that come during the rows in play, to be handed over a batch at a time."""

    def __init__(self) -> None:
        self._soon = _joined([])
        self._times = np.empty(0)  # Contiguous, for searching.

    def add(self, reports: Reports) -> None:
        """Add some that are in order among themselves."""
        is_mixed = self._soon.size and reports.size and reports["time"][0] < self._times[-1]
        joined = _joined([run for run in (self._soon, reports) if run.size])
        self._soon = _in_order(joined) if is_mixed else joined
        self._times = self._soon["time"].copy()

    def take_before(self, time: float) -> Reports:
        """Remove those timed before `time`, and return them in order."""
        n_due = self._times.searchsorted(time)
        due, self._soon, self._times = self._soon[:n_due], self._soon[n_due:], self._times[n_due:]
        return due

    def has_deadline_before(self, time: float, margin: float) -> bool:
        """Whether a window would close by `time` on an outcome that comes before it."""
        return bool(
            (self._soon[: self._times.searchsorted(time)]["deadline"] < time + margin).any()
        )


def _in_order(reports: Reports) -> Reports:
    return reports.take(order_of(reports["time"]))


def order_of(times: Floats) -> Ints:
    """A stable argsort. NumPy's own is slower, since only its unstable sorts are vectorised."""
    ranks = np.unique(times, return_inverse=True)[1]
    return np.sort(ranks << 32 | np.arange(times.size)) & (2**32 - 1)


def _joined(runs: list[Reports]) -> Reports:
    """As bytes where it can, since NumPy joins records a field at a time."""
    if not runs:
        return np.empty(0, _dtype(np.int64))
    kind = runs[0].dtype
    if kind.hasobject or any(run.dtype != kind for run in runs):
        return np.concatenate(runs)
    return np.concatenate([run.view(np.uint8) for run in runs]).view(kind)


def _dtype(ids: Any) -> np.dtype[np.void]:
    return np.dtype(
        [("time", "f8"), ("deadline", "f8"), ("row", "i8"), ("id", ids), ("outcome", "f8")]
    )
