"""The inverse of a map: the least raw score whose forecast reaches a given value.

The search runs over the doubles themselves and asks the map for each forecast, so `p >= threshold`
and `calibrate(p) >= q` agree to the map's own rounding.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from driftcal.core import checks
from driftcal.core.types import Floats, Inputs, Ints

Forecast = Callable[[Floats], Floats]

_ROUNDING = 1e-12
_ALL_BUT_SIGN = 2**63 - 1


def inverse(
    inputs: Inputs, solve: Callable[[Floats], tuple[Floats, Any]], q: Any, rows: int | None = None
) -> Any:
    """See `FrozenMap.inverse`. `solve` is like `least_scores`, and there may be `rows` of maps."""
    if inputs != "binary":
        raise TypeError(
            "a multiclass map has no inverse, since each class's forecast depends on every "
            "score: compare the forecasts themselves with q"
        )
    targets, is_lone = checks.check_scores(q, "q"), checks.is_number(q)
    if is_lone and rows is not None:
        targets, is_lone = np.repeat(targets, rows), False
    thresholds, falls_back = solve(targets)
    if falls_back.any():
        row = int(falls_back.argmax())
        warnings.warn(
            f"this map is not monotone: it reaches {targets[row]:g} at {thresholds[row]:g} but is "
            "lower at some higher scores, so no one threshold gives the same decisions",
            RuntimeWarning,
            stacklevel=3,
        )
    return thresholds.item() if is_lone else thresholds


def rows_of(context: Any, segment: Any, model: Any) -> int | None:
    """How many rows the arguments describe, or None if each is one value for all."""
    if hasattr(context, "columns"):
        return len(context)
    columns = [*(context.values() if isinstance(context, Mapping) else ()), segment, model]
    return next((len(column) for column in columns if np.ndim(column)), None)


def least_scores(
    forecast: Forecast, turns: Floats, targets: Floats, is_by_row: bool = False
) -> tuple[Floats, Any]:
    """Each target's least score, and whether a higher score falls short of it."""
    corners = np.union1d(turns, [0.0, 1.0])
    if not is_by_row:
        heights = forecast(corners)
        first = np.maximum.accumulate(heights).searchsorted(targets)
        lowest_beyond = np.append(np.minimum.accumulate(heights[::-1])[::-1], np.inf)[first]
    else:
        first, lowest_beyond = np.full(targets.size, corners.size), np.full(targets.size, np.inf)
        for place, corner in enumerate(corners):
            heights = forecast(np.full(targets.size, corner))
            np.minimum(first, place, out=first, where=heights >= targets)
            np.minimum(lowest_beyond, heights, out=lowest_beyond, where=first <= place)
    low, high = corners.take([first - 1, first], mode="clip")
    thresholds = np.where(first < corners.size, bisect(forecast, targets, low, high), np.inf)
    return thresholds, lowest_beyond < targets * (1 - _ROUNDING)


def bisect(forecast: Forecast, targets: Floats, low: Floats, high: Floats) -> Floats:
    """The least double from `low` to `high` at which a rising function reaches each target."""
    first, last = _in_order(low.view(np.int64)), _in_order(high.view(np.int64))
    while (first < last).any():
        middle = (first >> 1) + (last >> 1) + (first & last & 1)
        reached = forecast(_in_order(middle).view(np.float64)) >= targets
        first, last = np.where(reached, first, middle + 1), np.where(reached, middle, last)
        first = np.minimum(first, last)
    return _in_order(last).view(np.float64)


def _in_order(bits: Ints) -> Ints:
    """From a double's bits to its rank among all doubles, or back."""
    return np.where(bits < 0, bits ^ _ALL_BUT_SIGN, bits)
