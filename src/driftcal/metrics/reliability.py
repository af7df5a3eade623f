"""The reliability curve: how often the event happened, at each level of forecast."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.mathematics import logit
from driftcal.core.types import Floats
from driftcal.metrics.bins import MAX_BINS, WEIGHT, bins_between, choose_bins, effective_sizes
from driftcal.metrics.intervals import wilson
from driftcal.metrics.rows import Rows, rows_to_score

Bins = Literal["log_odds", "even", "equal_count"]

_WIDEST_LOG_ODDS = 16.0  # One stray forecast of 1e-300 must not stretch every bin.


@dataclass(frozen=True, eq=False)
class ReliabilityCurve:
    """One point for each bin that holds any weight, in order of forecast."""

    forecast: Floats  # The mean forecast.
    observed: Floats  # The mean outcome.
    count: Floats  # The rows, or the sum of their weights.
    low: Floats  # The ends of Wilson's 95% interval for `observed`.
    high: Floats


def reliability_curve(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    n_bins: int = 10,
    bins: Bins | ArrayLike = "log_odds",
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> ReliabilityCurve:
    """Mean outcome against mean forecast, with counts and intervals.

    "log_odds" bins are equal in log-odds from the lowest forecast to the highest, which keeps rare
    events apart; forecasts of exactly 0 or 1 get bins of their own. "even" bins are equal parts of
    [0, 1]. "equal_count" bins hold equal weight, as far as tied forecasts allow. `bins` may also
    be a list of edges, which must cover every forecast. Log-odds bins stop at ±16.

    >>> curve = reliability_curve([1, 0], [0.4, 0.4])
    >>> curve.observed, curve.count, curve.low.round(3), curve.high.round(3)
    (array([0.5]), array([2.]), array([0.095]), array([0.905]))
    """
    n_bins = checks.check_count(n_bins, "n_bins", 1, MAX_BINS)
    rows, sampling = rows_to_score(y_true, y_pred, sample_weight, sampling_weight, ignore_index)
    if not isinstance(bins, str):
        binning = choose_bins(n_bins, bins)
    elif checks.check_choice(bins, "bins", get_args(Bins)) == "even":
        binning = choose_bins(n_bins, None)
    else:
        edges = (_log_odds_edges if bins == "log_odds" else _equal_count_edges)(rows, n_bins)
        binning = partial(bins_between, inner_edges=edges)
    table = binning(rows)
    used = table[:, WEIGHT] > 0
    count, observed, expected = table[used].T
    rate, effective = observed / count, effective_sizes(table, binning, rows, sampling)[used]
    return ReliabilityCurve(expected / count, rate, count, *wilson(rate, effective))


def _log_odds_edges(rows: Rows, n_bins: int) -> Floats:
    _, p, weights = rows
    inside = p[(p > 0) & (p < 1) & (weights > 0 if weights.size else True)]
    ends = [logit(inside.min()), logit(inside.max())] if inside.size else [0.0, 0.0]
    low, high = np.clip(ends, -_WIDEST_LOG_ODDS, _WIDEST_LOG_ODDS)
    between = 1 / (1 + np.exp(-np.linspace(low, high, n_bins + 1)[1:-1]))
    return np.array([math.ulp(0), *between, 1.0])


def _equal_count_edges(rows: Rows, n_bins: int) -> Floats:
    _, p, weights = rows
    if weights.size:
        order = np.argsort(p)
        ordered, weight_so_far = p[order], np.cumsum(weights[order])
    else:
        ordered, weight_so_far = np.sort(p), np.arange(1.0, p.size + 1)
    cuts = weight_so_far[-1] * np.arange(1, n_bins) / n_bins
    tied = ordered[np.searchsorted(weight_so_far, cuts)]
    weight_before = np.append(0.0, weight_so_far)
    below, above = (
        weight_before[np.searchsorted(ordered, tied, side)] for side in ("left", "right")
    )
    is_nearer_below = cuts - below < above - cuts
    return np.asarray(np.where(is_nearer_below, tied, np.nextafter(tied, 2)))
