"""From observed and expected counts of one class to a cautious correction.

A pool is four sums over events: their number, Σq, Σq·(1 - q), and the surprise Σ(y - q).
"""

import math

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.types import Floats

EVENTS, EXPECTED, VARIANCE, SURPRISE = range(4)
POOL = 4

_MAX_SHIFT = 4.0
_RAREST = 1e-12
_MIN_RESPONSE = 0.25


@formula
def response(events: float, expected: float, variance: float) -> float:
    """How far the log-odds of the mean forecast move when each forecast's move by 1."""
    alike = expected * (1.0 - expected / events)
    return min(max(variance / alike, _MIN_RESPONSE), 1.0) if alike > 0.0 else 1.0


@loop_kernel
def shrink(pool: Floats, spread: float) -> tuple[float, float]:
    """The log of the class's weight, and the log Bayes factor against needing none.

    The true rate has a beta prior about the mean forecast, as wide as a shift of `spread` in
    log-odds. The shift leads to its posterior mean, and the Bayes factor is the beta-binomial's,
    by Stirling's formula. Unlike a normal approximation, both hold for a handful of rare events.
    """
    n = pool[EVENTS]
    if not n > _RAREST:
        return 0.0, 0.0
    rate = min(max(pool[EXPECTED] / n, _RAREST), 1.0 - _RAREST)
    h = response(n, pool[EXPECTED], pool[VARIANCE])
    prior = 1.0 / (h * rate * (1.0 - rate) * spread * spread)
    move = min(max(pool[SURPRISE], -n * rate), n * (1.0 - rate)) / (n + prior)
    up = math.log1p(max(move / rate, _RAREST - 1.0))
    down = math.log1p(max(-move / (1.0 - rate), _RAREST - 1.0))
    divergence = (rate + move) * up + (1.0 - rate - move) * down
    evidence = (n + prior) * divergence / h - (math.log1p(n / prior) + up + down) / 2
    return min(max(up / h, -_MAX_SHIFT), _MAX_SHIFT), evidence
