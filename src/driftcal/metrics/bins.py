"""Sums over bins of forecasts: a table with one line a bin, and three named columns."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.mathematics import bucket_of, weight_at
from driftcal.core.types import Floats
from driftcal.metrics.rows import Rows

WEIGHT, OBSERVED, EXPECTED = range(3)
"""The columns: the sums of w, w·outcome and w·forecast."""

Binning = Callable[[Rows], Floats]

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


@loop_kernel
def _add_between(
    table: Floats, edges: Floats, outcomes: Floats, forecasts: Floats, weights: Floats
) -> None:
    """Add rows to the bins that `edges` divide, by a binary search with no branch to mispredict."""
    for row in range(outcomes.size):
        line, span = 0, len(table)
        while span > 1:
            half = span // 2
            line += half * (edges[line + half - 1] <= forecasts[row])
            span -= half
        add_to_bin(table, line, outcomes[row], forecasts[row], weight_at(weights, row))


def bins_between(rows: Rows, inner_edges: Floats) -> Floats:
    """Binary rows summed below, between and above some edges. A forecast on one goes above it."""
    table = np.zeros((inner_edges.size + 1, 3))
    _add_between(table, inner_edges, *rows)
    return table


def choose_bins(n_bins: int, bins: ArrayLike | None) -> Binning:
    """Equal bins, or the caller's own edges as `numpy.histogram` reads them."""
    if bins is None:
        return partial(even_bins, n_bins=n_bins)
    edges = checks.as_floats(bins, "bins", "edges must be numbers")
    if edges.ndim != 1 or not 2 <= edges.size <= MAX_BINS + 1 or not (np.diff(edges) > 0).all():
        raise ValueError("bins must be two or more increasing edges; for a count, pass n_bins")

    def binning(rows: Rows) -> Floats:
        outside = (rows.forecasts < edges[0]) | (rows.forecasts > edges[-1])
        outside &= rows.weights > 0 if rows.weights.size else True
        if outside.any():
            advice = f"bins run only from {edges[0]:g} to {edges[-1]:g}"
            checks.refuse("y_pred", rows.forecasts, int(outside.argmax()), advice)
        return bins_between(rows, edges[1:-1].copy())

    return binning


def effective_sizes(table: Floats, binning: Binning, rows: Rows, sampling: Floats) -> Floats:
    """How many unsampled rows would fix each bin's rate as well: weight / design effect."""
    weight, observed, _ = table.T
    if not sampling.size:
        return np.asarray(weight)
    noise, positives_noise, _ = binning(rows._replace(weights=rows.weights * sampling)).T
    with np.errstate(invalid="ignore", divide="ignore"):
        rate = observed / weight
        variance = (1 - rate) ** 2 * positives_noise + rate**2 * (noise - positives_noise)
        effective = np.where(variance > 0, rate * (1 - rate) / variance, 1 / noise) * weight**2
    return np.where(weight > 0, effective, 0.0)


def mean_gap(table: Floats) -> float:
    """The ECE of a table: Σ |observed - expected| / Σ weight."""
    gaps = np.abs(table[:, OBSERVED] - table[:, EXPECTED])
    return float(gaps.sum() / table[:, WEIGHT].sum())
