"""Sums over bins of forecasts: a table with one line a bin, and three named columns."""

import numpy as np

from driftcal.core import checks
from driftcal.core.jit import formula, loop_kernel
from driftcal.core.mathematics import bucket_of, weight_at
from driftcal.core.types import Floats
from driftcal.metrics.rows import Rows

WEIGHT, OBSERVED, EXPECTED = range(3)
"""The columns: the sums of w, w·outcome and w·forecast."""

DEFAULT_BINS = 20
MAX_BINS = 1_000_000


def empty_bins(n_bins: int) -> Floats:
    """A table of `n_bins` lines that holds no rows."""
    return np.zeros((checks.check_count(n_bins, "n_bins", 1, MAX_BINS), 3))


@formula
def add_to_bin(table: Floats, line: int, outcome: float, forecast: float, weight: float) -> None:
    """Add one row to a line of the table."""
    table[line, WEIGHT] += weight
    table[line, OBSERVED] += weight * outcome
    table[line, EXPECTED] += weight * forecast


@loop_kernel
def _add_evenly(table: Floats, outcomes: Floats, forecasts: Floats, weights: Floats) -> None:
    for row in range(outcomes.size):
        line = bucket_of(forecasts[row], len(table))
        add_to_bin(table, line, outcomes[row], forecasts[row], weight_at(weights, row))


def even_bins(rows: Rows, n_bins: int) -> Floats:
    """Binary rows summed over equal parts of [0, 1]."""
    table = empty_bins(n_bins)
    _add_evenly(table, *rows)
    return table


def mean_gap(table: Floats) -> float:
    """The ECE of a table: Σ |observed - expected| / Σ weight."""
    gaps = np.abs(table[:, OBSERVED] - table[:, EXPECTED])
    return float(gaps.sum() / table[:, WEIGHT].sum())
