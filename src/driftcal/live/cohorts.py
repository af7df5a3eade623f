"""One model version's open forecasts, summed by when they were issued.

A cohort is the forecasts of one 128th of a window. They are about equally old, so the delay
distribution says how many of their outcomes should have been reported by now.
"""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import chance_of, split
from driftcal.live.ids import Rows
from driftcal.live.part import Part

PER_WINDOW = 128
RING = 2 * PER_WINDOW

COHORT = np.dtype([("number", "i8"), ("events", "f8"), ("lateness", "f8")])
"""`lateness` sums how long after the cohort's start its forecasts were issued."""

# For each cohort and class: Σq and Σq·(1 - q) before the provisional correction; Σq as the
# calibrator would have it now; outcomes reported; then the sum of each expert's shifts.
AT_ISSUE, AT_ISSUE_VARIANCE, PRESENT, REPORTED, SHIFTS = range(5)


@formula
def cohort_span(window: int) -> int:
    """How long one cohort lasts."""
    return -(-window // PER_WINDOW)


class Cohorts(Part):
    """A ring of cohorts. Cohort c starts at c·span, and has place c % RING.

    Attributes:
        heard: When each class was last reported, for this version or any other.
    """

    _arrays = ("ring", "sums", "heard")

    def __init__(self, window: int, n_classes: int, n_experts: int) -> None:
        self.span = cohort_span(window)
        self.ring: Rows = np.zeros(RING, COHORT)
        self.sums = np.zeros((RING, n_classes, SHIFTS + n_experts))
        self.heard = np.full(n_classes, -np.inf)

    def add(
        self, times: Ints, forecasts: Floats, wanted: NDArray[np.bool_], shifts: Floats
    ) -> None:
        """Add the wanted forecasts, and the shifts that the experts proposed for them."""
        _add(self.ring, self.sums, self.span, times, forecasts, wanted, shifts)

    def report(self, rows: Rows, positions: Ints, version: int, time: int) -> int:
        """Add the outcomes just entered at these rows, if they are this version's. Counts them."""
        return _report(self.ring, self.sums, self.heard, self.span, rows, positions, version, time)

    def rescale(self, ratios: Floats) -> None:
        """Follow the calibrator, whose mean forecast of each class has moved by these ratios."""
        _rescale(self.ring, self.sums, ratios)

    def drop_before(self, horizon: int) -> None:
        """Empty the cohorts that began before `horizon`."""
        self.ring["events"][self.ring["number"] * self.span < horizon] = 0.0


@loop_kernel
def _add(
    ring: Rows,
    sums: Floats,
    span: int,
    times: Ints,
    forecasts: Floats,
    wanted: NDArray[np.bool_],
    shifts: Floats,
) -> None:
    start = 0
    while start < times.size:
        number, stop = times[start] // span, start
        events = lateness = 0.0
        while stop < times.size and 0 <= times[stop] - number * span < span:
            events += wanted[stop]
            lateness += wanted[stop] * (times[stop] - number * span)
            stop += 1
        place = number % RING
        if events:
            _claim(ring, sums, number)
            ring[place]["events"] += events
            ring[place]["lateness"] += lateness
            for k in range(sums.shape[1]):
                expected = variance = 0.0
                for row in range(start, stop):
                    q = wanted[row] * chance_of(k, forecasts, row)
                    expected += q
                    variance += q * (1.0 - q)
                sums[place, k, AT_ISSUE] += expected
                sums[place, k, AT_ISSUE_VARIANCE] += variance
                sums[place, k, PRESENT] += expected
                for expert in range(shifts.shape[1]):
                    sums[place, k, SHIFTS + expert] += events * shifts[k, expert]
        start = stop


@formula
def _claim(ring: Rows, sums: Floats, number: int) -> None:
    cohort = ring[number % RING]
    if cohort["number"] != number or not cohort["events"]:
        cohort["number"], cohort["events"], cohort["lateness"] = number, 0.0, 0.0
        for k in range(sums.shape[1]):
            for column in range(sums.shape[2]):
                sums[number % RING, k, column] = 0.0


@loop_kernel
def _report(
    ring: Rows,
    sums: Floats,
    heard: Floats,
    span: int,
    rows: Rows,
    positions: Ints,
    version: int,
    time: int,
) -> int:
    count = number = 0
    for position in positions:
        row = rows[position]
        k, upper = split(row["outcome"])
        if heard[k] < time:
            heard[k] = time
        if upper and heard[k + 1] < time:
            heard[k + 1] = time
        if not 0 <= row["time"] - number * span < span:  # Spares most rows a slow division.
            number = row["time"] // span
        if row["version"] == version and ring[number % RING]["number"] == number:
            sums[number % RING, k, REPORTED] += 1.0 - upper
            if upper:
                sums[number % RING, k + 1, REPORTED] += upper
            count += 1
    return count


@loop_kernel
def _rescale(ring: Rows, sums: Floats, ratios: Floats) -> None:
    for place in range(RING):
        if ring[place]["events"]:
            total = 0.0
            for k in range(ratios.size):
                total += sums[place, k, PRESENT] * ratios[k]
            for k in range(ratios.size):
                sums[place, k, PRESENT] *= ratios[k] * ring[place]["events"] / total


@formula
def is_open(ring: Rows, number: int, span: int, horizon: int) -> bool:
    """Whether a cohort has forecasts, none of which can have closed."""
    cohort = ring[number % RING]
    return bool(cohort["number"] == number and cohort["events"] > 0 and number * span >= horizon)


@formula
def reported_in(sums: Floats, place: int) -> float:
    """How many of a cohort's outcomes have been reported."""
    reported = 0.0
    for k in range(sums.shape[1]):
        reported += sums[place, k, REPORTED]
    return reported
