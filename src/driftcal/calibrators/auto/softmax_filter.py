"""The multiclass experts: softmax(bent logits + biases), with a Gaussian belief about each number.

The logits are scaled, and those more than `bend` under the row's largest get a scale of their own,
since a model's far tail is rarely wrong by the same factor as its leading classes. An expert is one
row of numbers: a bias for each class, the log of the tail's extra scale, and the log of the scale.
Beliefs are independent of one another, which keeps the cost linear in the classes.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.mathematics import MASKED_BELOW, bent, exp, sigmoid, softmax_into
from driftcal.core.types import Floats

# Scale prior: the prior variance of both scales. Rates: variance added per event.
# Start and steady: relative shares in the first mix and in the hedge. Tilted: see `runs`.
_EXPERTS = np.array(
    [
        # bend, scale prior, scale rate, bias prior, bias rate, start, steady, tilted
        (5, 0, 0, 0, 0, 40, 0, 0),  # The identity.
        (3, 1, 1e-8, 0, 0, 2, 0.5, 1),
        (8, 1, 1e-4, 0, 0, 2, 0, 1),
        (6, 1, 1e-8, 0.1, 1e-8, 2, 1, 1),
        (4, 1, 1e-6, 1, 1e-5, 1, 1, 1),
        (5, 0, 0, 1, 1e-3, 0, 1, 1),  # Biases alone.
        (8, 1, 1e-5, 1, 1e-3, 0, 0, 0),
        (5, 1, 1e-4, 1, 3e-2, 0, 0, 0),
        (8, 1, 1e-3, 1, 1, 0, 0, 0),
    ]
)
N_EXPERTS = len(_EXPERTS)
BENDS, _SCALE_PRIORS, _SCALE_RATES, _BIAS_PRIORS, _BIAS_RATES = _EXPERTS.T[:5].copy()
START, STEADY, _IS_TILTED = _EXPERTS.T[5:].copy()
START, STEADY = START / START.sum(), STEADY / STEADY.sum()

TAIL, SCALE = -2, -1
_BIAS_VARIANCE, _TAIL_VARIANCE, _SCALE_VARIANCE = 10.0, 1.0, 1.0  # The largest variance of each.
_MAX_BIAS, _MAX_LOG_SCALE = 20.0, 7.0
_MIN_LOG_SCALE = -1.8  # Any flatter, and the gradient is too small to bring the scores back soon.


class Experts(NamedTuple):
    """The mean and the variance of each expert's numbers."""

    means: Floats
    variances: Floats


def new_experts(n_classes: int) -> Experts:
    """Every expert starts as the identity."""
    variances = np.empty((N_EXPERTS, n_classes + 2))
    variances[:, :TAIL] = _BIAS_PRIORS[:, None]
    variances[:, TAIL:] = np.outer(_SCALE_PRIORS, [_TAIL_VARIANCE, _SCALE_VARIANCE])
    return Experts(np.zeros(variances.shape), variances)


@formula
def scales_of(mean: Floats) -> tuple[float, float]:
    """An expert's scale, and its tail's."""
    return exp(mean[SCALE]), exp(mean[SCALE] + mean[TAIL])


@loop_kernel
def observe(
    experts: Experts,
    expert: int,
    logits: Floats,
    true_class: int,
    weight: float,
    fastest: float,
    tilt: Floats,
    q: Floats,
) -> None:
    """Let the belief drift, move it to the mode along the row's gradient, and sharpen it.

    With u the bent logits, the true class's log-odds have gradient 1 in its own bias, -q_k / (1 -
    q_c) in each other, and u_c less the others' mean u in the log scale; likewise for the tail's
    part of u. Precisions gain the Fisher information: q_k(1 - q_k), and the variance of u under q.
    `tilt` is empty while there are no runs.
    """
    mean, variance, bend = experts.means[expert], experts.variances[expert], BENDS[expert]
    scale, tail_scale = scales_of(mean)
    softmax_into(q, logits, scale, bend, tail_scale, mean)
    if tilt.size and _IS_TILTED[expert]:
        _multiply_odds(q, tilt)
    right, q[true_class] = q[true_class], 0.0
    true_logit = bent(logits[true_class], scale, bend, tail_scale)
    true_tail = bent(logits[true_class], 0.0, bend, tail_scale)
    wrong = spread = lead = lead_squared = tail_lead = tail_lead_squared = 0.0
    bias_drift = min(_BIAS_RATES[expert], fastest) * weight
    scale_drift = min(_SCALE_RATES[expert], fastest) * weight
    for k in range(logits.size):
        z = max(logits[k], MASKED_BELOW)
        gap = true_logit - bent(z, scale, bend, tail_scale)
        tail_gap = true_tail - bent(z, 0.0, bend, tail_scale)
        variance[k] = min(variance[k] + bias_drift, _BIAS_VARIANCE)
        wrong += q[k]
        spread += variance[k] * q[k] * q[k]
        lead += q[k] * gap
        lead_squared += q[k] * gap * gap
        tail_lead += q[k] * tail_gap
        tail_lead_squared += q[k] * tail_gap * tail_gap
    variance[SCALE] = min(variance[SCALE] + scale_drift, _SCALE_VARIANCE)
    variance[TAIL] = min(variance[TAIL] + scale_drift, _TAIL_VARIANCE)
    if wrong < 1e-100:
        return

    scale_variance = variance[SCALE] * lead * lead + variance[TAIL] * tail_lead * tail_lead
    push = _push(right, wrong, weight, variance[true_class] + (spread + scale_variance) / wrong**2)
    _move_scale(mean, variance, SCALE, push * lead / wrong, weight * (lead_squared - lead**2))
    tail_information = weight * (tail_lead_squared - tail_lead**2)
    _move_scale(mean, variance, TAIL, push * tail_lead / wrong, tail_information)
    if _BIAS_PRIORS[expert] > 0.0:
        mean[true_class] = min(mean[true_class] + push * variance[true_class], _MAX_BIAS)
        variance[true_class] /= 1.0 + variance[true_class] * weight * right * wrong
        push /= wrong
        for k in range(logits.size):
            mean[k] = max(mean[k] - push * variance[k] * q[k], -_MAX_BIAS)
            variance[k] /= 1.0 + variance[k] * weight * q[k] * (1.0 - q[k])


@loop_kernel
def _multiply_odds(q: Floats, tilt: Floats) -> None:
    total = 0.0
    for k in range(q.size):
        total += q[k] * tilt[k]
    share = 1.0 / total
    for k in range(q.size):
        q[k] *= tilt[k] * share


@formula
def _move_scale(
    mean: Floats, variance: Floats, which: int, push: float, information: float
) -> None:
    moved = mean[which] + min(max(push * variance[which], -1.0), 1.0)
    lowest = _MIN_LOG_SCALE if which == SCALE else -_MAX_LOG_SCALE
    mean[which] = min(max(moved, lowest), _MAX_LOG_SCALE)
    variance[which] /= 1.0 + variance[which] * max(information, 0.0)


@formula
def _push(right: float, wrong: float, weight: float, spread: float) -> float:
    """The u with u = weight·(1 - sigmoid(s + spread·u)), where s = log(right / wrong)."""
    reach = weight * spread
    if reach * wrong < 0.3:
        return weight * wrong / (1.0 + reach * wrong * right)
    # Newton's method on log(move / reach) = log sigmoid(-s - move), which is convex in log(move).
    log_odds = math.log(max(right, 1e-300) / wrong)
    move = min(reach * wrong, max(-log_odds, 0.0) + math.log1p(reach))
    for _ in range(8):
        missed = sigmoid(-log_odds - move)
        step = math.log(move / (reach * missed)) / (1.0 + move * (1.0 - missed))
        move *= exp(-step)
        if abs(step) < 0.05:
            break
    return move / spread
