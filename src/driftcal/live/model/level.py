"""The error that all of a period's rows share, in log-odds.

    level(t) = lasting(t) + burst(t) + noise(t)

The lasting part jumps now and then, the burst fades with a memory, and the noise is one period's
own. There is a pair of two-state Kalman filters for each guess at the bursts: one that has lately
seen a jump and one that has not, mixed as interacting multiple models (Blom and Bar-Shalom, 1988).
Each is weighted by how well it has predicted the periods. Learned row by row among the effects, a
lasting change would pass for many bursts.
"""

import math

import numpy as np

from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.mathematics import exp
from driftcal.core.types import Floats

MEMORIES = (2, 12, 72, 432, 2592)  # Of bursts, in hours.
SCALES = (0.08, 0.2, 0.45, 1.0)
BANK = np.array(
    [(1.0, 0.0, 0.0)]
    + [(hours, s**2, noise * s**2) for hours in MEMORIES for s in SCALES for noise in (0, 0.5)]
).T.copy()
"""Each guess's memory, variance of bursts and variance of noise. The first has no bursts."""
MEMORY, BURSTS, NOISE = range(3)
PRIOR = np.r_[1, np.exp(-4 * np.sqrt(BANK[BURSTS, 1:])) / BANK.shape[1]]
FIRST_VARIANCE = 0.3**2
JUMP_VARIANCE = 0.7**2
JUMPS_PER_WINDOW = 0.02
MOST_HAZARD = 0.1  # The chance of a jump at the start, or in a long gap.
LATELY = 0.25  # In windows.
SWITCHING = 1e-4  # The chance, in an informative period, that the bursts change their kind.
MOST_CLASSES = 16  # With more, only the first guess is run.

STEADY, JUMPED = range(2)
WEIGHT, LASTING, BURST, VAR_LASTING, COVARIANCE, VAR_BURST, WITHIN, MISFIT = range(8)
"""A level is a table by those two, by these, and by guess."""


def first_levels(columns: int) -> Floats:
    """A level for each column of forecasts, before any evidence."""
    some = slice(None if columns <= MOST_CLASSES else 1)
    levels = np.zeros((columns, 2, MISFIT + 1, PRIOR[some].size))
    levels[:, :, VAR_LASTING], levels[:, :, VAR_BURST] = FIRST_VARIANCE, BANK[BURSTS, some]
    levels[:, STEADY, WEIGHT] = PRIOR[some] / PRIOR[some].sum()
    return levels


def burstiness(levels: Floats) -> float:
    """The variance of the bursts and the noise, averaged over the classes."""
    bank = BANK[:, : levels.shape[-1]]
    return float((levels[:, :, WEIGHT] @ (bank[BURSTS] + bank[NOISE])).sum()) / len(levels)


@loop_kernel
def level_after(level: Floats, hours: float) -> tuple[float, float]:
    """The mean and the variance of the level, some hours after its last period."""
    mean = square = 0.0
    for own in level:
        for m in range(own.shape[1]):
            kept = exp(-hours / BANK[MEMORY, m])
            value = own[LASTING, m] + kept * own[BURST, m]
            variance = own[VAR_LASTING, m] + 2 * kept * own[COVARIANCE, m] + BANK[NOISE, m]
            variance += kept * kept * (own[VAR_BURST, m] - BANK[BURSTS, m]) + BANK[BURSTS, m]
            mean += own[WEIGHT, m] * value
            square += own[WEIGHT, m] * (variance + value * value)
    return mean, max(square - mean * mean, 0.0)


@loop_kernel
def update_level(
    level: Floats,
    hours: float,
    windows: float,
    estimate: float,
    information: float,
    bias: float,
    other: float,
) -> float:
    """Take in a period's own estimate, made some hours (and windows) after the last.

    The estimate is also off by a `bias` that no effect may learn, and by `other` effects that all
    of its rows share. Both are variances. Returns the level and the bias within that period.
    """
    _move(level[JUMPED], level[STEADY], min(windows / LATELY, 1.0), 0.0)
    _move(level[STEADY], level[JUMPED], min(JUMPS_PER_WINDOW * windows, MOST_HAZARD), JUMP_VARIANCE)
    least, own_noise = np.inf, other + 1 / information
    for own in level:
        for m in range(own.shape[1]):
            kept, bursts = exp(-hours / BANK[MEMORY, m]), BANK[BURSTS, m]
            burst, covariance = kept * own[BURST, m], kept * own[COVARIANCE, m]
            var_burst = kept * kept * (own[VAR_BURST, m] - bursts) + bursts
            to_lasting, to_burst = own[VAR_LASTING, m] + covariance, var_burst + covariance
            precision = 1 / (to_lasting + to_burst + BANK[NOISE, m] + bias + own_noise)
            innovation = estimate - own[LASTING, m] - burst
            own[LASTING, m] += to_lasting * precision * innovation
            own[BURST, m] = burst + to_burst * precision * innovation
            own[VAR_LASTING, m] -= to_lasting * to_lasting * precision
            own[COVARIANCE, m] = covariance - to_lasting * to_burst * precision
            own[VAR_BURST, m] = var_burst - to_burst * to_burst * precision
            own[WITHIN, m] = estimate - own_noise * precision * innovation
            own[MISFIT, m] = precision * innovation * innovation / 2
            own[WEIGHT, m] *= math.sqrt(precision)
        for m in range(own.shape[1]):
            least = min(least, own[MISFIT, m])
    total = 0.0
    for own in level:
        for m in range(own.shape[1]):
            own[WEIGHT, m] *= exp(max(least - own[MISFIT, m], -200.0))
            total += own[WEIGHT, m]
    within, switching, new_total = 0.0, SWITCHING * min(information, 1.0), 0.0
    for m in range(level.shape[2]):
        weight = (level[STEADY, WEIGHT, m] + level[JUMPED, WEIGHT, m]) / total
        factor = (1 + switching * PRIOR[m] / weight) / total
        for own in level:
            own[WEIGHT, m] *= factor
            within, new_total = within + own[WEIGHT, m] * own[WITHIN, m], new_total + own[WEIGHT, m]
    for own in level:
        for m in range(own.shape[1]):
            own[WEIGHT, m] /= new_total
    return within / new_total


@loop_kernel
def _move(source: Floats, target: Floats, chance: float, variance: float) -> None:
    """Move a share of each filter's weight to its partner, which matches the mixture's moments."""
    for m in range(source.shape[1]):
        moved = chance * source[WEIGHT, m]
        share = moved / (target[WEIGHT, m] + moved + 1e-300)
        lasting = source[LASTING, m] - target[LASTING, m]
        burst = source[BURST, m] - target[BURST, m]
        gap = source[VAR_LASTING, m] + variance - target[VAR_LASTING, m]
        target[VAR_LASTING, m] += share * (gap + (1 - share) * lasting * lasting)
        gap = source[COVARIANCE, m] - target[COVARIANCE, m]
        target[COVARIANCE, m] += share * (gap + (1 - share) * lasting * burst)
        gap = source[VAR_BURST, m] - target[VAR_BURST, m]
        target[VAR_BURST, m] += share * (gap + (1 - share) * burst * burst)
        target[LASTING, m] += share * lasting
        target[BURST, m] += share * burst
        source[WEIGHT, m] -= moved
        target[WEIGHT, m] += moved
