"""The streaming isotonic method of streamcal 0.2.0."""

from typing import ClassVar

import numpy as np

from driftcal.calibrators.buckets import MAX_BUCKETS, add_to_buckets
from driftcal.core import checks
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.isotonic import pool_adjacent_violators
from driftcal.core.kernels.jit import kernel
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.shapes import between, interpolate
from driftcal.core.types import Floats, Ints


class StreamingIsotonicCalibrator(BinaryCalibrator, kind="streaming_isotonic"):
    """Isotonic regression on decayed bucket counts, interpolated between the buckets' centres.

    Each call multiplies every bucket's count and positives by `decay`, then adds the batch. The
    prior adds `prior_weight` rows to each bucket, at the rate of its own centre.

    >>> isotonic = StreamingIsotonicCalibrator(n_bins=2)
    >>> isotonic.learn([0.9, 0.9], [0, 1])
    >>> isotonic.calibrate([0.25, 0.75]).round(3)
    array([0.25 , 0.583])
    """

    _learned: ClassVar = {
        "counts": "_counts",
        "positives": "_positives",
        "values": "_values",
        "is_fitted": "_is_fitted",
    }

    def __init__(self, n_bins: int = 100, decay: float = 0.9, prior_weight: float = 1.0) -> None:
        self.n_bins = checks.check_count(n_bins, "n_bins", 1, MAX_BUCKETS)
        self.decay = checks.check_real(decay, "decay", 0, 1)
        self.prior_weight = checks.check_real(prior_weight, "prior_weight", 0, checks.MAX_WEIGHT)
        self.reset()

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self._centres = (np.arange(self.n_bins) + 0.5) / self.n_bins
        self._counts, self._positives = np.zeros(self.n_bins), np.zeros(self.n_bins)
        self._values = self._centres.copy()
        self._is_fitted = False

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return shapes.LinearMap(self._centres, self._values) if self._is_fitted else shapes.IDENTITY

    def _forecast(self, scores: Floats) -> Floats:
        return _between_centres(scores, self._values) if self._is_fitted else scores.copy()

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        _decay_and_add(self._counts, self._positives, scores, outcomes, weights, self.decay)
        self._values = _fit(self._counts, self._positives, self._centres, self.prior_weight)
        self._is_fitted = True


@kernel
def _decay_and_add(
    counts: Floats,
    positives: Floats,
    scores: Floats,
    outcomes: Floats,
    weights: Floats,
    decay: float,
) -> None:
    for bucket in range(counts.size):
        counts[bucket] *= decay
        positives[bucket] *= decay
    add_to_buckets(counts, positives, scores, outcomes, weights)


@kernel
def _fit(counts: Floats, positives: Floats, centres: Floats, prior_weight: float) -> Floats:
    """The isotonic fit at each centre. With no prior, empty buckets are interpolated."""
    filled, rates, totals = np.empty(counts.size), np.empty(counts.size), np.empty(counts.size)
    n = 0
    for bucket in range(counts.size):
        totals[n] = counts[bucket] + prior_weight
        if totals[n] > 0.0:
            filled[n] = centres[bucket]
            rates[n] = min((positives[bucket] + prior_weight * centres[bucket]) / totals[n], 1.0)
            n += 1
    pool_adjacent_violators(rates[:n], totals[:n], np.empty(n, np.int64))
    return rates if n == counts.size else interpolate(centres, filled[:n], rates[:n])


@kernel
def _between_centres(scores: Floats, values: Floats) -> Floats:
    """The centres are evenly spaced, so a score's place among them needs no search."""
    forecasts, below = np.empty(scores.size), np.empty(scores.size, np.uint32)
    above, last = np.empty(scores.size, np.uint32), values.size - 1.0
    for row in range(scores.size):  # Apart from the look-ups, this loop vectorises.
        place = max(scores[row] * values.size - 0.5, 0.0)
        below[row], above[row] = np.int32(place), np.int32(min(place + 1.0, last))
        forecasts[row] = place - np.floor(place)
    for row in range(scores.size):
        forecasts[row] = between(values[below[row]], values[above[row]], forecasts[row])
    return forecasts
