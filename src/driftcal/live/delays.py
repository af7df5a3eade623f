"""How long each class of outcome takes to be reported, and how steady that is."""

import math

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import split
from driftcal.live.part import Part

DELAY_BINS = 512
NEVER = DELAY_BINS
"""The bin of an outcome that was not reported."""

_MIN_MEMORY = 200.0  # Outcomes of one class.
_BATCHED = 0.3  # Successive delays correlate at 0.8 if held over weekends, and 0.1 for flights.
_BY_CHANCE = 3.0  # Standard errors.

# For each class, in issue order: the latest bin, and a fading sum of squared steps between bins.
_LATEST, _SQUARES = range(2)


@formula
def delay_bin(share_of_window: float) -> int:
    """Bins are even in the square root of the delay, so that short delays are told apart."""
    if not share_of_window > 0.0:
        return 0
    return int(min(DELAY_BINS * math.sqrt(share_of_window), DELAY_BINS - 1.0))


class Delays(Part):
    """The distribution of delays in each class.

    Attributes:
        silence: For each bin and class, the chance that an outcome is still unreported after it.
        known: For each class, how many outcomes tell its delays from those of the others.
            It is 0 while reports come in batches, since no one distribution then fits a cohort.
        since: When the first of the events was issued.
    """

    _arrays = ("_counts", "_steps", "_coverage", "silence", "known", "since")

    def __init__(self, n_classes: int) -> None:
        self._counts = np.zeros((n_classes, NEVER + 1))
        self._steps = np.tile([-1.0, 0.0], (n_classes, 1))  # No bin yet.
        self._coverage = np.zeros(2)  # Events with an outcome, and all events.
        self.silence = np.ones((DELAY_BINS, n_classes))
        self.known = np.zeros(n_classes)
        self.since = math.inf

    def learn(
        self, outcomes: Floats, bins: NDArray[np.int16], times: Ints, dropped: int, kept: float
    ) -> None:
        """Add events, and `dropped` more that had no outcome. Keep this share of the past."""
        if times.size:
            self.since = min(self.since, float(times[0]))
        self._coverage *= kept
        self._coverage += (outcomes.size, outcomes.size + dropped)
        correlation = _count(self._counts, self._steps, outcomes, bins, kept)
        _tabulate(self.silence, self.known, self._counts, self._coverage[0] / self._coverage[1])
        if correlation > _BATCHED:
            self.known[:] = 0.0


@kernel
def _count(
    counts: Floats, steps: Floats, outcomes: Floats, bins: NDArray[np.int16], kept: float
) -> float:
    """Fade the counts and steps, and add to them. Returns the highest class's `_correlation`."""
    added, squares, worst = np.zeros(counts.shape), np.zeros(len(counts)), 0.0
    for row in range(outcomes.size):
        lower, upper = split(outcomes[row])
        for k in range(lower, lower + 1 + (upper > 0.0)):
            share = upper if k > lower else 1.0 - upper
            added[k, bins[row]] += share
            if steps[k, _LATEST] >= 0:
                squares[k] += share * (bins[row] - steps[k, _LATEST]) ** 2
            steps[k, _LATEST] = bins[row]
    for k in range(len(counts)):
        kept_of_class = max(kept, math.exp(-added[k].sum() / _MIN_MEMORY))
        for delay in range(counts.shape[1]):
            counts[k, delay] = kept_of_class * counts[k, delay] + added[k, delay]
        steps[k, _SQUARES] = kept_of_class * steps[k, _SQUARES] + squares[k]
        worst = max(worst, _correlation(counts[k], steps[k, _SQUARES]))
    return worst


@loop_kernel
def _correlation(counts: Floats, squared_steps: float) -> float:
    """The correlation of successive delays, 1 - E[step²] / (2·variance), less chance."""
    n = total = squares = 0.0
    for delay in range(counts.size):
        n += counts[delay]
        total += counts[delay] * delay
        squares += counts[delay] * delay * delay
    if not n or squares / n - (total / n) ** 2 < 1.0:  # All are within about a bin.
        return 0.0
    return 1.0 - squared_steps / (2.0 * (squares - total * total / n)) - _BY_CHANCE / math.sqrt(n)


@loop_kernel
def _tabulate(silence: Floats, known: Floats, counts: Floats, coverage: float) -> None:
    total = 0.0
    for k in range(len(counts)):
        reported, known[k] = 0.0, counts[k].sum()
        scale = coverage / known[k] if known[k] else 0.0
        for delay in range(DELAY_BINS):
            reported += counts[k, delay]
            silence[delay, k] = max(1.0 - scale * reported, 0.0)
        total += known[k]
    for k in range(len(counts)):
        known[k] = min(known[k], total - known[k])
