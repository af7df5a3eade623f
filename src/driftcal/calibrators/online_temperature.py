"""Online temperature scaling, as the Rust crate irithyll 10.0.1 defines it."""

import numbers
from typing import ClassVar

from driftcal.calibrators.repeats import EXACT_REPEATS, next_repeat
from driftcal.core import checks
from driftcal.core.calibrator import MulticlassCalibrator
from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.mathematics import MASKED_BELOW, tempered_mean, weight_at
from driftcal.core.types import Floats, Ints, Scale

_COLDEST, _HOTTEST = 0.01, 100.0


class OnlineTemperatureScaling(MulticlassCalibrator, kind="online_temperature"):
    """softmax(z / T), with T learned row by row by gradient descent from T = 1.

    A row with true class c does T ← clip(T - lr·(z_c - Σ z_k·q_k) / T², 0.01, 100). The step grows
    as T shrinks, so the rule is unstable when the true T is small. A row whose true class is
    masked has infinite loss at every T, and leaves T as it is.

    >>> scaling = OnlineTemperatureScaling(lr=0.1)
    >>> scaling.update([2.0, 0.0], 1).round(3)
    array([0.881, 0.119])
    >>> round(scaling.temperature, 3)
    1.176
    """

    _learned: ClassVar = {"temperature": "temperature"}
    _counts_evidence = True

    def __init__(self, lr: float = 0.01, *, inputs: Scale = "logits") -> None:
        super().__init__(inputs)
        if isinstance(lr, numbers.Real) and not lr > 0:
            raise ValueError(f"learning rate must be > 0, but lr is {lr}")
        self.lr = checks.check_real(lr, "lr")
        self.reset()

    @property
    def n_updates(self) -> int:
        """The original's name for `n_seen`."""
        return self.n_seen

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self.temperature = 1.0

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return shapes.SoftmaxMap.of_temperature(self.inputs, self.temperature)

    def _forecast(self, logits: Floats) -> Floats:
        return shapes.apply_temperature(logits, self.temperature)

    def _learn(self, logits: Floats, classes: Ints, weights: Floats, as_of: Ints | None) -> None:
        self.temperature = _descend(self.temperature, self.lr, logits, classes, weights)


@loop_kernel
def _descend(
    temperature: float, rate: float, logits: Floats, classes: Ints, weights: Floats
) -> float:
    for row in range(classes.size):
        true_logit, weight, done = logits[row, classes[row]], weight_at(weights, row), 0.0
        while done < weight and true_logit > MASKED_BELOW:
            share = next_repeat(done, weight, EXACT_REPEATS)
            done += share
            scale = 1.0 / temperature
            gradient = (true_logit - tempered_mean(logits[row], scale)) * scale * scale
            temperature = min(max(temperature - rate * share * gradient, _COLDEST), _HOTTEST)
    return temperature
