"""The frozen maps' forecasts in NumPy alone. They agree with the kernels to rounding."""

import numpy as np

from driftcal.core.mathematics import LOGIT_CLIP, scale_odds
from driftcal.core.types import Floats, Ints


def interpolate(scores: Floats, knots: Floats, values: Floats) -> Floats:
    """Straight lines between points. `numpy.interp` overflows between very close knots."""
    above = np.searchsorted(knots, scores, side="right")
    below, above = np.maximum(above - 1, 0), np.minimum(above, knots.size - 1)
    width, low, high = knots[above] - knots[below], values[below], values[above]
    share = (scores - knots[below]) / np.where(width > 0, width, np.inf)
    return np.minimum(low + share * (high - low), np.maximum(low, high))


def _buckets_of(scores: Floats, n_buckets: int) -> Ints:
    return np.searchsorted(np.arange(1, n_buckets) * (1 / n_buckets), scores, side="right")


def scale_bucket_odds(scores: Floats, multipliers: Floats) -> Floats:
    """Each score's odds times its bucket's multiplier."""
    chosen = multipliers[_buckets_of(scores, multipliers.size)]
    return scale_odds.py_func(scores, chosen)  # type: ignore[attr-defined, no-any-return]


def look_up_rates(scores: Floats, rates: Floats) -> Floats:
    """Each score's bucket's rate, or the score where that is negative."""
    chosen = rates[_buckets_of(scores, rates.size)]
    return np.where(chosen >= 0, chosen, scores)


@np.errstate(over="ignore")
def logistic(scores: Floats, slope: float, intercept: float) -> Floats:
    """sigmoid(slope·logit(p) + intercept)."""
    clipped = np.clip(scores, LOGIT_CLIP, 1 - LOGIT_CLIP)
    against: Floats = np.exp(-(slope * np.log(clipped / (1 - clipped)) + intercept))
    return 1 / (1 + against)


@np.errstate(over="ignore")
def mix_softmaxes(
    logits: Floats,
    shares: Floats,
    scales: Floats,
    bends: Floats,
    tail_scales: Floats,
    biases: Floats,
) -> Floats:
    """A mix of softmaxes of bent, centred logits."""
    forecasts = np.zeros(logits.shape)
    for e, share in enumerate(shares):
        head, tail = np.maximum(logits, -bends[e]), np.minimum(logits + bends[e], 0)
        odds = np.exp(scales[e] * head + tail_scales[e] * tail + biases[e])
        forecasts += share * odds / odds.sum(axis=1, keepdims=True)
    return np.minimum(forecasts, 1)
