"""Isotonic calibration (Zadrozny and Elkan, 2002)."""

import numpy as np

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.isotonic import fit_isotonic
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.types import Floats


class IsotonicCalibrator(Refitting, BinaryCalibrator, kind="isotonic"):
    """Isotonic regression with ties pooled, linear between points and flat beyond them.

    >>> isotonic = IsotonicCalibrator()
    >>> isotonic.learn([0.2, 0.2, 0.2, 0.2, 0.7, 0.7], [0, 0, 0, 1, 0, 1])
    >>> isotonic.calibrate([0.2, 0.7])
    array([0.25, 0.5 ])
    """

    def _unfitted(self) -> FrozenMap:
        return shapes.IDENTITY

    def _fit(self, scores: Floats, outcomes: Floats, weights: Floats) -> FrozenMap:
        knots, values, _ = fit_isotonic(scores, outcomes, weights)
        is_corner = np.ones(knots.size, bool)
        is_corner[1:-1] = values[:-2] != values[2:]
        return shapes.LinearMap(knots[is_corner], values[is_corner])
