"""A priority queue of the outcomes that a replay has yet to report."""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints

Reports = NDArray[np.void]


class ReportQueue:
    """Reports in order of time, and then of addition.

    Each addition is kept as a sorted run. `prepare` merges the part of those that falls due during
    the next step of the replay, from which each batch then takes a slice.
    """

    def __init__(self) -> None:
        self._runs: list[Reports] = []
        self._due = _joined([])
        self._times = np.empty(0)  # Of those that are due; contiguous, for searching.

    def add(
        self, times: Floats, deadlines: Floats, rows: Ints, ids: NDArray[Any], outcomes: Floats
    ) -> None:
        """Queue some outcomes, with their forecasts' deadlines, rows and ids."""
        columns = times, deadlines, rows, ids, outcomes
        reports, order = np.empty(times.size, _dtype(ids.dtype)), times.argsort(kind="stable")
        for name, column in zip(reports.dtype.names or (), columns, strict=True):
            reports[name] = column[order]
        self._runs.append(reports)

    def prepare(self, time: float) -> None:
        """Make the reports before `time` available to the other methods."""
        due, later = [self._due], []
        for run in self._runs:
            n_due = bisect_left(run["time"], time)
            due.append(run[:n_due])
            if (rest := run[n_due:]).size:  # A few slow outcomes must not keep their run in memory.
                later.append(rest.copy() if 2 * rest.size < len(rest.base) else rest)  # type: ignore[arg-type]
        joined, self._runs = _joined([run for run in due if run.size]), later
        self._due = joined.take(joined["time"].argsort(kind="stable"))
        self._times = self._due["time"].copy()

    def take_before(self, time: float) -> Reports:
        """Remove those timed before `time`, and return them in order."""
        n_due = self._times.searchsorted(time)
        due, self._due, self._times = self._due[:n_due], self._due[n_due:], self._times[n_due:]
        return due

    def has_deadline_before(self, time: float, margin: float) -> bool:
        """Whether a window would close by `time` on an outcome that comes before it."""
        deadlines = self._due["deadline"][: self._times.searchsorted(time)]
        return bool((deadlines < time + margin).any())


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
