"""A calibrator's frozen map with the live corrections folded in, as one map of a standard shape."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from driftcal.core import grid, maps
from driftcal.core.frozen import FrozenMap
from driftcal.core.types import Floats
from driftcal.live.classes import with_odds_scaled

_ERROR = 1e-6
_RELATIVE_ERROR = 1e-3
_SMALLEST_ERROR = 1e-13
_ENDS = np.array([0.0, 1.0])


def corrected(frozen: FrozenMap, keep_rate: float, weights: Floats) -> FrozenMap:
    """The map that scales the odds by `keep_rate`, applies `frozen`, and weights the classes."""
    if keep_rate == 1 and (weights == weights[0]).all():
        return frozen
    if isinstance(frozen, maps.SoftmaxMap):
        return dataclasses.replace(frozen, class_weights=weights)
    odds = float(weights[1] / weights[0])

    def exact(scores: Floats) -> Floats:
        return _scaled(frozen.calibrate(_scaled(scores, keep_rate)), odds)

    line = maps.LogisticMap(1.0, 0.0) if frozen is maps.IDENTITY else frozen
    if isinstance(line, maps.LogisticMap):
        shift = line.slope * math.log(keep_rate) + math.log(odds)
        line = maps.LogisticMap(line.slope, line.intercept + shift)
        # The two clip scores at different places, which shows only if the slope is slight.
        if np.abs(line.calibrate(_ENDS) - exact(_ENDS)).max() < _ERROR:
            return line
    return _traced(exact, _scaled(_corners(frozen), 1 / keep_rate))


def _scaled(scores: Floats, factor: float) -> Floats:
    return with_odds_scaled(scores.reshape(-1, 1), factor).reshape(-1)


def _traced(exact: Callable[[Floats], Floats], corners: Floats) -> maps.LinearMap:
    """Straight lines through a map, each halved until it is close enough."""
    knots = np.union1d(corners, _ENDS)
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
        return _around_edges(frozen.multipliers.size)
    if isinstance(frozen, maps.BucketRateMap):
        return _around_edges(frozen.rates.size)
    return np.array(grid.EDGES)


def _around_edges(n_buckets: int) -> Floats:
    """Both sides of each jump between buckets, which rounding may move by a few floats."""
    return np.outer(np.linspace(0, 1, n_buckets + 1)[1:-1], [1 - 1e-14, 1, 1 + 1e-14]).reshape(-1)
