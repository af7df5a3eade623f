"""Converting between a classifier's class probabilities and any calibrator's inputs."""

import copy

import numpy as np

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.calibrators.auto.multiclass import AutoMulticlassCalibrator
from driftcal.calibrators.margins import MarginCalibrator
from driftcal.core.calibrator import Calibrator, MulticlassCalibrator
from driftcal.core.types import Floats


def start_calibrator(given: Calibrator | None, n_classes: int) -> Calibrator:
    """A copy of the user's calibrator, with whatever it has learned, or else a self-tuning one."""
    if n_classes < 2:
        raise ValueError("there is only one class, and calibration needs at least two")
    if given is None:
        multiclass = n_classes > 2
        return AutoMulticlassCalibrator(inputs="probabilities") if multiclass else AutoCalibrator()
    if not isinstance(given, Calibrator):
        raise TypeError(f"calibrator is {given!r}: pass one such as driftcal.AutoCalibrator()")
    if n_classes > 2 and is_binary(given):
        raise ValueError(
            f"Only binary classification is supported by {given!r}, and there are {n_classes} "
            "classes: leave calibrator=None, or pass a multiclass one"
        )
    if (learned := n_classes_of(given)) not in (None, n_classes):
        raise ValueError(f"calibrator has learned {learned} classes, and there are {n_classes}")
    return copy.deepcopy(given)


def n_classes_of(calibrator: object) -> int | None:
    """The number of classes that a multiclass calibrator requires, if that is fixed."""
    return calibrator.n_classes if isinstance(calibrator, MulticlassCalibrator) else None


def is_binary(calibrator: object) -> bool:
    """Whether this is a calibrator that takes two classes and no more."""
    return isinstance(calibrator, Calibrator) and calibrator.inputs == "binary"


def scores_for(calibrator: Calibrator | MarginCalibrator, table: Floats) -> Floats:
    """Convert rows of class probabilities, or of margins, to the calibrator's input."""
    if isinstance(calibrator, MarginCalibrator):
        return table[:, 1] - table[:, 0] if is_binary(calibrator.calibrator) else table
    if calibrator.inputs == "logits":
        with np.errstate(divide="ignore"):
            return np.log(table)
    return table[:, 1] if is_binary(calibrator) else table


def calibrate_table(calibrator: Calibrator | MarginCalibrator, table: Floats) -> Floats:
    """Calibrated class probabilities, in the same shape."""
    forecasts: Floats = calibrator.calibrate(scores_for(calibrator, table))
    return np.column_stack([1 - forecasts, forecasts]) if forecasts.ndim == 1 else forecasts
