"""Keeps a deployed classifier's probabilities true as outcomes arrive and the world drifts."""

import importlib
from typing import TYPE_CHECKING

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.calibrators.auto.multiclass import AutoMulticlassCalibrator
from driftcal.calibrators.buckets import MWUCalibrator, OnlineSGD, PerBucketEMA
from driftcal.calibrators.margins import MarginCalibrator
from driftcal.calibrators.online_platt import OnlinePlattScaling
from driftcal.calibrators.online_temperature import OnlineTemperatureScaling
from driftcal.calibrators.refitting.isotonic import IsotonicCalibrator
from driftcal.calibrators.refitting.platt import PlattScaling
from driftcal.calibrators.refitting.temperature import TemperatureScaling
from driftcal.calibrators.streaming_isotonic import StreamingIsotonicCalibrator
from driftcal.core.calibrator import BinaryCalibrator, Calibrator, MulticlassCalibrator
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginScale
from driftcal.core.pairing import PairingWarning
from driftcal.core.state.saveable import MODULES_OF_KINDS, StateError
from driftcal.core.state.storage import load, save
from driftcal.core.tally import Tally

if TYPE_CHECKING:
    from driftcal.conformance import check_calibrator
    from driftcal.evaluate import ReplayResult, replay
    from driftcal.live import Finding, LateOutcomesWarning, LiveCalibrator, LiveStatus, Resolution
    from driftcal.metrics import (
        Estimate,
        RunningSummary,
        brier_score,
        calibration_intercept,
        calibration_slope,
        classwise_ece,
        debiased_ece,
        decompose,
        expected_calibration_error,
        log_loss,
        observed_over_expected,
        reliability_curve,
        smooth_ece,
        top_label_ece,
    )
    from driftcal.metrics.thresholds import threshold

__version__ = "0.2.0"
__all__ = [
    "AutoCalibrator",
    "AutoMulticlassCalibrator",
    "BinaryCalibrator",
    "Calibrator",
    "Estimate",
    "Finding",
    "FrozenMap",
    "IsotonicCalibrator",
    "LateOutcomesWarning",
    "LiveCalibrator",
    "LiveStatus",
    "MWUCalibrator",
    "MarginCalibrator",
    "MarginScale",
    "MulticlassCalibrator",
    "OnlinePlattScaling",
    "OnlineSGD",
    "OnlineTemperatureScaling",
    "PairingWarning",
    "PerBucketEMA",
    "PlattScaling",
    "ReplayResult",
    "Resolution",
    "RunningSummary",
    "StateError",
    "StreamingIsotonicCalibrator",
    "Tally",
    "TemperatureScaling",
    "brier_score",
    "calibration_intercept",
    "calibration_slope",
    "check_calibrator",
    "classwise_ece",
    "debiased_ece",
    "decompose",
    "expected_calibration_error",
    "load",
    "log_loss",
    "observed_over_expected",
    "reliability_curve",
    "replay",
    "save",
    "smooth_ece",
    "threshold",
    "top_label_ece",
]

# A process that only calibrates starts a fifth sooner without the upper layers.
MODULES_OF_KINDS.update(
    context_map="driftcal.core.maps.context_map",
    running_summary="driftcal.metrics",
    live="driftcal.live",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        layers = "conformance", "metrics", "metrics.thresholds", "live", "evaluate"
        for layer in layers if name in __all__ else ():
            module = importlib.import_module(f"driftcal.{layer}")
            if name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'driftcal' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
