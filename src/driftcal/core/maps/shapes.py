"""The six shapes of frozen map. Their fields are their JSON form and their saved state.

A map forecasts by a kernel where numba is already at work, and otherwise by `numpy_maps`.
"""

import math
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks, grid
from driftcal.core.kernels.jit import formula, is_worthwhile, kernel
from driftcal.core.maps import numpy_maps
from driftcal.core.maps.frozen import BinaryForecaster, FrozenMap, MulticlassForecaster
from driftcal.core.mathematics import buckets_of, logit, scale_odds, sigmoid, softmax_into
from driftcal.core.pairing import Labels
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Scale

_LARGEST = float(np.finfo(np.float64).max)
MAX_BIAS = 300.0


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap(BinaryForecaster, FrozenMap, kind="linear_map"):
    """Straight lines between the points (knots, values), and flat beyond the first and last."""

    knots: Floats
    values: Floats

    def __post_init__(self) -> None:
        knots, values = self._seal("knots", 1, 0, 1), self._seal("values", 1, 0, 1)
        if not knots.size or knots.shape != values.shape or (np.diff(knots) <= 0).any():
            raise ValueError("knots must increase, with one value each")

    def _forecast(self, scores: Floats) -> Floats:
        apply = interpolate if is_worthwhile(scores.size) else numpy_maps.interpolate
        return apply(scores, self.knots, self.values)

    def _corners(self) -> Floats:
        return np.array(self.knots)

    def _turns(self) -> Floats:
        return np.empty(0) if (np.diff(self.values) >= 0).all() else self._corners()


IDENTITY = LinearMap(np.array([0.0, 1.0]), np.array([0.0, 1.0]))


@formula
def between(low: float, high: float, share: float) -> float:
    """low + share·(high - low), which rounding may not carry past a higher `high`."""
    return min(low + share * (high - low), max(low, high))


@kernel
def interpolate(scores: Floats, knots: Floats, values: Floats) -> Floats:
    """A `LinearMap`'s forecasts. `numpy.interp` overflows between knots as close as 1e-310."""
    forecasts = np.empty(scores.size)
    for row in range(scores.size):
        above, left = 0, knots.size  # A binary search: NumPy's takes long to compile.
        while left > 1:
            half = left // 2
            above, left = above + half * (knots[above + half - 1] <= scores[row]), left - half
        above += knots[above] <= scores[row]
        if above == 0 or above == knots.size:
            forecasts[row] = values[max(above - 1, 0)]
        else:
            share = (scores[row] - knots[above - 1]) / (knots[above] - knots[above - 1])
            forecasts[row] = between(values[above - 1], values[above], share)
    return forecasts


@dataclass(frozen=True, eq=False, repr=False)
class GridMap(LinearMap, kind="grid_map"):
    """A rising `LinearMap` whose knots are the grid's edges, so that no score needs a search."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not np.array_equal(self.knots, grid.EDGES) or (np.diff(self.values) < 0).any():
            raise ValueError("knots must be the edges of the grid, and values must not fall")

    def _forecast(self, scores: Floats) -> Floats:
        if not is_worthwhile(scores.size):
            return super()._forecast(checks.check_scores(scores, "p_raw"))
        forecasts = np.empty(scores.size)
        if not grid.interpolate_on_grid(forecasts, scores, self.values):
            checks.check_scores(scores, "p_raw")
        return forecasts

    def _check_and_forecast(self, p_raw: ArrayLike) -> Floats:
        return self._forecast(checks.as_scores(p_raw, "p_raw"))


@dataclass(frozen=True, eq=False, repr=False)
class BucketOddsMap(BinaryForecaster, FrozenMap, kind="bucket_odds_map"):
    """c·p / (1 - p + c·p), with one multiplier c for each equal bucket of [0, 1]."""

    multipliers: Floats

    def __post_init__(self) -> None:
        if not self._seal("multipliers", 1, math.ulp(0), _LARGEST).size:
            raise ValueError("multipliers is empty")

    def _forecast(self, scores: Floats) -> Floats:
        apply = scale_bucket_odds if is_worthwhile(scores.size) else numpy_maps.scale_bucket_odds
        return apply(scores, self.multipliers)

    def _corners(self) -> Floats:
        return _around_edges(self.multipliers.size)


def _around_edges(n_buckets: int) -> Floats:
    """Both sides of each jump between buckets, which rounding may move by a few floats."""
    return np.outer(np.linspace(0, 1, n_buckets + 1)[1:-1], [1 - 1e-14, 1, 1 + 1e-14]).reshape(-1)


@kernel
def scale_bucket_odds(scores: Floats, multipliers: Floats) -> Floats:
    """A `BucketOddsMap`'s forecasts."""
    forecasts, buckets = np.empty(scores.size), buckets_of(scores, multipliers.size)
    for row in range(scores.size):
        forecasts[row] = scale_odds(scores[row], multipliers[buckets[row]])
    return forecasts


UNSEEN = -1.0


@dataclass(frozen=True, eq=False, repr=False)
class BucketRateMap(BinaryForecaster, FrozenMap, kind="bucket_rate_map"):
    """One rate for each equal bucket of [0, 1]. A negative rate passes the score through."""

    rates: Floats

    def __post_init__(self) -> None:
        if not self._seal("rates", 1, UNSEEN, 1).size:
            raise ValueError("rates is empty")

    def _forecast(self, scores: Floats) -> Floats:
        apply = look_up_rates if is_worthwhile(scores.size) else numpy_maps.look_up_rates
        return apply(scores, self.rates)

    def _corners(self) -> Floats:
        return _around_edges(self.rates.size)


@kernel
def look_up_rates(scores: Floats, rates: Floats) -> Floats:
    """A `BucketRateMap`'s forecasts."""
    forecasts, buckets = np.empty(scores.size), buckets_of(scores, rates.size)
    for row in range(scores.size):
        rate = rates[buckets[row]]
        forecasts[row] = rate if rate >= 0.0 else scores[row]
    return forecasts


@dataclass(frozen=True, eq=False, repr=False)
class LogisticMap(BinaryForecaster, FrozenMap, kind="logistic_map"):
    """sigmoid(slope·logit(p) + intercept), with p kept `LOGIT_CLIP` away from 0 and 1."""

    slope: float
    intercept: float

    def __post_init__(self) -> None:
        self._seal("slope", 0, -_LARGEST, _LARGEST)
        self._seal("intercept", 0, -_LARGEST, _LARGEST)

    def _forecast(self, scores: Floats) -> Floats:
        apply = _logistic if is_worthwhile(scores.size) else numpy_maps.logistic
        return apply(scores, self.slope, self.intercept)

    def _turns(self) -> Floats:
        return np.empty(0)


def logistic(slope: float, intercept: float) -> FrozenMap:
    """A `LogisticMap`, or the identity where it is one, which is exact even at 0 and 1."""
    return IDENTITY if (slope, intercept) == (1, 0) else LogisticMap(slope, intercept)


def apply_logistic(scores: Floats, slope: float, intercept: float) -> Floats:
    """The forecasts of `logistic(slope, intercept)`."""
    return scores.copy() if (slope, intercept) == (1, 0) else _logistic(scores, slope, intercept)


@kernel
def _logistic(scores: Floats, slope: float, intercept: float) -> Floats:
    forecasts = np.empty(scores.size)
    for row in range(scores.size):
        forecasts[row] = slope * logit(scores[row]) + intercept
    for row in range(scores.size):  # Apart from the logarithms, this loop vectorises.
        forecasts[row] = sigmoid(forecasts[row])
    return forecasts


@dataclass(frozen=True, eq=False, repr=False)
class SoftmaxMap(MulticlassForecaster, FrozenMap, kind="softmax_map"):
    """Σ shares[e]·softmax(u + biases[e]) over experts e, times `class_weights`, renormalised.

    u = scales[e]·max(z, -bends[e]) + tail_scales[e]·min(z + bends[e], 0), where z is the logits, or
    the logs of the probabilities, less the row's largest. Where `floor` is above 0, z is raised to
    at least log(floor). Biases with no columns, and no class weights, suit any number of classes.
    """

    takes: Scale
    shares: Floats
    scales: Floats
    bends: Floats
    tail_scales: Floats
    biases: Floats
    floor: float = 0.0
    class_weights: Floats = field(default_factory=lambda: np.empty(0))
    labels: Labels | None = None  # The classes' names, if it learned from a frame.

    def __post_init__(self) -> None:
        checks.check_choice(self.takes, "takes", get_args(Scale))
        self._seal("floor", 0, 0, 1)
        if self.labels is not None:
            object.__setattr__(self, "labels", tuple(map(str, self.labels)))
        by_expert = [
            self._seal("shares", 1, 0, 1),
            self._seal("scales", 1, math.ulp(0), _LARGEST),
            self._seal("bends", 1, 0, _LARGEST),
            self._seal("tail_scales", 1, math.ulp(0), _LARGEST),
            self._seal("biases", 2, -MAX_BIAS, MAX_BIAS),
        ]
        if len(set(map(len, by_expert))) > 1 or abs(self.shares.sum() - 1) > 1e-9:
            raise ValueError("shares must sum to 1, and every expert needs each of its numbers")
        weights = self._seal("class_weights", 1, 1e-100, 1e100)
        if weights.size and weights.size != self.n_classes:
            raise ValueError("class_weights and biases differ in their number of classes")

    @classmethod
    def of_temperature(cls, takes: Scale, temperature: float) -> "SoftmaxMap":
        """softmax(z / temperature)."""
        return cls(takes, *_one_expert(temperature, 0))

    @property
    def inputs(self) -> Scale:
        """What `calibrate` takes: "logits" or "probabilities"."""
        return self.takes

    @property
    def n_classes(self) -> int | None:
        """How many classes a row must have, or None if any number will do."""
        return self.biases.shape[1] or self.class_weights.size or None

    def _known_labels(self) -> Labels | None:
        return self.labels if self.n_classes else ()  # A temperature treats all classes alike.

    def _to_state(self) -> State:
        state = super()._to_state()
        if self.labels is None:  # Without the field, 0.1.0 reads the map.
            del state.settings["labels"]
        return state

    def _forecast(self, logits: Floats) -> Floats:
        biases = self.biases if self.biases.size else np.zeros((self.shares.size, logits.shape[1]))
        experts = (self.shares, self.scales, self.bends, self.tail_scales, biases)
        apply = mix_softmaxes if is_worthwhile(logits.size) else numpy_maps.mix_softmaxes
        forecasts = apply(raised_to(self.floor, logits), *experts)
        if self.class_weights.size:
            forecasts *= self.class_weights
            forecasts /= forecasts.sum(axis=1, keepdims=True)
        return forecasts


def _one_expert(
    temperature: float, n_classes: int
) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    scale = np.array([1 / temperature])
    return np.ones(1), scale, np.zeros(1), scale, np.zeros((1, n_classes))


def apply_temperature(logits: Floats, temperature: float) -> Floats:
    """The forecasts of `SoftmaxMap.of_temperature`, without the cost of building one."""
    return mix_softmaxes(logits, *_one_expert(temperature, logits.shape[1]))


def raised_to(floor: float, logits: Floats) -> Floats:
    """Centred logits with none below log(floor)."""
    return np.maximum(logits, math.log(floor)) if floor else logits


@kernel
def mix_softmaxes(
    logits: Floats,
    shares: Floats,
    scales: Floats,
    bends: Floats,
    tail_scales: Floats,
    biases: Floats,
) -> Floats:
    """A `SoftmaxMap`'s forecasts, before any class weights."""
    forecasts, q = np.zeros(logits.shape), np.empty(logits.shape[1])
    for row in range(logits.shape[0]):
        for e in range(shares.size):
            softmax_into(q, logits[row], scales[e], bends[e], tail_scales[e], biases[e])
            for k in range(q.size):
                forecasts[row, k] = min(forecasts[row, k] + shares[e] * q[k], 1.0)
    return forecasts
