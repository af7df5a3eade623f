"""The multiclass experts: softmax(scale·z + biases), with a Gaussian belief about each number.

Beliefs are independent of one another, which keeps the cost linear in the classes. An expert is one
row of numbers: a bias for each class, then the log of the scale.
"""

import math
from typing import NamedTuple

import numpy as np

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.mathematics import MASKED_BELOW, exp, sigmoid, softmax_into
from driftcal.core.types import Floats

# Each row: the prior variance and the variance added per event, for the log scale, then the biases.
_EXPERTS = np.array(
    [
        (0.0, 0.0, 0.0, 0.0),  # The identity.
        (0.3, 1e-8, 0.0, 0.0),
        (0.3, 1e-4, 0.0, 0.0),
        (0.3, 1e-8, 0.1, 1e-8),
        (0.3, 1e-6, 1.0, 1e-5),
        (0.3, 1e-5, 1.0, 1e-3),
        (0.3, 1e-4, 1.0, 3e-2),
        (0.3, 1e-3, 1.0, 1.0),
    ]
)
N_EXPERTS = len(_EXPERTS)
_SCALE_PRIORS, SCALE_RATES, _BIAS_PRIORS, BIAS_RATES = _EXPERTS.T.copy()

_MAX_BIAS, _MAX_LOG_SCALE = 20.0, 9.0
_MAX_BIAS_VARIANCE, _MAX_SCALE_VARIANCE = 10.0, 0.3


class Experts(NamedTuple):
    """The mean and the variance of each expert's numbers."""

    means: Floats
    variances: Floats


def new_experts(n_classes: int) -> Experts:
    """Every expert starts as the identity."""
    variances = np.column_stack([*[_BIAS_PRIORS] * n_classes, _SCALE_PRIORS])
    return Experts(np.zeros(variances.shape), variances)


@loop_kernel
def probability_of(true_class: int, logits: Floats, expert: Floats) -> float:
    """What one expert gives to the true class."""
    scale, total = exp(expert[-1]), 0.0
    for k in range(logits.size):
        total += exp(scale * logits[k] + expert[k])
    return exp(scale * logits[true_class] + expert[true_class]) / total


@loop_kernel
def observe(
    mean: Floats,
    variance: Floats,
    scale_rate: float,
    bias_rate: float,
    logits: Floats,
    true_class: int,
    weight: float,
    q: Floats,
) -> None:
    """Let the belief drift, move it to the mode along the row's gradient, and sharpen it.

    The gradient of the true class's log-odds is h: 1 for its own bias, -q_k / (1 - q_c) for each
    other, and scale·(z_c - the others' mean z) for the log scale. Precisions gain the Fisher
    information: q_k(1 - q_k) for a bias, and scale²·Var(z) for the log scale.
    """
    scale = exp(mean[-1])
    softmax_into(q, logits, scale, mean)
    right, q[true_class] = q[true_class], 0.0
    wrong = first = second = spread = 0.0
    true_logit = logits[true_class]
    for k in range(logits.size):
        variance[k] = min(variance[k] + bias_rate * weight, _MAX_BIAS_VARIANCE)
        gap = scale * (true_logit - max(logits[k], MASKED_BELOW))
        wrong += q[k]
        first += q[k] * gap
        second += q[k] * gap * gap
        spread += variance[k] * q[k] * q[k]
    variance[-1] = min(variance[-1] + scale_rate * weight, _MAX_SCALE_VARIANCE)
    if wrong < 1e-100:
        return
    lead = first / wrong
    doubt = variance[true_class] + spread / (wrong * wrong) + variance[-1] * lead * lead
    push = _push(right, wrong, weight, doubt)

    mean[-1] = min(max(mean[-1] + push * variance[-1] * lead, -_MAX_LOG_SCALE), _MAX_LOG_SCALE)
    variance[-1] /= 1.0 + variance[-1] * weight * max(second - first * first, 0.0)
    if variance[true_class] > 0.0:
        mean[true_class] = min(mean[true_class] + push * variance[true_class], _MAX_BIAS)
        variance[true_class] /= 1.0 + variance[true_class] * weight * right * wrong
        push /= wrong
        for k in range(logits.size):
            mean[k] = max(mean[k] - push * variance[k] * q[k], -_MAX_BIAS)
            variance[k] /= 1.0 + variance[k] * weight * q[k] * (1.0 - q[k])


@formula
def _push(right: float, wrong: float, weight: float, doubt: float) -> float:
    """The u with u = weight·(1 - sigmoid(s + doubt·u)), where s = log(right / wrong)."""
    reach = weight * doubt
    if reach * wrong < 0.3:
        return weight * wrong / (1.0 + reach * wrong * right)
    # Newton's method on log(move / reach) = log sigmoid(-s - move), which is convex in log(move).
    log_odds, move = math.log(max(right, 1e-300) / wrong), reach * wrong
    move = min(move, max(-log_odds, 0.0) + math.log1p(reach))
    for _ in range(8):
        missed = sigmoid(-log_odds - move)
        step = math.log(move / (reach * missed)) / (1.0 + move * (1.0 - missed))
        move *= exp(-step)
        if abs(step) < 0.05:
            break
    return move / doubt
