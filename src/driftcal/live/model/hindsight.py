"""How far to trust each expert on the level, judged on cohorts whose outcomes are all known.

With w the shares, and s the experts' shifts less their present mix, a cohort's log loss changes by
about variance·(w·s)² / 2 - surprise·(w·s). The shares minimise a fading sum of that. So a stream
whose early reports mislead stops being corrected by them.
"""

import math

import numpy as np

from driftcal.calibrators.auto.mixing import Mix, add_evidence, choose_shares, fade, new_mix
from driftcal.core.jit import kernel, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cohorts import EXPECTED, REPORTED, VARIANCE, Cohorts, worth_of
from driftcal.live.model.level import CERTAIN, N_EXPERTS, STEPS
from driftcal.live.model.shrinkage import response
from driftcal.live.settings import PER_WINDOW
from driftcal.live.stored import Stored
from driftcal.live.table import Records

_KEPT = 1 - 1 / (30 * PER_WINDOW)
_CAUTION = 0.75  # Neighbouring cohorts share their luck, so each counts for less.
_LARGEST_STAKE = 8.0  # Of one cohort: a single false step must not silence the expert on steps.


class Hindsight(Stored):
    """The experts' shares, which start wholly on the one that waits for clear evidence."""

    _arrays = ("shares", "evidence")

    def __init__(self, cohorts: Cohorts) -> None:
        self._cohorts, table = cohorts, cohorts.table
        # By slot: the sum over rows of each expert's shift of each class, and how many rows.
        self._proposed = table.column("proposed", float, cohorts.sums.shape[1], N_EXPERTS)
        self._n_noted = table.column("n_noted", float)
        self.shares, self._start, self.evidence = new_mix(np.eye(N_EXPERTS)[STEPS])

    def version_to_note(self) -> int:
        """A version that has rows just counted, or -1."""
        return _first_unnoted(self._n_noted, self._cohorts.records)

    def note(self, version: int, shifts: Floats | None) -> None:
        """Note what the experts proposed for those rows, if anything."""
        shifts = np.zeros(self._proposed.shape[1:]) if shifts is None else shifts
        _note(self._proposed, self._n_noted, self._cohorts.records, version, shifts)

    def judge(self, slots: Ints, silence_is_negative: bool) -> None:
        """Learn from cohorts that have closed, and were heard out."""
        mix, cohorts = Mix(self.shares, self._start, self.evidence), self._cohorts
        _judge(mix, cohorts.records, cohorts.sums, self._proposed, slots, silence_is_negative)
        choose_shares(mix)


@with_fixed_types
@loop_kernel
def _first_unnoted(n_noted: Floats, cohorts: Records) -> int:
    for slot in range(cohorts.size):
        if cohorts[slot]["rows"] != n_noted[slot]:
            return int(cohorts[slot]["version"])
    return -1


@with_fixed_types
@loop_kernel
def _note(
    proposed: Floats, n_noted: Floats, cohorts: Records, version: int, shifts: Floats
) -> None:
    for slot in range(cohorts.size):
        n_new = cohorts[slot]["rows"] - n_noted[slot]
        if n_new and cohorts[slot]["version"] == version:
            n_noted[slot] += n_new
            for k in range(len(shifts)):
                for expert in range(N_EXPERTS):
                    proposed[slot, k, expert] += n_new * shifts[k, expert]


@with_fixed_types
@kernel
def _judge(
    mix: Mix, cohorts: Records, sums: Floats, proposed: Floats, slots: Ints, negative: bool
) -> None:
    n_classes = sums.shape[1]
    departures = np.empty((N_EXPERTS, n_classes))
    rates, curvature, surprise = np.empty(n_classes), np.empty(n_classes), np.empty(n_classes)
    for slot in slots:
        events, worth, reported = cohorts[slot]["weight"], _CAUTION * worth_of(cohorts[slot]), 0.0
        if events < 1e-9:
            continue
        for k in range(n_classes):
            reported += sums[slot, k, REPORTED]
        counted = events if negative else reported
        _depart(departures, rates, curvature, cohorts[slot], sums[slot], proposed[slot], mix.shares)
        stake = 0.0
        for k in range(n_classes):
            curvature[k] *= counted * rates[k]
            cautious = departures[STEPS, k] - departures[CERTAIN, k]
            stake += worth * curvature[k] * cautious * cautious
        worth /= 1.0 + stake / _LARGEST_STAKE
        for k in range(n_classes):
            surprise[k] = worth * (sums[slot, k, REPORTED] - counted * rates[k])
            curvature[k] *= worth
        surprise[0] += worth * (counted - reported)
        fade(mix, _KEPT)
        add_evidence(mix, departures, curvature, surprise, n_classes)


@loop_kernel
def _depart(
    departures: Floats,
    rates: Floats,
    responses: Floats,
    cohort: np.void,
    sums: Floats,
    proposed: Floats,
    shares: Floats,
) -> None:
    """Write a cohort's mean forecast under the mixed shift, and each expert's shift less that."""
    total = 0.0
    for k in range(rates.size):
        mixed = 0.0
        for expert in range(N_EXPERTS):
            mixed += shares[expert] * proposed[k, expert] / cohort["rows"]
        for expert in range(N_EXPERTS):
            departures[expert, k] = proposed[k, expert] / cohort["rows"] - mixed
        responses[k] = response(cohort["weight"], sums[k, EXPECTED], sums[k, VARIANCE])
        rates[k] = max(sums[k, EXPECTED], 0.0) * math.exp(responses[k] * mixed)
        total += rates[k]
    for k in range(rates.size):
        rates[k] /= total
    for expert in range(N_EXPERTS):
        common = 0.0  # Moving every class alike changes nothing.
        for k in range(rates.size):
            common += rates[k] * departures[expert, k]
        for k in range(rates.size):
            departures[expert, k] -= common


@with_fixed_types
@loop_kernel
def blend(level: Floats, shifts: Floats, shares: Floats, trust: float) -> None:
    """Write the shift of each class that the experts together propose.

    Whatever `trust` in the delays falls short of 1 goes to the expert that does without them.
    """
    for k in range(len(shifts)):
        shift = (1.0 - trust) * shifts[k, CERTAIN]
        for expert in range(N_EXPERTS):
            shift += trust * shares[expert] * shifts[k, expert]
        level[k] = shift
