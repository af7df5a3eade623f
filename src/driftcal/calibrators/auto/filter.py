"""A Bayesian logistic filter on one expert's curve: a Gaussian belief about its height at each knot."""

import math
from typing import NamedTuple

import numpy as np

from driftcal.calibrators.auto.curves import KNOTS, Points, forecast_points, height
from driftcal.core import grid
from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.types import Floats

_MAX_ITERATIONS = 30
_CLOSE_ENOUGH = 0.5
_MAX_WEIGHT = 1e8


class Workspace(NamedTuple):
    """Scratch arrays, allocated once a call."""

    forecasts: Floats
    prior_mean: Floats
    prior_covariance: Floats
    diagonal: Floats
    beside: Floats
    pull: Floats
    gain: Floats


@kernel
def new_workspace() -> Workspace:
    """Room for one filter step."""
    k = KNOTS.size
    return Workspace(
        np.empty(grid.N_CELLS),
        np.empty(k),
        np.empty((k, k)),
        np.empty(k),
        np.empty(k),
        np.empty(k),
        np.empty(k),
    )


@loop_kernel
def observe(
    mean: Floats, covariance: Floats, points: Points, n: int, weight: float, work: Workspace
) -> None:
    """Move the belief to the posterior mode, and its covariance to the curvature there."""
    scale = min(1.0, _MAX_WEIGHT / weight)
    first, last = int(points.knot[0]), points.knot[n - 1] + 1
    for knot in range(mean.size):
        work.prior_mean[knot] = mean[knot]
    _copy(work.prior_covariance, covariance)
    for iteration in range(_MAX_ITERATIONS):
        if iteration:
            _copy(covariance, work.prior_covariance)
        _linearise(mean, points, n, scale, work)
        _add_curvature(covariance, first, last, work)
        step = work.gain
        for knot in range(mean.size):
            step[knot] = work.prior_mean[knot] - mean[knot]
        for observed in range(first, last + 1):
            pull = work.pull[observed]
            for knot in range(mean.size):
                step[knot] += covariance[observed, knot] * pull
        reach = 0.0
        for point in range(n):
            reach = max(reach, abs(height(step, points.knot[point], points.share[point])))
        damping = 1.0 if reach < _CLOSE_ENOUGH else math.log1p(reach) / reach
        for knot in range(mean.size):
            mean[knot] += damping * step[knot]
        if reach < _CLOSE_ENOUGH:
            return


@loop_kernel
def _copy(target: Floats, source: Floats) -> None:
    for i in range(source.size):
        target.flat[i] = source.flat[i]


@loop_kernel
def _linearise(mean: Floats, points: Points, n: int, scale: float, work: Workspace) -> None:
    """The loss's tridiagonal Hessian H at `mean`, and pull = H·(mean - prior mean) - gradient."""
    for knot in range(mean.size):
        work.diagonal[knot] = work.beside[knot] = work.pull[knot] = 0.0
        work.gain[knot] = mean[knot] - work.prior_mean[knot]
    forecast_points(work.forecasts, mean, points.knot, points.share, n)
    for point in range(n):
        knot, upper, q = points.knot[point], points.share[point], work.forecasts[point]
        lower, expected = 1.0 - upper, points.weight[point] * q
        curvature = scale * expected * (1.0 - q)
        pull = curvature * height(work.gain, knot, upper) + scale * (
            points.positives[point] - expected
        )
        work.diagonal[knot] += curvature * lower * lower
        work.diagonal[knot + 1] += curvature * upper * upper
        work.beside[knot] += curvature * lower * upper
        work.pull[knot] += pull * lower
        work.pull[knot + 1] += pull * upper


@loop_kernel
def _add_curvature(covariance: Floats, first: int, last: int, work: Workspace) -> None:
    """P ← (P⁻¹ + H)⁻¹. H = Σ d·u uᵀ with each u on two knots, and each term is a Kalman update."""
    size, gain, carried = covariance.shape[0], work.gain, 0.0
    for knot in range(first, last + 1):
        pivot, following = work.diagonal[knot] - carried, min(knot + 1, last)
        carried = 0.0
        if pivot > 1e-10 * work.diagonal[knot] + 1e-100:
            ratio = work.beside[knot] / pivot
            carried = ratio * work.beside[knot]
            for i in range(size):
                gain[i] = covariance[knot, i] + ratio * covariance[following, i]
            shrink = math.sqrt(
                pivot / (1.0 + pivot * max(gain[knot] + ratio * gain[following], 0.0))
            )
            for i in range(size):
                gain[i] *= shrink
            for i in range(size):
                factor = gain[i]
                for j in range(size):
                    covariance[i, j] -= factor * gain[j]
