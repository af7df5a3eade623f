"""How far to trust each provisional expert, judged on cohorts whose outcomes are all known.

With w the shares, and s the experts' shifts less their present mix, a cohort's log loss changes by
about variance·(w·s)² / 2 - surprise·(w·s). The shares minimise a fading sum of that. So a stream
whose early reports mislead, say because they come in a weekly file, stops being corrected by them.
"""

import math

import numpy as np

from driftcal.calibrators.auto.mixing import Mix, add_evidence, choose_shares, fade, new_mix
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
from driftcal.live.provisional import CERTAIN, N_EXPERTS, STEP
from driftcal.live.shrinkage import response

_KEPT = 1 - 1 / (30 * PER_WINDOW)


class Hindsight(Part):
    """The experts' shares, which start wholly on the one that waits for clear evidence."""

    _arrays = ("shares", "_evidence")

    def __init__(self) -> None:
        self.shares, self._start, self._evidence = new_mix(np.eye(N_EXPERTS)[STEP])

    def judge(self, cohorts: Cohorts, horizon: int, silence_is_negative: bool) -> None:
        """Learn from the cohorts that ended by `horizon`, and empty them."""
        mix = Mix(self.shares, self._start, self._evidence)
        if _judge(mix, cohorts.ring, cohorts.sums, horizon // cohorts.span, silence_is_negative):
            choose_shares(mix)


@kernel
def _judge(mix: Mix, ring: Rows, sums: Floats, first_open: int, negative: bool) -> bool:
    n_classes, judged = sums.shape[1], False
    departures = np.empty((N_EXPERTS, n_classes))
    rates, curvature, surprise = np.empty(n_classes), np.empty(n_classes), np.empty(n_classes)
    for place in range(RING):
        events = ring[place]["events"]
        if not events or ring[place]["number"] >= first_open:
            continue
        ring[place]["events"], judged = 0.0, True
        reported = reported_in(sums, place)
        counted = events if negative else reported
        _depart(departures, rates, curvature, sums[place], events, mix.shares)
        for k in range(n_classes):
            surprise[k] = sums[place, k, REPORTED] - counted * rates[k]
            curvature[k] *= counted * rates[k]
        surprise[0] += counted - reported
        fade(mix, _KEPT)
        add_evidence(mix, departures, curvature, surprise, n_classes)
    return judged


@loop_kernel
def _depart(
    departures: Floats,
    rates: Floats,
    responses: Floats,
    cohort: Floats,
    events: float,
    shares: Floats,
) -> None:
    """Write a cohort's mean forecast under the mixed shift, and each expert's shift less that."""
    total = 0.0
    for k in range(rates.size):
        mixed = 0.0
        for expert in range(N_EXPERTS):
            mixed += shares[expert] * cohort[k, SHIFTS + expert] / events
        for expert in range(N_EXPERTS):
            departures[expert, k] = cohort[k, SHIFTS + expert] / events - mixed
        responses[k] = response(events, cohort[k, AT_ISSUE], cohort[k, AT_ISSUE_VARIANCE])
        rates[k] = cohort[k, AT_ISSUE] * math.exp(responses[k] * mixed)
        total += rates[k]
    for k in range(rates.size):
        rates[k] /= total
    for expert in range(N_EXPERTS):
        common = 0.0  # Moving every class alike changes nothing.
        for k in range(rates.size):
            common += rates[k] * departures[expert, k]
        for k in range(rates.size):
            departures[expert, k] -= common


@loop_kernel
def blend(weights: Floats, shifts: Floats, shares: Floats, trust: float) -> None:
    """Write the weight of each class that the experts together propose.

    Whatever `trust` in the delays falls short of 1 goes to the expert that does without them.
    """
    for k in range(len(shifts)):
        shift = (1.0 - trust) * shifts[k, CERTAIN]
        for expert in range(N_EXPERTS):
            shift += trust * shares[expert] * shifts[k, expert]
        weights[0, k] = math.exp(shift)
