"""A calibrator's frozen map with the live corrections folded in, as one map of a standard shape."""

import dataclasses
import math

import numpy as np

from driftcal.core import grid, maps
from driftcal.core.frozen import FrozenMap
from driftcal.core.types import Floats
from driftcal.live.classes import with_odds_scaled

_ERROR = 1e-6
_RELATIVE_ERROR = 1e-3
_SMALLEST_ERROR = 1e-13


def corrected(frozen: FrozenMap, keep_rate: float, weights: Floats) -> FrozenMap:
    """The map that scales the odds by `keep_rate`, applies `frozen`, and weights the classes."""
    if keep_rate == 1 and (weights == weights[0]).all():
        return frozen
    if isinstance(frozen, maps.SoftmaxMap):
        return dataclasses.replace(frozen, class_weights=weights)
    odds = float(weights[1] / weights[0])
    if frozen is maps.IDENTITY:
        frozen = maps.LogisticMap(1.0, 0.0)
    if isinstance(frozen, maps.LogisticMap):
        shift = frozen.slope * math.log(keep_rate) + math.log(odds)
        return maps.LogisticMap(frozen.slope, frozen.intercept + shift)
    return _traced(frozen, keep_rate, odds)


def _traced(frozen: FrozenMap, keep_rate: float, odds: float) -> maps.LinearMap:
    """Straight lines through the corrected map, each halved until it is close enough."""

    def scaled(scores: Floats, factor: float) -> Floats:
        return with_odds_scaled(scores.reshape(-1, 1), factor).reshape(-1)

    def exact(scores: Floats) -> Floats:
        return scaled(frozen.calibrate(scaled(scores, keep_rate)), odds)

    corners = scaled(_corners(frozen), 1 / keep_rate)
    # A bucket's edge is a jump, which rounding may move a few floats either way.
    jumps = (
        [] if isinstance(frozen, maps.LinearMap) else [corners * (1 - 1e-14), corners * (1 + 1e-14)]
    )
    knots = np.unique(np.clip(np.concatenate([[0.0, 1.0], corners, *jumps]), 0, 1))
    while True:
        values, middles = exact(knots), (knots[:-1] + knots[1:]) / 2
        truth = exact(middles)
        allowed = np.clip(_RELATIVE_ERROR * np.minimum(truth, 1 - truth), _SMALLEST_ERROR, _ERROR)
        # The middle of a line is not quite its worst point, hence the margin.
        too_far = np.abs((values[:-1] + values[1:]) / 2 - truth) > 0.8 * allowed
        finer = np.union1d(knots, middles[too_far])
        if finer.size == knots.size:
            return maps.LinearMap(knots, values)
        knots = finer


def _corners(frozen: FrozenMap) -> Floats:
    """The scores between which a binary map is smooth."""
    if isinstance(frozen, maps.LinearMap):
        return np.array(frozen.knots)
    if isinstance(frozen, maps.BucketOddsMap):
        return np.linspace(0, 1, frozen.multipliers.size + 1)
    if isinstance(frozen, maps.BucketRateMap):
        return np.linspace(0, 1, frozen.rates.size + 1)
    return np.array(grid.EDGES)
