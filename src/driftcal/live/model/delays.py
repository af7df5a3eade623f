"""How long outcomes take: F(a), the share of a class that is reported by age a, in windows.

Whenever the feed has caught up, each cohort's reports so far go into a run-off triangle. Once a
cohort has closed its final count is known, and F(a) = Σ reports by age a / Σ final reports. So F
holds for a feed that has just delivered, whether it does so all the time or in a weekly file.

Each class is a channel with its own delays. With many classes, all share one channel.
"""

import math

import numpy as np

from driftcal.core.isotonic import pool_adjacent_violators
from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.cohorts import REPORTED, Cohorts, time_of, window_of, worth_of
from driftcal.live.stored import Stored
from driftcal.live.table import Records

MIN_KNOWN = 10.0
"""With fewer outcomes than this, a channel's delays are taken as unknown."""

_MAX_CHANNELS = 8
_BINS, _POINTS = 128, 512  # Both are even in the square root of age, to tell short delays apart.
_MEMORY = 4.0  # In windows,
_MIN_MEMORY = 200.0  # or in outcomes if that is longer.

_SO_FAR, _ROWS = range(2)  # The triangle, by cohort: reports, and how many rows there were.
_EARLY, _FINAL, _AGE, _LOOKS = range(4)  # The same for closed cohorts, and the mean age.


class Delays(Stored):
    """The delays of each channel.

    Attributes:
        triangle: By slot, channel and age, the reports so far.
        shares: F for each channel, for `share_by` to read.
        known: How many outcomes each channel's F rests on.
        experience: How many windows' worth of cohorts have closed.
    """

    _arrays = ("shares", "known", "experience", "run_off", "coverage")

    def __init__(self, cohorts: Cohorts, n_classes: int, is_negative: bool) -> None:
        self._cohorts, self.is_negative = cohorts, is_negative
        self.n_channels = n_classes if n_classes <= _MAX_CHANNELS else 1
        self.triangle = cohorts.table.column("triangle", np.float32, self.n_channels, _BINS, 2)
        self.forget()

    def forget(self) -> None:
        """Start again."""
        self.shares = np.zeros((self.n_channels, _POINTS + 1))
        self.known, self.experience = np.zeros(self.n_channels), 0.0
        self.run_off = np.zeros((self.n_channels, _BINS, 4))
        self.coverage = np.zeros(2)  # The weight that had an outcome, and all the weight.

    @property
    def channels(self) -> range:
        """The channels that count. Where silence is a negative, reports of negatives do not."""
        return range(self.is_negative, self.n_channels)

    def by_channel(self, by_class: Floats) -> Floats:
        """A new table with a column for each channel, from one with a column for each class."""
        return by_class.copy() if self.n_channels > 1 else by_class.sum(axis=1, keepdims=True)

    def learn(self, slots: Ints, can_fall: bool) -> None:
        """Learn from cohorts that have closed, and were heard out.

        Where outcomes are taken back F `can_fall`, and may pass 1 on the way.
        """
        cohorts = self._cohorts
        weight, final = cohorts.records["weight"], self.by_channel(cohorts.sums[slots, :, REPORTED])
        closed = weight[slots].sum()
        if closed <= 0:
            return
        windows = closed / weight[cohorts.active].sum()
        self.experience += windows
        self.coverage *= math.exp(-windows / _MEMORY)
        self.coverage += closed if self.is_negative else final.sum(), closed
        for channel in self.channels:
            self.known[channel] = _fold(
                self.run_off[channel],
                self.triangle,
                cohorts.records,
                slots,
                final,
                channel,
                self.known[channel],
                windows,
            )
        self.tabulate(can_fall)

    def tabulate(self, can_fall: bool = False) -> None:
        """Work out F from the run-off. A class that is too rare takes the commonest one's."""
        coverage = min(self.coverage[0] / self.coverage[1], 1.0)
        for channel in self.channels:
            source = channel if self.known[channel] >= MIN_KNOWN else self.known.argmax()
            _tabulate(self.shares[channel], self.run_off[source], coverage, can_fall)

    def adopt(self, channel: int, ages: Floats, shares: Floats, known: float) -> None:
        """Start a channel from an F that was learned elsewhere."""
        bin_ages = (np.arange(_BINS) / _BINS) ** 2
        early, ones = known * np.interp(bin_ages, ages, shares), np.ones(_BINS)
        self.run_off[channel] = np.column_stack([early, known * ones, bin_ages, ones])
        self.known[channel] = known


@formula
def share_by(shares: Floats, age: float) -> float:
    """F at an age, in windows."""
    if age < 0.0:
        return 0.0
    place = _POINTS * math.sqrt(min(age, 1.0))
    below = min(int(place), _POINTS - 1)
    return float(shares[below] + (place - below) * (shares[below + 1] - shares[below]))


@formula
def of_channel(by_class: Floats, channel: int, n_channels: int) -> float:
    """A channel's part of some sums."""
    total = 0.0
    for k in range(channel, channel + 1 if n_channels > 1 else by_class.size):
        total += by_class[k]
    return total


@formula
def record(triangle: Floats, run_off: Floats, cohort: np.void, reported: float, now: int) -> None:
    """Enter what a cohort had reported on one channel, at a time when the feed had caught up."""
    age = max((now - time_of(cohort)) / window_of(cohort), 0.0)
    if age < 1.0:
        place = int(_BINS * math.sqrt(age))
        triangle[place, _SO_FAR] += reported
        triangle[place, _ROWS] += cohort["rows"]
        run_off[place, _AGE] += age
        run_off[place, _LOOKS] += 1.0


@with_fixed_types
@loop_kernel
def _fold(
    run_off: Floats,
    triangle: Floats,
    cohorts: Records,
    slots: Ints,
    final: Floats,
    channel: int,
    known: float,
    windows: float,
) -> float:
    """Fade the run-off and add closed cohorts to it. Returns how many outcomes it then rests on."""
    added = 0.0
    for i, slot in enumerate(slots):
        added += max(final[i, channel], 0.0) * worth_of(cohorts[slot])
    kept = math.exp(-min(windows / _MEMORY, added / _MIN_MEMORY))
    for place in range(_BINS):
        for column in range(run_off.shape[1]):
            run_off[place, column] *= kept
        for i, slot in enumerate(slots):
            looks = triangle[slot, channel, place, _ROWS] / cohorts[slot]["rows"]
            run_off[place, _EARLY] += triangle[slot, channel, place, _SO_FAR]
            run_off[place, _FINAL] += looks * final[i, channel]
    return kept * known + added


@with_fixed_types
@kernel
def _tabulate(shares: Floats, run_off: Floats, coverage: float, can_fall: bool) -> None:
    """Straight lines through the isotonic fit of early / final, from 0 at first to 1 at the end."""
    places, fitted, weights = np.zeros(_BINS + 2), np.zeros(_BINS + 2), np.empty(_BINS)
    n = 0
    for row in run_off:
        if row[_FINAL] > 1e-9 and row[_LOOKS] > 1e-9:
            places[n + 1] = _POINTS * math.sqrt(row[_AGE] / row[_LOOKS])
            fitted[n + 1], weights[n] = row[_EARLY] / row[_FINAL], row[_FINAL]
            n += 1
    if not can_fall:
        pool_adjacent_violators(fitted[1 : n + 1], weights[:n], np.empty(n, np.int64))
    places[n + 1], fitted[n + 1], knot = _POINTS + 1e-9, 1.0, 0
    for point in range(_POINTS + 1):
        while knot < n and places[knot + 1] <= point:
            knot += 1
        part = (point - places[knot]) / (places[knot + 1] - places[knot])
        share = fitted[knot] + part * (fitted[knot + 1] - fitted[knot])
        shares[point] = coverage * min(max(share, 0.0), 1.0 + can_fall)
    shares[_POINTS] = coverage
