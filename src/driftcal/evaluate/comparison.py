"""Each method against the raw score, with intervals that allow for correlation in time."""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics.intervals import UPPER_QUANTILE, Estimate, around, count_ratio

_MOST_COSINES = 16


class Comparison(NamedTuple):
    """How one method did on the same rows as the raw score."""

    log_loss: Estimate  # The method's less the raw score's, so below 0 is better.
    brier: Estimate  # Likewise.
    log_loss_cut: Estimate  # The share of the raw score's log loss that the method removed.
    observed_over_expected: Estimate  # The method's own.


def compare(record: ReplayRecord, method: str) -> Comparison:
    """Compare a method of a replay with the raw score."""
    ours, raw = record.timeline.blocks(method), record.timeline.blocks(RAW)
    edges = record.timeline.edges
    saved = raw["log_loss"] - ours["log_loss"]
    cut = ratio_over_time(saved, raw["log_loss"], edges)
    if math.isfinite(cut.high):
        cut = cut._replace(high=min(cut.high, 1.0))  # No method removes more than all the loss.
    return Comparison(
        ratio_over_time(-saved, raw["weight"], edges),
        ratio_over_time(ours["squared_error"] - raw["squared_error"], raw["weight"], edges),
        cut,
        _observed_over_expected(record, method),
    )


def _observed_over_expected(record: ReplayRecord, method: str) -> Estimate:
    """With few positives the blocks hardly vary, so it is never narrower than for counts."""
    blocks = record.timeline.blocks(method)
    fields = "weight", "observed", "expected", "squared_error"
    counted = count_ratio(*(float(blocks[field].sum()) for field in fields))
    if not math.isfinite(counted.value):
        return counted
    _, low, high = ratio_over_time(blocks["observed"], blocks["expected"], record.timeline.edges)
    return Estimate(counted.value, max(0.0, min(low, counted.low)), max(high, counted.high))


def ratio_over_time(above: Floats, below: Floats, edges: Ints) -> Estimate:
    """Σ above / Σ below, for sums over the blocks of rows between consecutive `edges`.

    The variance of a long sum is the power in its slowest waves, however its terms are correlated
    over shorter spans. So project the residuals on the first few cosines: each projection is
    roughly an independent draw of the sum's error, which makes the interval Student's. This is the
    equal-weighted cosine estimator of Lazarus, Lewis, Stock and Watson (2018), with their
    0.4·n^(2/3) cosines, but never more than 16.
    """
    from scipy.special import stdtrit

    total, n_rows = below.sum(), edges[-1]
    if not total:
        return Estimate(math.nan, math.nan, math.nan)
    ratio = float(above.sum() / total)
    n_cosines = min(_MOST_COSINES, int(0.4 * n_rows ** (2 / 3)))
    if not n_cosines:
        return Estimate(ratio)
    middles = (edges[:-1] + edges[1:]) / (2 * n_rows)
    cosines = math.sqrt(2) * np.cos(np.pi * np.outer(np.arange(1, n_cosines + 1), middles))
    errors = cosines @ ((above - ratio * below) / total)
    standard_error = math.hypot(*errors) / math.sqrt(n_cosines)
    return around(ratio, float(stdtrit(n_cosines, UPPER_QUANTILE)) * standard_error)
