"""A Bayesian logistic filter on one expert's curve: a Gaussian belief about its knots' heights.

A point touches two neighbouring knots, so the loss has a tridiagonal Hessian H, and the posterior
covariance (P⁻¹ + H)⁻¹ is P - Σ g gᵀ with one Kalman gain g for each knot that has data.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.calibrators.auto.curves import KNOTS, Points, forecast_points, height
from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.kernels.lanes import load, store, total
from driftcal.core.types import Floats

_ZEROS = np.zeros(KNOTS.size)
_MAX_ITERATIONS = 30
_CLOSE_ENOUGH = 0.5  # A Newton step this short, in log-odds, is taken whole and is the last.
_MAX_WEIGHT = 1e8  # More would add no information, and P - Σ g gᵀ would cancel to noise.


class Workspace(NamedTuple):
    """Scratch arrays for one step."""

    forecasts: Floats
    moved: Floats  # The mean less the prior mean.
    step: Floats
    on_knot: Floats  # H's diagonal.
    beside: Floats  # H's entries between a knot and the next.
    descent: Floats  # Minus the gradient.
    gains: Floats


def new_workspace(n_points: int) -> Workspace:
    """Workspace for a step over this many points."""
    rows = np.empty((5, KNOTS.size))
    gains = np.empty((KNOTS.size, KNOTS.size))
    return Workspace(np.empty(n_points), rows[0], rows[1], rows[2], rows[3], rows[4], gains)


@loop_kernel
def observe(
    mean: Floats, covariance: Floats, points: Points, n: int, weight: float, work: Workspace
) -> None:
    """Move the belief to the posterior mode by damped Newton steps, and sharpen it."""
    first, last = int(points.knot[0]), points.knot[n - 1] + 1
    store(work.moved, load(_ZEROS))
    for _ in range(_MAX_ITERATIONS):
        _linearise(mean, points, n, min(1.0, _MAX_WEIGHT / weight), work)
        n_gains = _find_gains(covariance, first, last, work)
        _find_step(covariance, first, last, n_gains, work)
        reach = _reach(work.step, points, n)
        # Curvature changes by at most e^reach along the step, so this much of it always descends.
        damping = 1.0 if reach < _CLOSE_ENOUGH else math.log1p(reach) / reach
        store(mean, load(mean) + damping * load(work.step))
        store(work.moved, load(work.moved) + damping * load(work.step))
        if reach < _CLOSE_ENOUGH:
            break
    _update_covariance(covariance, work.gains, n_gains)


@formula
def _reach(step: Floats, points: Points, n: int) -> float:
    """The most that a step moves any point, or 0 if no knot beside one moves `_CLOSE_ENOUGH`."""
    reach, is_far = 0.0, False
    for knot in range(points.knot[0], points.knot[n - 1] + 2):
        is_far |= abs(step[knot]) >= _CLOSE_ENOUGH
    for point in range(n if is_far else 0):
        reach = max(reach, abs(height(step, points.knot[point], points.share[point])))
    return reach


@formula
def _linearise(mean: Floats, points: Points, n: int, scale: float, work: Workspace) -> None:
    """Fill in H and the negative gradient, at `mean`."""
    forecast_points(work.forecasts, mean, points.knot, points.share, n)
    store(work.descent, load(_ZEROS))
    point, on_next, descent_next = 0, 0.0, 0.0
    for knot in range(points.knot[0], points.knot[n - 1] + 2):
        on_knot, descent, beside, on_next, descent_next = on_next, descent_next, 0.0, 0.0, 0.0
        while point < n and points.knot[point] == knot:
            upper, q = points.share[point], work.forecasts[point]
            lower, expected = 1.0 - upper, points.weight[point] * q
            curvature, error = expected * (1.0 - q), points.positives[point] - expected
            on_knot += curvature * lower * lower
            on_next += curvature * upper * upper
            beside += curvature * lower * upper
            descent += error * lower
            descent_next += error * upper
            point += 1
        work.on_knot[knot], work.beside[knot] = scale * on_knot, scale * beside
        work.descent[knot] = scale * descent


@formula
def _find_gains(covariance: Floats, first: int, last: int, work: Workspace) -> int:
    """Split H into terms pivot·u uᵀ, with u = (1, ratio) on two knots, and find each one's gain."""
    gains, n_gains, carried = work.gains, 0, 0.0
    for knot in range(first, last + 1):
        pivot, following = work.on_knot[knot] - carried, min(knot + 1, last)
        carried = 0.0
        if pivot > 1e-10 * work.on_knot[knot] + 1e-100:
            ratio = work.beside[knot] / pivot
            carried = ratio * work.beside[knot]
            gain = load(covariance[knot]) + ratio * load(covariance[following])
            for earlier in range(n_gains):
                overlap = gains[earlier, knot] + ratio * gains[earlier, following]
                gain = gain - overlap * load(gains[earlier])
            store(gains[n_gains], gain)
            spread = max(gains[n_gains, knot] + ratio * gains[n_gains, following], 0.0)
            store(gains[n_gains], gain * math.sqrt(pivot / (1.0 + pivot * spread)))
            n_gains += 1
    return n_gains


@formula
def _find_step(covariance: Floats, first: int, last: int, n_gains: int, work: Workspace) -> None:
    """step = (P - Σ g gᵀ)·(H·moved + descent) - moved."""
    moved, step, from_below = work.moved, -1.0 * load(work.moved), 0.0
    for knot in range(np.uint64(first), np.uint64(last + 1)):
        above = work.beside[knot] * moved[min(knot + np.uint64(1), np.uint64(last))]
        work.descent[knot] += from_below + work.on_knot[knot] * moved[knot] + above
        from_below = work.beside[knot] * moved[knot]
        step = step + work.descent[knot] * load(covariance[knot])
    descents = load(work.descent)
    for gain in range(n_gains):
        g = load(work.gains[gain])
        step = step - total(g * descents) * g
    store(work.step, step)


@formula
def _update_covariance(covariance: Floats, gains: Floats, n_gains: int) -> None:
    """P ← P - Σ g gᵀ."""
    for i in range(0, KNOTS.size, 2):  # Two rows at once, so that neither sum waits on itself.
        row, following = load(covariance[i]), load(covariance[i + 1])
        for gain in range(n_gains):
            g = load(gains[gain])
            row, following = row - gains[gain, i] * g, following - gains[gain, i + 1] * g
        store(covariance[i], row)
        store(covariance[i + 1], following)
