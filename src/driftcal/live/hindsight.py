"""How far to trust each provisional expert, judged on cohorts whose outcomes are all known.

With s the experts' shifts and w their shares, a cohort's log loss changes by about
variance·(w·s)² / 2 - surprise·(w·s). The shares minimise a fading sum of that. So a stream whose
early reports mislead, say because they come in a weekly file, soon stops being corrected by them.
"""

import math

import numpy as np

from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.types import Floats
from driftcal.live.cohorts import (
    AT_ISSUE,
    AT_ISSUE_VARIANCE,
    PER_WINDOW,
    REPORTED,
    RING,
    SHIFTS,
    Cohorts,
    reported_in,
)
from driftcal.live.ids import Rows
from driftcal.live.part import Part
from driftcal.live.provisional import N_EXPERTS, STEP
from driftcal.live.shrinkage import response

_KEPT = 1 - 1 / (30 * PER_WINDOW)
_RIDGE = 5.0
_EXCHANGES = 8


class Hindsight(Part):
    """The experts' shares, which start wholly on the one that waits for clear evidence."""

    _arrays = ("shares", "_curvature", "_pull")

    def __init__(self) -> None:
        self.shares = np.zeros(N_EXPERTS)
        self.shares[STEP] = 1.0
        self._curvature, self._pull = np.zeros((N_EXPERTS, N_EXPERTS)), np.zeros(N_EXPERTS)

    def judge(self, cohorts: Cohorts, horizon: int, silence_is_negative: bool) -> None:
        """Learn from the cohorts that ended by `horizon`, and empty them."""
        first_open = horizon // cohorts.span
        model = (self._curvature, self._pull)
        if _judge(*model, cohorts.ring, cohorts.sums, first_open, silence_is_negative):
            _choose(self.shares, *model)


@kernel
def _judge(
    curvature: Floats, pull: Floats, ring: Rows, sums: Floats, first_open: int, negative: bool
) -> bool:
    shifts, judged = np.empty(N_EXPERTS), False
    for place in range(RING):
        events = ring[place]["events"]
        if not events or ring[place]["number"] >= first_open:
            continue
        ring[place]["events"], judged = 0.0, True
        reported, mean = reported_in(sums, place), np.zeros(N_EXPERTS)
        counted = events if negative else reported
        for expert in range(N_EXPERTS):
            pull[expert] *= _KEPT
            for other in range(N_EXPERTS):
                curvature[expert, other] *= _KEPT
            for k in range(sums.shape[1]):  # Moving every class alike changes nothing.
                mean[expert] += sums[place, k, AT_ISSUE] / events * sums[place, k, SHIFTS + expert]
        for k in range(sums.shape[1]):
            at_issue = sums[place, k, AT_ISSUE]
            expected = at_issue * counted / events
            observed = sums[place, k, REPORTED] + (counted - reported if k == 0 else 0.0)
            weight = expected * response(events, at_issue, sums[place, k, AT_ISSUE_VARIANCE])
            for expert in range(N_EXPERTS):
                shifts[expert] = (sums[place, k, SHIFTS + expert] - mean[expert]) / events
            for expert in range(N_EXPERTS):
                pull[expert] += (observed - expected) * shifts[expert]
                for other in range(N_EXPERTS):
                    curvature[expert, other] += weight * shifts[expert] * shifts[other]
    return judged


@loop_kernel
def _choose(shares: Floats, curvature: Floats, pull: Floats) -> None:
    """Move share from the expert that most wants less to the one that most wants more."""
    for _ in range(_EXCHANGES):
        giver, taker, highest, lowest = 0, 0, -math.inf, math.inf
        for expert in range(N_EXPERTS):
            slope = _RIDGE * (shares[expert] - (expert == STEP)) - pull[expert]
            for other in range(N_EXPERTS):
                slope += curvature[expert, other] * shares[other]
            if shares[expert] > 0.0 and slope > highest:
                giver, highest = expert, slope
            if slope < lowest:
                taker, lowest = expert, slope
        bend = curvature[giver, giver] + curvature[taker, taker] - 2 * curvature[giver, taker]
        moved = min((highest - lowest) / (max(bend, 0.0) + 2 * _RIDGE), shares[giver])
        shares[giver] -= moved
        shares[taker] += moved


@loop_kernel
def blend(weights: Floats, shifts: Floats, shares: Floats) -> None:
    """Write the weight of each class that the experts together propose."""
    for k in range(len(shifts)):
        shift = 0.0
        for expert in range(N_EXPERTS):
            shift += shares[expert] * shifts[k, expert]
        weights[0, k] = math.exp(shift)
