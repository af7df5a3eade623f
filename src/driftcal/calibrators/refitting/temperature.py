"""Temperature scaling (Guo, Pleiss, Sun and Weinberger, 2017)."""

import math
from collections.abc import Callable
from typing import Any, Self, cast, get_args

import numpy as np

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core import checks
from driftcal.core.calibrator import BinaryCalibrator, MulticlassCalibrator
from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.logistic import derivatives, logits_of
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.mathematics import MASKED_BELOW, tempered_mean
from driftcal.core.types import Floats, Inputs

# Rows that are all right, or worse than chance, have their minimum at 0 or at infinity.
_COLDEST, _HOTTEST = 1e-12, 1e12


class TemperatureScaling(Refitting, kind="temperature"):
    """Divides the logits by the `temperature` that minimises log loss over the stored rows.

    It is binary by default. `inputs="logits"` or `inputs="probabilities"` makes it multiclass. The
    temperature is from 1e-12 to 1e12.

    >>> scaling = TemperatureScaling(inputs="logits")
    >>> scaling.learn([[2, 0]] * 4, [0, 0, 0, 1])
    >>> round(scaling.temperature, 4), scaling.calibrate([2, 0]).round(4)
    (1.8205, array([0.75, 0.25]))
    """

    def __new__(cls, *args: Any, inputs: Inputs = "binary", **settings: Any) -> Self:
        # The two forms name their parameters differently, so each is a class of its own.
        form = _BinaryTemperature if inputs == "binary" else _MulticlassTemperature
        if not issubclass(form, cls):
            raise TypeError(f"{cls.__name__} cannot subclass TemperatureScaling: hold one instead")
        return cast(Self, super().__new__(form))

    def __init__(
        self, refit_every: int = 1, *, max_rows: int | None = None, inputs: Inputs = "binary"
    ) -> None:
        self._inputs: Any = checks.check_choice(inputs, "inputs", get_args(Inputs))
        Refitting.__init__(self, refit_every, max_rows=max_rows)

    @property
    def temperature(self) -> float:
        """The last fit, or 1 before the first."""
        if isinstance(self._map, shapes.SoftmaxMap):
            return 1 / float(self._map.scales[0])
        return 1 / self._map.slope if isinstance(self._map, shapes.LogisticMap) else 1.0

    def __repr__(self) -> str:
        return super().__repr__().replace(type(self).__name__.lstrip("_"), "TemperatureScaling")


class _BinaryTemperature(TemperatureScaling, BinaryCalibrator):
    def _unfitted(self) -> FrozenMap:
        return shapes.IDENTITY

    def _fit(self, scores: Floats, outcomes: Floats, weights: Floats) -> FrozenMap:
        z = logits_of(scores)
        scale = _best_scale(lambda scale: derivatives(z, outcomes, weights, scale, 0.0)[0])
        return shapes.logistic(scale, 0.0)


class _MulticlassTemperature(TemperatureScaling, MulticlassCalibrator):
    @property
    def n_classes(self) -> int | None:
        """How many classes a row must have, or None while any number will do."""
        return self._batches[0][0].shape[1] if self._batches else None

    def _unfitted(self) -> FrozenMap:
        return shapes.SoftmaxMap.of_temperature(self.inputs, 1.0)

    def _fit(self, scores: Floats, outcomes: Floats, weights: Floats) -> FrozenMap:
        scale = _best_scale(lambda scale: _loss_slope(scores, outcomes, weights, scale))
        return shapes.SoftmaxMap.of_temperature(self.inputs, 1 / scale)


def _best_scale(loss_slope: Callable[[float], float]) -> float:
    """The 1 / T at which a convex loss is least: where its slope crosses zero."""
    from scipy.optimize import brentq  # Half a second that other methods need not pay.

    near, slope = 0.0, loss_slope(1.0)
    if slope == 0:
        return 1.0
    stride, limit = (-1.0, -math.log(_HOTTEST)) if slope > 0 else (1.0, -math.log(_COLDEST))
    while near != limit:
        far = limit if abs(near + stride) > abs(limit) else near + stride
        if np.sign(loss_slope(math.exp(far))) != np.sign(slope):
            return math.exp(brentq(lambda log: loss_slope(math.exp(log)), near, far, xtol=1e-13))
        near, stride = far, 2 * stride
    return math.exp(limit)


@loop_kernel
def _loss_slope(logits: Floats, classes: Floats, weights: Floats, scale: float) -> float:
    """Σ w·(Σ z_k·q_k - z_c). A row whose true class is masked costs the same at every scale."""
    slope = 0.0
    for row in range(classes.size):
        true_logit = logits[row, int(classes[row])]
        if true_logit > MASKED_BELOW:
            slope += weights[row] * (tempered_mean(logits[row], scale) - true_logit)
    return slope
