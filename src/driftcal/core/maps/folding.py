"""A calibrator's frozen map with corrections folded in, as one map of a standard shape."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.types import Floats

_ERROR = 1e-6
_RELATIVE_ERROR = 1e-3
_SMALLEST_ERROR = 1e-13
_ENDS = np.array([0.0, 1.0])


def with_class_weights(frozen: FrozenMap, shifts: Floats) -> FrozenMap:
    """A multiclass map with each class's logit shifted."""
    if not shifts.any():
        return frozen
    if not isinstance(frozen, shapes.SoftmaxMap):
        raise TypeError(f"{frozen!r} has no form with class weights: use freeze(context=True)")
    weights = np.exp(shifts) * (frozen.class_weights if frozen.class_weights.size else 1.0)
    return dataclasses.replace(frozen, class_weights=weights)


def folded(
    frozen: FrozenMap, odds: float, shift: float | None, exact: Callable[[Floats], Floats]
) -> FrozenMap:
    """The map `exact`, which scales the odds by `odds`, applies `frozen`, and corrects that.

    `shift` is that correction in log-odds, if it is the same for every score.
    """
    if odds == 1 and shift == 0:
        return frozen
    line = shapes.LogisticMap(1.0, 0.0) if frozen is shapes.IDENTITY else frozen
    if isinstance(line, shapes.LogisticMap) and shift is not None:
        shift += line.slope * math.log(odds)
        line = shapes.LogisticMap(line.slope, line.intercept + shift)
        # The two clip scores at different places, which shows only if the slope is slight.
        if np.abs(line.calibrate(_ENDS) - exact(_ENDS)).max() < _ERROR:
            return line
    return _traced(exact, scaled(frozen._corners(), 1 / odds))


def scaled(p: Any, factor: Any) -> Any:
    """Probabilities with their odds multiplied. A factor of 1 leaves them exactly as they are."""
    result = factor * p / ((1.0 - p) + factor * p)
    if isinstance(result, float):
        return p if factor == 1 else result
    return np.where(factor == 1, p, result)


def within(q: Any, p: Any, limits: tuple[float, float]) -> Any:
    """Forecasts, with their odds kept between two factors on their scores'."""
    low, high = (scaled(p, factor) for factor in limits)
    return min(max(q, low), high) if isinstance(q, float) else np.clip(q, low, high)


def _traced(exact: Callable[[Floats], Floats], first_knots: Floats) -> shapes.LinearMap:
    """Straight lines through a map, each halved until it is close enough."""
    knots = np.union1d(first_knots, _ENDS)
    while True:
        values, widths, too_far = exact(knots), np.diff(knots), np.zeros(knots.size - 1, bool)
        for share in (0.15, 0.5, 0.85):  # Wherever a bend is, one of these sees over half of it.
            truth, line = exact(knots[:-1] + share * widths), values[:-1] + share * np.diff(values)
            nearest = np.minimum(truth, 1 - truth)
            allowed = np.clip(_RELATIVE_ERROR * nearest, _SMALLEST_ERROR, _ERROR)
            too_far |= np.abs(line - truth) > allowed / 2
        middles = knots[:-1] + widths / 2
        finer = np.union1d(knots, middles[too_far])
        if finer.size == knots.size:
            return shapes.LinearMap(knots, values)
        knots = finer
