"""Keeps a deployed classifier's probabilities true as outcomes arrive and the world drifts."""

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.calibrators.auto.multiclass import AutoMulticlassCalibrator
from driftcal.calibrators.buckets import MWUCalibrator, OnlineSGD, PerBucketEMA
from driftcal.calibrators.online_platt import OnlinePlattScaling
from driftcal.calibrators.online_temperature import OnlineTemperatureScaling
from driftcal.calibrators.refitting.isotonic import IsotonicCalibrator
from driftcal.calibrators.refitting.platt import PlattScaling
from driftcal.calibrators.refitting.temperature import TemperatureScaling
from driftcal.calibrators.streaming_isotonic import StreamingIsotonicCalibrator
from driftcal.core.calibrator import Calibrator
from driftcal.core.frozen import FrozenMap
from driftcal.core.state import StateError
from driftcal.core.storage import load, save
from driftcal.core.tally import Tally
from driftcal.evaluate import ReplayResult, replay
from driftcal.live import LateOutcomesWarning, LiveCalibrator, LiveStatus, Resolution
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

__version__ = "0.1.0"
__all__ = [
    "AutoCalibrator",
    "AutoMulticlassCalibrator",
    "Calibrator",
    "Estimate",
    "FrozenMap",
    "IsotonicCalibrator",
    "LateOutcomesWarning",
    "LiveCalibrator",
    "LiveStatus",
    "MWUCalibrator",
    "OnlinePlattScaling",
    "OnlineSGD",
    "OnlineTemperatureScaling",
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
    "top_label_ece",
]
