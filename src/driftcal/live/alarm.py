"""A Shiryaev-Roberts alarm on forecasts and their outcomes, taken in issue order.

Let q be the forecast moved to the edge of the tolerance, and r be q with its odds multiplied by c.
E = r/q on a positive, or (1 - r)/(1 - q) on a negative, has a mean of at most 1 while the truth is
within the tolerance. So M = (M + 1)·E grows by at most 1 an event on average, and so does the mean
of M over several alternatives: it takes at least n events, on average, to reach n.
"""

import numpy as np

from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.mathematics import scale_odds
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.clock import SECOND
from driftcal.live.ids import Rows
from driftcal.live.part import Part, require
from driftcal.live.status import AlarmStatus

_DIRECTIONS = ("too low", "too high", "too timid", "too extreme")
# For each direction, whether the truth is above the forecast: for low forecasts, and for high.
_TRUTH_IS_ABOVE = np.array([[1, 1], [0, 0], [0, 1], [1, 0]])
_SIZES = np.array([1.04, 1.15, 1.5, 3.0])
_FACTORS = np.array([1 / _SIZES, _SIZES])
_N_SIZES, _N_DIRECTIONS = _SIZES.size, len(_DIRECTIONS)

_ALL_CLEAR = 1e-3
_PIVOT_MEMORY = 200.0

_WATCH = np.dtype(
    [
        ("pivot", "f8"),  # Parts low forecasts from high: their mean, weighted by q·(1 - q).
        ("pivot_weight", "f8"),
        ("support", "f8"),  # While active, the likelihood ratio since its peak; otherwise 0.
        ("since", "f8"),
        ("raised", "f8"),
        ("count", "i8"),
        ("direction", "i8"),
        ("size", "i8"),
    ]
)


class Alarm(Part):
    """Fires when the evidence reaches the threshold, and clears once that error is refuted."""

    _arrays = ("_watch", "_evidence", "_onsets")

    def __init__(self, false_alarm_every: float, tolerance: float) -> None:
        self._settings = (false_alarm_every, 1.0 + tolerance)
        self._watch: Rows = np.zeros(1, _WATCH)
        self._evidence = np.zeros((_N_DIRECTIONS, _N_SIZES))
        # M sums one term for each time the error may have begun. This weights those by the time.
        self._onsets = np.zeros((_N_DIRECTIONS, _N_SIZES))

    def watch(self, forecasts: Floats, outcomes: Floats, times: Ints) -> None:
        """Take in events."""
        state = (self._watch, self._evidence, self._onsets)
        _watch(*state, forecasts, outcomes, times, *self._settings)

    def status(self) -> AlarmStatus:
        """Whether it is active, and the latest time it fired."""
        watch = self._watch[0]
        if not watch["count"]:
            return AlarmStatus(active=False, count=0)
        return AlarmStatus(
            active=bool(watch["support"]),
            count=int(watch["count"]),
            direction=_DIRECTIONS[watch["direction"]],
            since=float(watch["since"]) / SECOND,
            raised=float(watch["raised"]) / SECOND,
        )

    def restore(self, state: State) -> None:
        super().restore(state)
        direction, size = self._watch[0]["direction"], self._watch[0]["size"]
        require(0 <= direction < _N_DIRECTIONS and 0 <= size < _N_SIZES, "the alarm is astray")


@kernel
def _watch(
    watches: Rows,
    evidence: Floats,
    onsets: Floats,
    forecasts: Floats,
    outcomes: Floats,
    times: Ints,
    threshold: float,
    slack: float,
) -> None:
    watch, ratios = watches[0], np.empty((2, _N_SIZES))
    for row in range(forecasts.size):
        q, y, time = forecasts[row], outcomes[row], float(times[row])
        for above in range(2):
            edge = scale_odds(q, slack if above else 1.0 / slack)
            for size in range(_N_SIZES):
                gain = _FACTORS[above, size] - 1.0
                ratios[above, size] = (1.0 + y * gain) / (1.0 + edge * gain)
        high, weight = int(q > watch["pivot"]), q * (1.0 - q) + 1e-300
        watch["pivot_weight"] = min(watch["pivot_weight"] + weight, _PIVOT_MEMORY)
        watch["pivot"] += (q - watch["pivot"]) * (weight / watch["pivot_weight"])
        if watch["support"]:
            ratio = ratios[_TRUTH_IS_ABOVE[watch["direction"], high], watch["size"]]
            support = min(watch["support"] * ratio, 1.0)
            watch["support"] = support if support > _ALL_CLEAR else 0.0
            continue
        total = 0.0
        for direction in range(_N_DIRECTIONS):
            above = _TRUTH_IS_ABOVE[direction, high]
            for size in range(_N_SIZES):
                evidence[direction, size] = (evidence[direction, size] + 1.0) * ratios[above, size]
                onsets[direction, size] = (onsets[direction, size] + time) * ratios[above, size]
                total += evidence[direction, size]
        if total >= threshold * evidence.size:
            _fire(watches, evidence, onsets, time)


@loop_kernel
def _fire(watches: Rows, evidence: Floats, onsets: Floats, time: float) -> None:
    """Record the likeliest alternative and the mean time of its onset, and start afresh."""
    watch, strongest = watches[0], 0.0
    for direction in range(_N_DIRECTIONS):
        for size in range(_N_SIZES):
            if evidence[direction, size] > strongest:
                strongest = evidence[direction, size]
                watch["direction"], watch["size"] = direction, size
                watch["since"] = onsets[direction, size] / strongest
            evidence[direction, size] = onsets[direction, size] = 0.0
    watch["support"], watch["raised"] = 1.0, time
    watch["count"] += 1
