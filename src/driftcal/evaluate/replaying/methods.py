"""The short names of the calibrators, as `replay` and `--method` take them."""

import math
from collections.abc import Callable, Iterable

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.calibrators.auto.multiclass import AutoMulticlassCalibrator
from driftcal.calibrators.buckets import MWUCalibrator, OnlineSGD, PerBucketEMA
from driftcal.calibrators.online_platt import OnlinePlattScaling
from driftcal.calibrators.online_temperature import OnlineTemperatureScaling
from driftcal.calibrators.refitting.base import Refitting
from driftcal.calibrators.refitting.isotonic import IsotonicCalibrator
from driftcal.calibrators.refitting.platt import PlattScaling
from driftcal.calibrators.refitting.temperature import TemperatureScaling
from driftcal.calibrators.streaming_isotonic import StreamingIsotonicCalibrator
from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Inputs

MAX_REFITS = 500
"""Refitting after every batch takes time that grows with the square of the log."""

BINARY: dict[str, Callable[[], Calibrator]] = {
    "auto": AutoCalibrator,
    "mwu": MWUCalibrator,
    "sgd": OnlineSGD,
    "ema": PerBucketEMA,
    "online-platt": OnlinePlattScaling,
    "streaming-isotonic": StreamingIsotonicCalibrator,
    "platt": PlattScaling,
    "isotonic": IsotonicCalibrator,
    "temperature": TemperatureScaling,
}
MULTICLASS: dict[str, Callable[..., Calibrator]] = {
    "auto": AutoMulticlassCalibrator,
    "online-temperature": OnlineTemperatureScaling,
    "temperature": TemperatureScaling,
}
ALL = "all"
NAMES = (*BINARY | MULTICLASS, ALL)


def methods_named(
    names: Iterable[str], inputs: Inputs, n_batches: int = 1
) -> dict[str, Calibrator]:
    """A new calibrator for each name, in order. "all" stands for all that suit the scores."""
    kind, suited = ("binary", BINARY) if inputs == "binary" else ("multiclass", MULTICLASS)
    methods = {}
    for name in names:
        if name not in NAMES:
            raise ValueError(f"there is no method {name!r}: choose from {', '.join(NAMES)}")
        if name not in (*suited, ALL):
            raise ValueError(
                f"method {name!r} does not take {kind} scores: choose from {', '.join(suited)}"
            )
        for each in suited if name == ALL else [name]:
            methods[each] = (
                BINARY[each]() if inputs == "binary" else MULTICLASS[each](inputs=inputs)
            )
    for calibrator in methods.values():
        if isinstance(calibrator, Refitting):
            calibrator.refit_every = max(1, math.ceil(n_batches / MAX_REFITS))
    return methods


def name_of(calibrator: Calibrator) -> str:
    """A calibrator's short name, or else its class's."""
    for name, method in (*BINARY.items(), *MULTICLASS.items()):
        if method in type(calibrator).__mro__:
            return name
    return type(calibrator).__name__
