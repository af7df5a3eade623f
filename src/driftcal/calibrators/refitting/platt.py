"""Platt scaling (Platt, 1999)."""

import numpy as np

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.logistic import fit_logistic, logits_of
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.types import Floats


class PlattScaling(Refitting, BinaryCalibrator, kind="platt"):
    """Logistic regression on the logit, with scikit-learn's default penalty (C = 1, on the slope).

    Rows of one class have no finite fit, so the last fit stands until both classes are stored.

    >>> platt = PlattScaling()
    >>> platt.learn([0.5] * 4, [1, 0, 0, 0])
    >>> round(platt.calibrate(0.5), 6)
    0.25
    """

    def _unfitted(self) -> FrozenMap:
        return shapes.IDENTITY

    def _fit(self, scores: Floats, outcomes: Floats, weights: Floats) -> FrozenMap:
        if not outcomes.any() or np.all(outcomes == 1):
            return self._map
        return shapes.logistic(*fit_logistic(logits_of(scores), outcomes, weights, penalty=1.0))
