"""How much of each effect to use: a ridge regression with no negative weights (Breiman, 1996).

It is fitted to the effects as they were when each forecast was issued, so an effect earns weight
only by foretelling outcomes, at the delay that the stream really has. With f a row's features, its
log loss is about v·(w·f)² / 2 - (residual + v·w₀·f)·(w·f) near the present weights w₀.
"""

import math

import numpy as np

from driftcal.core.jit import loop_kernel, with_fixed_types
from driftcal.core.types import Floats
from driftcal.live.stored import Stored

_RIDGE, _LASTING_RIDGE = 10.0, 8.0
_LUCK = 0.6  # Standard errors of evidence that a recent feature needs before it gets any weight.
_MEMORY = 15_000.0  # In information,
_MIN_MEMORY = 20.0  # or in windows if that is longer.
_SWEEPS, _LARGEST = 4, 1.25
_AT_ONCE = 256  # Rows that stay in the cache.


class Stack(Stored):
    """The features' weights. The first feature is the lasting effect."""

    _arrays = ("weights", "curvature", "pull")

    def __init__(self) -> None:
        self.weights, self.curvature, self.pull = np.zeros(1), np.zeros((1, 1)), np.zeros(1)

    def widen(self, n_features: int) -> None:
        """Add features, with no weight."""
        room = (0, n_features - self.weights.size)
        self.weights, self.pull = np.pad(self.weights, room), np.pad(self.pull, room)
        self.curvature = np.pad(self.curvature, room)

    def learn(
        self, features: Floats, residuals: Floats, variances: Floats, windows: float, prior: float
    ) -> None:
        """Add rows, which make up this many windows, and fit again.

        `features` has one column a row. `prior` is the weight that the lasting effect has without
        evidence. The others have none.
        """
        kept = math.exp(-min(variances.sum() / _MEMORY, windows / _MIN_MEMORY))
        _add_rows(self.curvature, self.pull, kept, self.weights, features, residuals, variances)
        _descend(self.weights, self.curvature, self.pull, prior)


@with_fixed_types
@loop_kernel
def _add_rows(
    curvature: Floats,
    pull: Floats,
    kept: float,
    weights: Floats,
    features: Floats,
    residuals: Floats,
    variances: Floats,
) -> None:
    """Not a matrix product, since BLAS would wake threads that cost more than it does."""
    for i in range(weights.size):
        pull[i] *= kept
        for j in range(weights.size):
            curvature[i, j] *= kept
    for start in range(0, residuals.size, _AT_ONCE):
        r, v = residuals[start : start + _AT_ONCE], variances[start:]
        for i in range(weights.size):
            one, total = features[i, start:], 0.0
            for row in range(r.size):
                total += r[row] * one[row]
            pull[i] += total
            for j in range(i + 1):
                other, total = features[j, start:], 0.0
                for row in range(r.size):
                    total += v[row] * one[row] * other[row]
                curvature[i, j] += total
                pull[i] += total * weights[j]
                if j < i:
                    curvature[j, i] += total
                    pull[j] += total * weights[i]


@with_fixed_types
@loop_kernel
def _descend(weights: Floats, curvature: Floats, pull: Floats, prior: float) -> None:
    """Coordinate descent, from the present weights."""
    for _ in range(_SWEEPS):
        for i in range(weights.size):
            ridge = _RIDGE if i else _LASTING_RIDGE
            rest = pull[i] + (ridge * prior if i == 0 else -_LUCK * math.sqrt(curvature[i, i]))
            for j in range(weights.size):
                rest -= curvature[i, j] * weights[j] * (j != i)
            weights[i] = min(max(rest / (curvature[i, i] + ridge), 0.0), _LARGEST)
