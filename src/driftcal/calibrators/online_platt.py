"""Online Platt scaling by the Online Newton Step (Gupta and Ramdas, ICML 2023)."""

import math
from typing import ClassVar

import numpy as np

from driftcal.calibrators.repeats import EXACT_REPEATS, next_repeat
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.kernels.jit import kernel
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.mathematics import logit, sigmoid, weight_at
from driftcal.core.types import Floats, Ints

_RATE = 10.0
_START = 100.0
_RADIUS = 100.0


class OnlinePlattScaling(BinaryCalibrator, kind="online_platt"):
    """sigmoid(w·x) with x = (logit p, 1), learned row by row.

    With g = (q - y)·x, a row does A ← A + g gᵀ and w ← w - 10·A⁻¹g, from A = 100·I and w = (1, 0).
    |w| is kept within 100. A whole weight of up to 1,000 is learned exactly as that many repeats.

    >>> platt = OnlinePlattScaling()
    >>> platt.learn([0.5] * 20, [1] * 20)
    >>> round(platt.calibrate(0.5), 2)
    0.69
    """

    _learned: ClassVar = {"line": "_line", "curvature": "_curvature"}
    _counts_evidence = True

    def reset(self) -> None:
        """Forget everything learned."""
        super().reset()
        self._line = np.array([1.0, 0.0])
        self._curvature = _START * np.eye(2)

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return shapes.logistic(*self._line.tolist())

    def _forecast(self, scores: Floats) -> Floats:
        return shapes.apply_logistic(scores, *self._line.tolist())

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        _newton_steps(self._line, self._curvature, scores, outcomes, weights)


@kernel
def _newton_steps(
    line: Floats, curvature: Floats, scores: Floats, outcomes: Floats, weights: Floats
) -> None:
    slope, intercept = line[0], line[1]
    a, b, c = curvature[0, 0], curvature[0, 1], curvature[1, 1]  # A = [[a, b], [b, c]]
    for row in range(scores.size):
        z, weight, done = logit(scores[row]), weight_at(weights, row), 0.0
        while done < weight:
            share = next_repeat(done, weight, EXACT_REPEATS)
            done += share
            error = sigmoid(slope * z + intercept) - outcomes[row]
            squared = share * error * error
            a, b, c = a + squared * z * z, b + squared * z, c + squared
            # A is at least 100·I, which rounding could hide after a vast weight on one score.
            step = _RATE * share * error / max(a * c - b * b, _START * (a + c - _START))
            slope -= step * (c * z - b)
            intercept -= step * (a - b * z)
            if slope * slope + intercept * intercept > _RADIUS * _RADIUS:
                shrink = _RADIUS / math.hypot(slope, intercept)
                slope, intercept = slope * shrink, intercept * shrink
    line[0], line[1] = slope, intercept
    curvature[0, 0], curvature[0, 1], curvature[1, 0], curvature[1, 1] = a, b, b, c
