"""Choosing, among the places that are off, those that explain the rest.

An error in one cell shows in its parents, its children, the cells that overlap it and the other
classes. So the likeliest is taken first, a sample of recent forecasts is corrected for it, and each
of the others is named only if that leaves much of its own error.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from driftcal.core.types import Floats
from driftcal.live.monitor.runs import FORECASTS, log_odds
from driftcal.live.monitor.sources import Sources

MAX_NAMED = 50

_SAMPLE, _FEWEST = 2048, 4
_EXPLAINED = 0.6  # The share of an error that others must account for.
_NOISE = 3.0  # Standard errors.


class Suspect(NamedTuple):
    """A raised run."""

    where: dict[str, str]
    k: int
    serial: int  # Of its version, or -1.
    cell: int  # Or 0.
    half: int  # -1 for the lower forecasts, 1 for the higher, or 0.
    error: float  # In log-odds.
    doubt: float  # The standard error of that.
    since: float


class Sample:
    """Some recent forecasts, and who they belong to."""

    def __init__(self, sources: Sources, about: int) -> None:
        ledger, self._cells = sources.ledger, sources.cells
        rows, self._n_columns = ledger.spread(_SAMPLE), sources.columns
        self.facts = ledger.rows[rows]
        self._found = sources.cells.find(
            ledger.context[rows], self.facts["version"].astype(np.int64)
        )
        given = ledger.served[rows] if about == FORECASTS else sources.raw_of(rows)
        given = np.column_stack([1 - given, given]) if sources.columns == 1 else given
        self.given: Floats = given.clip(1e-12, 1 - 1e-12)
        self.corrected = self.given.copy()

    def members(self, suspect: Suspect) -> NDArray[np.intp]:
        """A suspect's rows."""
        if suspect.cell:
            is_own = self._found[:, self._cells.parts_of(suspect.cell)[0]] == suspect.cell
        elif suspect.half:
            q = self.given[:, suspect.k + (self._n_columns == 1)]
            is_own = suspect.half * (logit(q) - np.average(logit(q), weights=q * (1 - q))) > 0
        elif suspect.serial >= 0:
            is_own = self.facts["version"] == suspect.serial
        else:
            is_own = self.facts["earlier"] == 0
        return np.flatnonzero(is_own)

    def explained(self, rows: NDArray[np.intp], k: int) -> float:
        """How far the corrections so far have moved the log-odds of these rows' mean."""
        return _shift_between(self.given[rows, k], self.corrected[rows, k])

    def correct(self, rows: NDArray[np.intp], k: int, error: float) -> None:
        """Move these rows until their mean has that error."""
        given, corrected = self.given[rows, k], self.corrected.take(rows, axis=0)
        for _ in range(3):
            corrected[:, k] *= math.exp(error - _shift_between(given, corrected[:, k]))
            corrected /= corrected.sum(axis=1, keepdims=True)
        self.corrected[rows] = corrected


def _shift_between(before: Floats, after: Floats) -> float:
    return float(log_odds(after.sum(), after.size) - log_odds(before.sum(), before.size))


def choose(suspects: list[Suspect], sources: Sources, about: int) -> list[int]:
    """Which suspects to name. They are given likeliest first."""
    if len(suspects) < 2:
        return list(range(len(suspects)))
    sample, named = Sample(sources, about), list[int]()
    for i, suspect in enumerate(suspects):
        if suspect.half and any(suspects[j].half for j in named):
            continue
        rows, k = sample.members(suspect), suspect.k + (sources.columns == 1)
        since = rows[sample.facts["time"][rows] >= suspect.since]
        if rows.size >= _FEWEST:
            explained = sample.explained(since if since.size >= _FEWEST else rows, k)
        else:
            explained = sum(suspects[j].error for j in named if _is_akin(suspects[j], suspect))
        left = np.sign(suspect.error) * (suspect.error - explained)
        is_touched = explained / suspect.error > 0.1
        if is_touched and left < (1 - _EXPLAINED) * abs(suspect.error) + _NOISE * suspect.doubt:
            continue
        named.append(i)
        if len(named) == MAX_NAMED:
            break
        if rows.size:
            sample.correct(rows, k, suspect.error)
    return named


def _is_akin(one: Suspect, other: Suspect) -> bool:
    """Whether one holds the other."""
    mine, theirs = one.where.items(), other.where.items()
    return one.k == other.k and (mine <= theirs or theirs <= mine)
