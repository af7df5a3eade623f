"""A correction for each segment, shrunk toward the whole by empirical Bayes.

A segment's true offset is 0, or drawn with one of a few spreads. How common each spread is comes
from all the segments together. So where segments are alike none is corrected, and one that truly
differs is corrected even among thousands that do not.
"""

import math
from typing import Any

import numpy as np

from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import FIRST, chance_of, reweighted, share_of
from driftcal.live.names import UNNAMED, names_of
from driftcal.live.part import Part, require
from driftcal.live.shrinkage import POOL, VARIANCE, observe, shrink
from driftcal.live.status import SegmentStatus

_SPREADS = np.array([0.0, 0.1, 0.25, 0.5, 1.2])
_PRIOR_COUNTS = np.array([3.0, 0.3, 0.3, 0.2, 0.1])
_ITERATIONS = 10
_MEMORY = 400.0  # In Σq·(1 - q): about that many rare positives.
_EVENTS_PER_REFIT = 32  # For each segment, so that refitting costs each event the same.

_MIN_WHOLE_MEMORY = 30.0
_WHOLE_SPREAD = 2.0


class Segments(Part):
    """The known segments, by code. Code 0 is no segment, and is never corrected."""

    _arrays = ("_pools", "_weights", "_events", "_prevalence", "_n_learned", "_n_fitted")

    def __init__(self, n_classes: int, limit: int) -> None:
        self._limit = limit
        self._codes = {UNNAMED: 0}
        self._code_of_label: dict[Any, int] = {}
        self._pools = np.zeros((1, n_classes, POOL))
        self._weights = np.ones((1, n_classes))
        self._events = np.zeros(1, np.int64)
        self._prevalence = _PRIOR_COUNTS / _PRIOR_COUNTS.sum()
        self._n_learned = self._n_fitted = 0

    def __len__(self) -> int:
        return len(self._codes) - 1

    def encode(self, labels: list[Any], admit: bool) -> Ints:
        """The labels' codes. New segments get one if `admit` is true and there is room."""
        try:
            return np.fromiter(map(self._code_of_label.__getitem__, labels), np.int64, len(labels))
        except (KeyError, TypeError):
            names = names_of(labels, "segment")
        codes = {}
        for label, name in names.items():
            if admit and len(self) < self._limit:
                self._codes.setdefault(name, len(self._codes))
            codes[label] = self._codes.get(name, 0)
            is_nan = not name and isinstance(label, (float, np.floating))
            if name in self._codes and not is_nan:  # Every NaN would be a new key.
                self._code_of_label[label] = codes[label]
        if len(self._codes) > len(self._events):
            self._resize(2 * len(self._codes))
        return np.fromiter(map(codes.__getitem__, labels), np.int64, len(labels))

    def correct(self, forecasts: Floats, codes: Ints) -> Floats:
        """Forecasts for the whole, corrected for one segment or one each."""
        return reweighted(forecasts, self._weights, codes) if self._n_fitted else forecasts

    def weights_of(self, code: int) -> Floats:
        """The weight that a segment puts on each class."""
        return np.array(self._weights[code])

    def learn(self, codes: Ints, forecasts: Floats, outcomes: Floats) -> None:
        """Add events, with forecasts that are right for the whole."""
        _add(self._pools, self._events, codes, forecasts, outcomes)
        self._n_learned += codes.size
        due = min(_EVENTS_PER_REFIT * len(self), self._n_fitted // 8)
        if self._n_learned - self._n_fitted >= due:
            used = slice(1, len(self._codes))
            _refit(self._weights[used], self._prevalence, self._pools[used])
            self._n_fitted = self._n_learned

    def describe(self, binary: bool) -> dict[str, SegmentStatus]:
        """Each segment's evidence and correction."""
        weights, events = self._weights, self._events.tolist()
        odds = (
            (weights[:, 1] / weights[:, 0]).tolist() if binary else [*map(tuple, weights.tolist())]
        )
        return {name: SegmentStatus(events[c], odds[c]) for name, c in self._codes.items() if c}

    def _resize(self, size: int) -> None:
        def padded(array: Any, value: int) -> Any:
            extra = np.full((size - len(array), *array.shape[1:]), value, array.dtype)
            return np.concatenate([array, extra])

        self._pools, self._events = padded(self._pools, 0), padded(self._events, 0)
        self._weights = padded(self._weights, 1)

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["names"] = list(self._codes)[1:]
        for name in ("pools", "weights", "events"):
            state.arrays[name] = state.arrays[name][: len(self._codes)]
        return state

    def restore(self, state: State) -> None:
        self._codes = {name: code for code, name in enumerate([UNNAMED, *state.settings["names"]])}
        require(len(self) == len(state.settings["names"]), "two segments have one name")
        self._resize(len(self._codes))
        super().restore(state)
        require((np.isfinite(self._weights) & (self._weights > 0)).all(), "a weight is astray")


def odds_from(pools: Floats) -> Floats:
    """The factor on each segment's odds, from its pool of the positive class, summed elsewhere."""
    events, expected, variance, surprise = pools.T
    negatives = np.stack([events, events - expected, variance, -surprise], axis=1)
    weights = np.ones((len(pools), 2))
    both, prevalence = np.stack([negatives, pools], axis=1), _PRIOR_COUNTS / _PRIOR_COUNTS.sum()
    _refit(weights, prevalence, np.ascontiguousarray(both))
    return weights[:, 1] / weights[:, 0]


@loop_kernel
def _add(pools: Floats, events: Ints, codes: Ints, forecasts: Floats, outcomes: Floats) -> None:
    for row in range(codes.size):
        events[codes[row]] += 1
        for k in range(pools.shape[1]):
            q = chance_of(k, forecasts, row)
            kept = 1.0 - q * (1.0 - q) * (1.0 / _MEMORY)
            observe(pools[codes[row], k], q, share_of(k, outcomes[row]), kept)


@kernel
def _refit(weights: Floats, prevalence: Floats, pools: Floats) -> None:
    """Fit how common each spread is by EM, and give each segment its posterior mean shift."""
    n_segments, n_classes = weights.shape
    shifts = np.zeros((n_segments, n_classes, _SPREADS.size))
    likelihoods = np.zeros(shifts.shape)
    for segment in range(n_segments):
        for k in range(n_classes):
            shift, likelihood, best = shifts[segment, k], likelihoods[segment, k], 0.0
            for i in range(1, _SPREADS.size):
                shift[i], likelihood[i] = shrink(pools[segment, k], _SPREADS[i])
                best = max(best, likelihood[i])
            for i in range(_SPREADS.size):
                likelihood[i] = math.exp(likelihood[i] - best)
    for _ in range(_ITERATIONS):
        counts = _PRIOR_COUNTS.copy()
        for segment in range(n_segments):
            for k in range(n_classes):
                likelihood = likelihoods[segment, k]
                # The classes of a segment share their evidence: two tell no more than one.
                scale = (n_classes - 1) / (n_classes * _dot(prevalence, likelihood))
                for i in range(_SPREADS.size):
                    counts[i] += scale * prevalence[i] * likelihood[i]
        for i in range(_SPREADS.size):
            prevalence[i] = counts[i] / counts.sum()
    for segment in range(n_segments):
        for k in range(n_classes):
            shift, likelihood = shifts[segment, k], likelihoods[segment, k]
            for i in range(_SPREADS.size):
                shift[i] *= likelihood[i]
            weights[segment, k] = math.exp(_dot(prevalence, shift) / _dot(prevalence, likelihood))


@loop_kernel
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(left.size):
        total += left[i] * right[i]
    return total


def centred(whole: Floats, forecasts: Floats, outcomes: Floats, kept: float) -> Floats:
    """Forecasts less the error that all segments have lately shared, which is none's own.

    `whole` holds a pool for each class. It takes in these events, and keeps at least `kept` of
    its past.
    """
    return reweighted(forecasts, _shared_error(whole, forecasts, outcomes, kept), FIRST)


@kernel
def _shared_error(whole: Floats, forecasts: Floats, outcomes: Floats, kept: float) -> Floats:
    weights = np.empty((1, len(whole)))
    for k in range(len(whole)):
        added = np.zeros(POOL)
        for row in range(outcomes.size):
            observe(added, chance_of(k, forecasts, row), share_of(k, outcomes[row]), 1.0)
        kept_of_class = max(kept, math.exp(-added[VARIANCE] / _MIN_WHOLE_MEMORY))
        for column in range(POOL):
            whole[k, column] = kept_of_class * whole[k, column] + added[column]
        weights[0, k] = math.exp(shrink(whole[k], _WHOLE_SPREAD)[0])
    return weights
