"""Logistic regression on one feature, for calibrators and metrics alike."""

import math

import numpy as np

from driftcal.core.kernels.jit import kernel, loop_kernel
from driftcal.core.mathematics import logit, sigmoid, weight_at
from driftcal.core.types import Floats

_MAX_STEPS = 200
_MAX_HALVINGS = 60
_CONVERGED = 1e-10


@kernel
def logits_of(scores: Floats) -> Floats:
    """The clipped logit of each score."""
    logits = np.empty(scores.size)
    for row in range(scores.size):
        logits[row] = logit(scores[row])
    return logits


@loop_kernel
def derivatives(
    z: Floats, outcomes: Floats, weights: Floats, slope: float, intercept: float
) -> tuple[float, float, float, float, float]:
    """The gradient and Hessian of the log loss of sigmoid(slope·z + intercept).

    In order: by slope, by intercept, then slope², slope·intercept and intercept².
    """
    by_slope = by_intercept = slope_slope = slope_intercept = intercept_intercept = 0.0
    for row in range(z.size):
        forecast, weight = sigmoid(slope * z[row] + intercept), weight_at(weights, row)
        error, variance = weight * (forecast - outcomes[row]), weight * forecast * (1.0 - forecast)
        by_slope += error * z[row]
        by_intercept += error
        slope_slope += variance * z[row] * z[row]
        slope_intercept += variance * z[row]
        intercept_intercept += variance
    return by_slope, by_intercept, slope_slope, slope_intercept, intercept_intercept


def fit_logistic(
    z: Floats, outcomes: Floats, weights: Floats, penalty: float
) -> tuple[float, float]:
    """The slope and intercept that minimise log loss + penalty·slope² / 2, by Newton's method.

    The outcomes must hold both classes. Without a penalty, separable rows have no minimum, and the
    result is wherever the loss stopped falling.
    """

    def penalised(line: Floats) -> tuple[Floats, Floats]:
        by_slope, by_intercept, a, b, c = derivatives(z, outcomes, weights, line[0], line[1])
        gradient = np.array([by_slope + penalty * line[0], by_intercept])
        return gradient, np.array([[a + penalty, b], [b, c]])

    base_rate = float(np.average(outcomes, weights=weights if weights.size else None))
    line = np.array([0.0, logit(base_rate)])
    gradient, hessian = penalised(line)
    for _ in range(_MAX_STEPS):
        step = np.linalg.lstsq(hessian, -gradient)[0]
        if math.hypot(*step) < _CONVERGED:
            break
        descent = -gradient @ step
        for _ in range(_MAX_HALVINGS):
            gradient, hessian = penalised(line + step)
            # The loss is convex, so its slope along the step shows an overshoot without any logs.
            if gradient @ step <= descent / 2:
                break
            step, descent = step / 2, descent / 2
        line += step
    return float(line[0]), float(line[1])
