"""How long each class of outcome takes to be reported, and whether the window covers that."""

import math

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, kernel, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import split
from driftcal.live.part import Part
from driftcal.live.status import ACCEPTED, EXPIRED, UNKNOWN

DELAY_BINS = 512
NEVER = DELAY_BINS
"""The bin of an outcome that was not reported."""

_MIN_MEMORY = 200.0  # Outcomes of one class.
_LATE_MEMORY = 500.0
_MIN_LATE = 9.0
LATE_SHARE = 0.05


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
        since: When the first of the events was issued.
    """

    _arrays = ("_counts", "_coverage", "silence", "known", "since")

    def __init__(self, n_classes: int) -> None:
        self._counts = np.zeros((n_classes, NEVER + 1))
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
        _count(self._counts, outcomes, bins, kept)
        _tabulate(self.silence, self.known, self._counts, self._coverage[0] / self._coverage[1])


@kernel
def _count(counts: Floats, outcomes: Floats, bins: NDArray[np.int16], kept: float) -> None:
    added = np.zeros(counts.shape)
    for row in range(outcomes.size):
        k, upper = split(outcomes[row])
        added[k, bins[row]] += 1.0 - upper
        if upper:
            added[k + 1, bins[row]] += upper
    for k in range(len(counts)):
        kept_of_class = max(kept, math.exp(-added[k].sum() / _MIN_MEMORY))
        for delay in range(counts.shape[1]):
            counts[k, delay] = kept_of_class * counts[k, delay] + added[k, delay]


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


class Lateness(Part):
    """Watches the share of outcomes that miss their window.

    Each class is watched apart, since losing most of a rare one barely shows in the whole.
    """

    _arrays = ("_recent", "too_late")

    def __init__(self, n_classes: int) -> None:
        self._recent = np.zeros((n_classes, 2))  # Late outcomes, and all outcomes.
        self.too_late = False

    def has_begun(self, outcomes: Floats, verdicts: NDArray[np.uint8]) -> bool:
        """Add outcomes. Returns whether they are now too late, and were not before."""
        was_too_late, worst = self.too_late, _worst_share(self._recent, outcomes, verdicts)
        self.too_late = worst > (LATE_SHARE / 2 if was_too_late else LATE_SHARE)
        return self.too_late and not was_too_late


@loop_kernel
def _worst_share(recent: Floats, outcomes: Floats, verdicts: NDArray[np.uint8]) -> float:
    for row in range(outcomes.size):
        late = verdicts[row] == EXPIRED or verdicts[row] == UNKNOWN
        if late or verdicts[row] == ACCEPTED:
            k = int(outcomes[row] + 0.5)
            recent[k, 0] = recent[k, 0] * (1.0 - 1.0 / _LATE_MEMORY) + late
            recent[k, 1] = recent[k, 1] * (1.0 - 1.0 / _LATE_MEMORY) + 1.0
    worst = 0.0
    for k in range(len(recent)):
        if recent[k, 0] > _MIN_LATE:
            worst = max(worst, recent[k, 0] / recent[k, 1])
    return worst
