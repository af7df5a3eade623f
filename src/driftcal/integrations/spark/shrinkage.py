"""Empirical Bayes estimates of each group's offset in log-odds, from a table of sums.

The prior is a mixture: a group's offset is either 0, or drawn with one of a few standard
deviations. The mixture weights are fitted to all groups by expectation-maximisation. So if the
groups are alike none is corrected, and one that differs is corrected even among thousands.

Each group has four sums over its forecasts q and outcomes y: their count, Σq, Σq·(1 - q), Σ(y - q).
"""

import numpy as np
from scipy.special import softmax

from driftcal.core.types import Floats

COUNT, EXPECTED, VARIANCE, RESIDUAL = range(4)

_MAX_SHIFT = 4.0
_TINY = 1e-12
_MIN_SENSITIVITY = 0.25
_DEVIATIONS = np.array([0.1, 0.25, 0.5, 1.2])
_PRIOR_COUNTS = np.array([3.0, 0.3, 0.3, 0.2, 0.1])  # For no offset, and then each deviation.
_ITERATIONS = 10


def odds_from(sums: Floats) -> Floats:
    """The posterior factor on each group's odds, from a row of four sums for each group."""
    count, expected, variance, residual = sums.T[:, :, None]
    negative = _fit(count, count - expected, variance, -residual)
    positive = _fit(count, expected, variance, residual)
    shifts, evidence = np.stack([negative, positive], axis=1)  # By class, group and component.
    weights = _PRIOR_COUNTS
    for _ in range(_ITERATIONS):  # A group's two classes are one observation, hence the half.
        weights = _PRIOR_COUNTS + softmax(evidence + np.log(weights), axis=2).sum(axis=(0, 1)) / 2
    mean_shifts = (softmax(evidence + np.log(weights), axis=2) * shifts).sum(axis=2)
    odds: Floats = np.exp(mean_shifts[1] - mean_shifts[0])
    return odds


def _fit(count: Floats, expected: Floats, variance: Floats, residual: Floats) -> Floats:
    """For each group and component, one class's log weight and its log Bayes factor against 0.

    The true rate has a beta prior centred on the mean forecast, with the component's deviation in
    log-odds. The shift gives its posterior mean, and the Bayes factor is the beta-binomial's, by
    Stirling's formula. Unlike a normal approximation, both hold for a handful of rare events.
    """
    n = np.maximum(count, _TINY)
    rate = np.clip(expected / n, _TINY, 1 - _TINY)
    # How far the log-odds of the mean forecast move when those of every forecast move by 1.
    binomial = expected * (1 - expected / n)
    ratio = np.divide(variance, binomial, out=np.ones_like(n), where=binomial > 0)
    sensitivity = np.clip(ratio, _MIN_SENSITIVITY, 1)
    prior = 1 / (sensitivity * rate * (1 - rate) * _DEVIATIONS**2)
    move = np.clip(residual, -n * rate, n * (1 - rate)) / (n + prior)
    up = np.log1p(np.maximum(move / rate, _TINY - 1))
    down = np.log1p(np.maximum(-move / (1 - rate), _TINY - 1))
    divergence = (rate + move) * up + (1 - rate - move) * down
    evidence = (n + prior) * divergence / sensitivity - (np.log1p(n / prior) + up + down) / 2
    fitted = np.stack([np.clip(up / sensitivity, -_MAX_SHIFT, _MAX_SHIFT), evidence])
    return np.pad(np.where(count > _TINY, fitted, 0), [(0, 0), (0, 0), (1, 0)])
