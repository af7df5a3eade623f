"""One offset for each of many groups, from a single table of sums, shrunk by empirical Bayes.

A group's true offset is 0, or drawn with one of a few spreads. How common each spread is comes from
all the groups together. So where groups are alike none is corrected, and one that truly differs is
corrected even among thousands that do not.

A group's pool is four sums over its events: their number, Σq, Σq·(1 - q), and Σ(y - q).
"""

import math

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.types import Floats

EVENTS, EXPECTED, VARIANCE, SURPRISE = range(4)

_MAX_SHIFT = 4.0
_RAREST = 1e-12
_MIN_RESPONSE = 0.25
_SPREADS = np.array([0.0, 0.1, 0.25, 0.5, 1.2])
_PRIOR_COUNTS = np.array([3.0, 0.3, 0.3, 0.2, 0.1])
_ITERATIONS = 10


def odds_from(pools: Floats) -> Floats:
    """The factor on each group's odds, from its pool of the positive class."""
    events, expected, variance, surprise = pools.T
    negatives = np.stack([events, events - expected, variance, -surprise], axis=1)
    both = np.ascontiguousarray(np.stack([negatives, pools], axis=1))
    shifts, evidence = np.zeros((2, len(pools), 2, _SPREADS.size))
    _shrink_each(shifts, evidence, both)
    likelihoods = np.exp(evidence - evidence.max(axis=2, keepdims=True))

    def posterior(prevalence: Floats) -> Floats:
        joint: Floats = prevalence * likelihoods
        joint /= joint.sum(axis=2, keepdims=True)
        return joint

    counts = _PRIOR_COUNTS
    for _ in range(_ITERATIONS):  # EM. A group's two classes tell no more than one.
        counts = _PRIOR_COUNTS + posterior(counts).sum(axis=(0, 1)) / 2
    mean_shifts = (posterior(counts) * shifts).sum(axis=2)
    odds: Floats = np.exp(mean_shifts[:, 1] - mean_shifts[:, 0])
    return odds


@loop_kernel
def _shrink_each(shifts: Floats, evidence: Floats, pools: Floats) -> None:
    for group in range(len(pools)):
        for k in range(2):
            for i in range(1, _SPREADS.size):
                shifts[group, k, i], evidence[group, k, i] = _shrink(pools[group, k], _SPREADS[i])


@formula
def _response(events: float, expected: float, variance: float) -> float:
    """How far the log-odds of the mean forecast move when each forecast's move by 1."""
    alike = expected * (1.0 - expected / events)
    return min(max(variance / alike, _MIN_RESPONSE), 1.0) if alike > 0.0 else 1.0


@loop_kernel
def _shrink(pool: Floats, spread: float) -> tuple[float, float]:
    """The log of the class's weight, and the log Bayes factor against needing none.

    The true rate has a beta prior about the mean forecast, as wide as a shift of `spread` in
    log-odds. The shift leads to its posterior mean, and the Bayes factor is the beta-binomial's,
    by Stirling's formula. Unlike a normal approximation, both hold for a handful of rare events.
    """
    n = pool[EVENTS]
    if not n > _RAREST:
        return 0.0, 0.0
    rate = min(max(pool[EXPECTED] / n, _RAREST), 1.0 - _RAREST)
    h = _response(n, pool[EXPECTED], pool[VARIANCE])
    prior = 1.0 / (h * rate * (1.0 - rate) * spread * spread)
    move = min(max(pool[SURPRISE], -n * rate), n * (1.0 - rate)) / (n + prior)
    up = math.log1p(max(move / rate, _RAREST - 1.0))
    down = math.log1p(max(-move / (1.0 - rate), _RAREST - 1.0))
    divergence = (rate + move) * up + (1.0 - rate - move) * down
    evidence = (n + prior) * divergence / h - (math.log1p(n / prior) + up + down) / 2
    return min(max(up / h, -_MAX_SHIFT), _MAX_SHIFT), evidence
