"""A Shiryaev-Roberts alarm on forecasts and their outcomes, taken in issue order.

Let q be the forecast moved to the edge of the tolerance, and r be q with its odds multiplied by c.
E = r/q on a positive, or (1 - r)/(1 - q) on a negative, has a mean of at most 1 while the truth is
within the tolerance. So M = (M + 1)·E grows by at most 1 an event on average, and so does the mean
of M over several alternatives: it takes at least n events, on average, to reach n.
"""

import numpy as np

from driftcal.core.checks import UNWEIGHTED
from driftcal.core.jit import formula, loop_kernel
from driftcal.core.mathematics import weight_at
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.status import AlarmStatus
from driftcal.live.stored import Stored, require
from driftcal.live.table import Records
from driftcal.live.times import SECOND

# Which way the truth lies from low forecasts, and from high ones.
_SIGNS = {"too low": (1, 1), "too high": (-1, -1), "too timid": (-1, 1), "too extreme": (1, -1)}
_SIZES = (1.04, 1.15, 1.5, 3.0)
_DIRECTIONS = [direction for direction in _SIGNS for _ in _SIZES]  # One for each alternative.

# Where forecasts hardly vary, an error in spread fits as well as one in level. Name the simpler.
_PREFERENCE = np.array([1.0 if len(set(_SIGNS[name])) == 1 else 0.02 for name in _DIRECTIONS])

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
        ("alternative", "i8"),
    ]
)


class Alarm(Stored):
    """Fires when the evidence reaches the threshold, and clears once that error is refuted."""

    _arrays = ("state", "evidence", "onsets")

    def __init__(self, false_alarm_every: float, tolerance: float) -> None:
        self._threshold = false_alarm_every
        # Odds factors for low and for high forecasts: to the tolerance's edge, and on from there.
        signs = np.array([_SIGNS[direction] for direction in _DIRECTIONS], float).T.copy()
        self._to_edge = (1.0 + tolerance) ** signs
        self._beyond = np.tile(_SIZES, len(_SIGNS)) ** signs
        self.state: Records = np.zeros(1, _WATCH)
        self.evidence = np.zeros(len(_DIRECTIONS))
        # M sums one term for each time the error may have begun. This weights those by the time.
        self.onsets = np.zeros(len(_DIRECTIONS))

    def watch(
        self, forecasts: Floats, outcomes: Floats, times: Ints, stakes: Floats = UNWEIGHTED
    ) -> None:
        """Take in events. One that stands for fewer than others has a stake of less than 1."""
        state = (self.state, self.evidence, self.onsets, self._to_edge, self._beyond)
        _watch(*state, self._threshold, forecasts, outcomes, times, stakes)

    def status(self) -> AlarmStatus:
        """Whether it is active, and the latest time it fired."""
        watch = self.state[0]
        if not watch["count"]:
            return AlarmStatus(active=False, count=0)
        return AlarmStatus(
            active=bool(watch["support"]),
            count=int(watch["count"]),
            direction=_DIRECTIONS[watch["alternative"]],
            since=float(watch["since"]) / SECOND,
            raised=float(watch["raised"]) / SECOND,
        )

    def restore(self, state: State) -> None:
        super().restore(state)
        require(0 <= self.state[0]["alternative"] < len(_DIRECTIONS), "the alarm is astray")


@formula
def _likelihood_ratio(q: float, y: float, to_edge: float, beyond: float, stake: float) -> float:
    """1 + stake·(E - 1), for the forecast q and outcome y."""
    ratio = (1.0 - y + y * beyond) * (1.0 - q + q * to_edge) / (1.0 - q + q * to_edge * beyond)
    return 1.0 + stake * (ratio - 1.0)


@loop_kernel
def _watch(
    watches: Records,
    evidence: Floats,
    onsets: Floats,
    to_edge: Floats,
    beyond: Floats,
    threshold: float,
    forecasts: Floats,
    outcomes: Floats,
    times: Ints,
    stakes: Floats,
) -> None:
    watch = watches[0]
    for row in range(forecasts.size):
        q, y, time = forecasts[row], outcomes[row], float(times[row])
        stake = weight_at(stakes, row)
        side, weight = np.uint32(q > watch["pivot"]), q * (1.0 - q) + 1e-300
        watch["pivot_weight"] = min(watch["pivot_weight"] + weight, _PIVOT_MEMORY)
        watch["pivot"] += (q - watch["pivot"]) * (weight / watch["pivot_weight"])
        if watch["support"]:
            i = watch["alternative"]
            support = watch["support"] * _likelihood_ratio(
                q, y, to_edge[side, i], beyond[side, i], stake
            )
            watch["support"] = min(support, 1.0) if support > _ALL_CLEAR else 0.0
            continue
        total = 0.0
        for i in range(evidence.size):
            ratio = _likelihood_ratio(q, y, to_edge[side, i], beyond[side, i], stake)
            grown = (evidence[i] + 1.0) * ratio
            evidence[i], onsets[i] = grown, (onsets[i] + time) * ratio
            total += grown
        if total >= threshold * evidence.size:
            _fire(watches, evidence, onsets, time)


@loop_kernel
def _fire(watches: Records, evidence: Floats, onsets: Floats, time: float) -> None:
    """Record the likeliest alternative and the mean time of its onset, and start afresh."""
    watch, strongest = watches[0], 0.0
    for i in range(evidence.size):
        if _PREFERENCE[i] * evidence[i] > strongest:
            strongest = _PREFERENCE[i] * evidence[i]
            watch["alternative"], watch["since"] = i, onsets[i] / evidence[i]
        evidence[i] = onsets[i] = 0.0
    watch["support"], watch["raised"] = 1.0, time
    watch["count"] += 1
