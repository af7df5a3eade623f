"""Keeps a deployed classifier's probabilities true as outcomes arrive and the world drifts."""

from driftcal import evaluate, live, metrics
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
from driftcal.evaluate import *  # noqa: F403
from driftcal.live import *  # noqa: F403
from driftcal.metrics import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [
    "AutoCalibrator",
    "AutoMulticlassCalibrator",
    "Calibrator",
    "FrozenMap",
    "IsotonicCalibrator",
    "MWUCalibrator",
    "OnlinePlattScaling",
    "OnlineSGD",
    "OnlineTemperatureScaling",
    "PerBucketEMA",
    "PlattScaling",
    "StateError",
    "StreamingIsotonicCalibrator",
    "Tally",
    "TemperatureScaling",
    "load",
    "save",
]
__all__ += evaluate.__all__
__all__ += live.__all__
__all__ += metrics.__all__
