"""Each method against the raw score, with intervals that allow for correlation in time."""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.evaluate.correlation import ratio_over_time
from driftcal.evaluate.groups import FIELDS
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics.intervals import Estimate, count_ratio


class Comparison(NamedTuple):
    """One method compared with the raw score on the same rows, with 95% intervals.

    Attributes:
        log_loss: The method's less the raw score's, so below 0 is better. Likewise `brier`.
        log_loss_cut: The share of the raw score's log loss that the method removed.
        observed_over_expected: The ratio of positives to the sum of the method's forecasts.
    """

    log_loss: Estimate
    brier: Estimate
    log_loss_cut: Estimate
    observed_over_expected: Estimate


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
        ratio_in_blocks(np.array([ours[field] for field in FIELDS[:4]]), edges),
    )


def ratio_in_blocks(sums: Floats, edges: Ints) -> Estimate:
    """Observed over expected, from the sums that `count_ratio` takes, each by block.

    With few positives the blocks hardly vary, so it is never narrower than for counts.
    """
    counted = count_ratio(*sums.sum(axis=1).tolist())
    if not math.isfinite(counted.value):
        return counted
    _, low, high = ratio_over_time(sums[1], sums[2], edges)
    return Estimate(counted.value, max(0.0, min(low, counted.low)), max(high, counted.high))
