"""The binary experts: each one's prior, and the process noise with which it forgets."""

import math
from typing import NamedTuple

import numpy as np

from driftcal.calibrators.auto.curves import KNOTS
from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.kernels.lanes import load, root, store
from driftcal.core.types import Floats

# Prior: the scale of the prior covariance. Rates: the variance added per event.
# Start and steady: relative shares in the first mix and in the hedge.
_EXPERTS = np.array(
    [
        # prior, level rate, shape rate, start, steady
        (0, 0, 0, 70, 0),  # The identity.
        (0.03, 1e-9, 1e-9, 4, 0),
        (1, 1e-8, 1e-9, 1, 0),
        (1, 1e-6, 1e-7, 1, 1),
        (1, 1e-5, 3e-7, 1, 1),
        (1, 1e-4, 2e-5, 0.5, 1.5),
        (1, 1e-3, 3e-5, 0.2, 0),
        (1, 1e-2, 1e-3, 0, 0),
        (1, 1e-1, 1e-4, 0, 0),
        (1, 1, 1e-4, 0, 0),
    ]
)
N_EXPERTS = len(_EXPERTS)
PRIOR_SIZES, LEVEL_RATES, SHAPE_RATES, START, STEADY = _EXPERTS.T.copy()
START, STEADY = START / START.sum(), STEADY / STEADY.sum()

_knots_apart = np.abs(np.subtract.outer(np.arange(KNOTS.size), np.arange(KNOTS.size)))
_WIGGLE = np.exp(-_knots_apart / 2)  # The correlation of two knots' departures from a line.
_PRIOR = 1.0 + 0.1 * np.outer(KNOTS, KNOTS) + 0.6 * _WIGGLE  # Level, slope and wiggle.
_MAX_VARIANCE = 4.0


class Experts(NamedTuple):
    """Each expert's Gaussian belief about its curve, and the increasing curve it forecasts with."""

    means: Floats
    covariances: Floats
    curves: Floats


def new_experts() -> Experts:
    """Every expert starts as the identity."""
    identity = np.tile(KNOTS, (N_EXPERTS, 1))
    return Experts(identity, np.multiply.outer(PRIOR_SIZES, _PRIOR), identity.copy())


@loop_kernel
def add_process_noise(
    covariance: Floats, level: float, shape: float, room: Floats, tilt: Floats
) -> None:
    """P ← P + level + shape·(wiggle + a tilt about the best-known knot).

    Both stop growing at a ceiling, so scores that go unseen for ever leave the state finite.
    """
    pivot, least = 0, math.inf
    for knot in range(room.size):
        room[knot] = variance = covariance[knot, knot]
        pivot, least = (knot, variance) if variance < least else (pivot, least)
    level = min(level, max(_MAX_VARIANCE - least, 0.0))
    distance = load(KNOTS) - KNOTS[pivot]
    spread = load(room) - 2.0 * load(covariance[pivot]) + least
    rooms = root(min(shape, 1.0) * (1.0 - spread / (_MAX_VARIANCE + distance * distance)))
    tilts = 0.5 * rooms * distance
    store(room, rooms)
    store(tilt, tilts)
    for i in range(room.size):
        drift = level + room[i] * rooms * load(_WIGGLE[i]) + tilt[i] * tilts
        store(covariance[i], load(covariance[i]) + drift)
