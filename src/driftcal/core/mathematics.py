"""The formulas that every kernel shares."""

import math

import numpy as np

from driftcal.core.kernels.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Indices

LOGIT_CLIP = 1e-15
"""Scores are kept this far from 0 and 1 wherever a logit is taken."""

MASKED_BELOW = -1e30
"""A logit this far under its row's largest is a mask, as frameworks write -inf."""

_LOG2_E = 1 / math.log(2)
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13))
_EXP_LIMIT = 708.0


@formula
def exp(x: float) -> float:
    """e^x to about two units in the last place; 0 below -708, and capped at e^708.

    Unlike the C library's it vectorises: e^x = 2^k · e^r with |r| ≤ ln(2)/2, by the series of e^r.
    """
    bounded = min(max(x, -_EXP_LIMIT), _EXP_LIMIT)
    k = np.rint(bounded * _LOG2_E)
    r = (bounded - k * _LN2_HIGH) - k * _LN2_LOW
    c, r2 = _EXP_SERIES, r * r
    r4 = r2 * r2
    low = (c[1] + c[2] * r) + (c[3] + c[4] * r) * r2
    middle = (c[5] + c[6] * r) + (c[7] + c[8] * r) * r2
    high = (c[9] + c[10] * r) + (c[11] + c[12] * r) * r2
    series = 1.0 + r * (low + r4 * (middle + r4 * high))
    power_of_two = np.int64((np.int64(np.int32(k)) + 1023) << 52).view(np.float64)
    return series * power_of_two if x >= -_EXP_LIMIT else 0.0


@formula
def sigmoid(z: float) -> float:
    """1 / (1 + e^-z)."""
    return 1.0 / (1.0 + exp(-z))


@formula
def logit(p: float) -> float:
    """log(p / (1 - p)), finite at 0 and 1."""
    clipped = min(max(p, LOGIT_CLIP), 1.0 - LOGIT_CLIP)
    return math.log(clipped / (1.0 - clipped))


@formula
def scale_odds(p: float, multiplier: float) -> float:
    """The probability whose odds are `multiplier` times those of p: c·p / (1 - p + c·p)."""
    return multiplier * p / ((1.0 - p) + multiplier * p)


@formula
def bucket_of(p: float, n_buckets: int) -> int:
    """Which of n equal parts of [0, 1] holds p, by the edges of `numpy.linspace`.

    A score on an edge goes to the bucket above, and 1 to the last.
    """
    width = 1.0 / n_buckets
    nearest_edge = np.rint(p * n_buckets)
    bucket = nearest_edge - 1.0 if p < nearest_edge * width else nearest_edge
    return np.uint32(np.int32(min(bucket, n_buckets - 1.0)))  # type: ignore[return-value]


@kernel
def buckets_of(scores: Floats, n_buckets: int) -> Indices:
    """Each score's bucket. In a loop of its own this vectorises, and so has no branches to miss."""
    buckets = np.empty(scores.size, np.uint32)
    for row in range(scores.size):
        buckets[row] = bucket_of(scores[row], n_buckets)
    return buckets


@formula
def headroom(value: float, high: float) -> int:
    """A number that is negative unless 0 ≤ value ≤ high, so that `|` checks a whole batch.

    Floats from +0 up are in the order of their bits, which are quicker to compare.
    """
    bits = np.float64(value + 0.0).view(np.int64)  # The sum turns -0 into +0.
    return int(bits | (np.float64(high).view(np.int64) - bits))


@formula
def weight_at(weights: Floats, row: int) -> float:
    """A row's weight; an empty array stands for a weight of 1 on every row."""
    return weights[row] if weights.size else 1.0


@loop_kernel
def total_weight(weights: Floats, rows: int) -> float:
    """The sum of `weight_at` over a batch."""
    total = 0.0
    for row in range(weights.size):
        total += weights[row]
    return total if weights.size else float(rows)


@formula
def bent(z: float, scale: float, bend: float, tail_scale: float) -> float:
    """A centred logit times `scale` down to -bend, and with slope `tail_scale` beyond."""
    return scale * max(z, -bend) + tail_scale * min(z + bend, 0.0)


@loop_kernel
def softmax_into(
    out: Floats, logits: Floats, scale: float, bend: float, tail_scale: float, biases: Floats
) -> None:
    """out = softmax(bent logits + biases), for centred logits, scales > 0 and |bias| ≤ 300."""
    total = 0.0
    for k in range(out.size):
        out[k] = exp(bent(logits[k], scale, bend, tail_scale) + biases[k])
        total += out[k]
    share = 1.0 / total
    for k in range(out.size):
        out[k] *= share


@loop_kernel
def tempered_mean(logits: Floats, scale: float) -> float:
    """Σ z_k·q_k with q = softmax(scale·z), for centred logits z and a positive scale."""
    total = moment = 0.0
    for k in range(logits.size):
        z = max(logits[k], MASKED_BELOW)  # -inf · 0 would be NaN.
        odds = exp(scale * z)
        total += odds
        moment += odds * z
    return moment / total
