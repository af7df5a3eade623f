"""Calibration in the large and the calibration slope: bias, and over- or underconfidence."""

import math

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core.logistic import derivatives, fit_logistic, logits_of
from driftcal.core.mathematics import LOGIT_CLIP, logit
from driftcal.core.sampling import design_effect, squared_errors
from driftcal.core.types import Floats
from driftcal.metrics.intervals import Estimate, Z, around, count_ratio
from driftcal.metrics.rows import mean_of, rows_to_score


def observed_over_expected(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Estimate:
    """Positives seen over positives forecast. Above 1, the forecasts were too low.

    It is infinite or NaN when every forecast is 0.

    >>> [round(x, 2) for x in observed_over_expected([1, 0], [0.003, 0.003], [100, 99_900])]
    [0.33, 0.27, 0.41]
    """
    (outcomes, forecasts, weights), sampling = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index
    )
    weight = float(weights.sum()) or outcomes.size
    rate, expected = mean_of(outcomes, weights), mean_of(forecasts, weights)
    squared_error = mean_of(squared_errors(outcomes, forecasts), weights)
    if sampling.size and expected:
        # The ratio's own errors are y - ratio·p. With no positives, go by where they were expected.
        squares = squared_errors(outcomes, forecasts * (rate / expected)) if rate else forecasts
        weight /= design_effect(weights, sampling, squares)
    return count_ratio(weight, weight * rate, weight * expected, weight * squared_error)


def calibration_intercept(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Estimate:
    """The a that best fits logit P(y) = a + logit(p), with Wald's interval.

    Above 0, the forecasts were too low. It is infinite when every outcome is the same class.

    >>> round(calibration_intercept([1, 1, 1, 0], [0.5] * 4).value, 4)  # ln 3
    1.0986
    """
    from scipy.optimize import brentq

    (outcomes, forecasts, weights), sampling = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index
    )
    rate, z = mean_of(outcomes, weights), logits_of(forecasts)
    if not LOGIT_CLIP < rate < 1 - LOGIT_CLIP:
        return Estimate(math.copysign(math.inf, rate - 0.5))

    def excess(intercept: float) -> float:
        return derivatives(z, outcomes, weights, 1.0, intercept)[1]

    # At these ends, every corrected forecast is below the rate, or above it.
    intercept = brentq(excess, logit(rate) - z.max() - 1, logit(rate) - z.min() + 1)
    information = derivatives(z, outcomes, weights, 1.0, intercept)[-1]
    if sampling.size:
        information /= design_effect(weights, sampling, _errors(outcomes, z + intercept))
    return around(intercept, _margin(information))


def calibration_slope(
    y_true: ArrayLike,
    y_pred: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    sampling_weight: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> Estimate:
    """The b that best fits logit P(y) = a + b·logit(p), with Wald's interval.

    Below 1, the forecasts were too extreme. It is NaN for one class or a constant forecast, and
    infinite when a threshold on the forecast separates the classes.

    >>> round(calibration_slope([0.25, 0.75], [0.1, 0.9]).value, 4)
    0.5
    """
    (outcomes, forecasts, weights), sampling = rows_to_score(
        y_true, y_pred, sample_weight, sampling_weight, ignore_index
    )
    z, counted = logits_of(forecasts), weights > 0 if weights.size else True
    positives, negatives = z[counted & (outcomes > 0)], z[counted & (outcomes < 1)]
    if not (positives.size and negatives.size):
        return Estimate(math.nan)
    rising, falling = negatives.max() <= positives.min(), positives.max() <= negatives.min()
    if rising or falling:
        return Estimate(math.nan if rising and falling else math.inf if rising else -math.inf)
    z -= mean_of(z, weights)
    spread = np.abs(z).max()
    z /= spread  # The fit is well conditioned however narrow the forecasts are.
    slope, intercept = fit_logistic(z, outcomes, weights, penalty=0.0)
    *_, by_slope, by_both, by_intercept = derivatives(z, outcomes, weights, slope, intercept)
    information = by_slope - by_both * (by_both / by_intercept) if by_intercept else 0.0
    if sampling.size and by_intercept:
        squares = _errors(outcomes, slope * z + intercept) * (z - by_both / by_intercept) ** 2
        information /= design_effect(weights, sampling, squares)
    return around(slope / spread, _margin(information) / spread)


def _errors(outcomes: Floats, log_odds: Floats) -> Floats:
    return squared_errors(outcomes, np.exp(-np.logaddexp(0, -log_odds)))


def _margin(information: float) -> float:
    return Z / math.sqrt(information) if information > 0 else math.inf
