"""Scores, calibration errors, reliability curves and running summaries."""

from driftcal.metrics.bias import calibration_intercept, calibration_slope, observed_over_expected
from driftcal.metrics.decomposition import decompose
from driftcal.metrics.ece import (
    classwise_ece,
    debiased_ece,
    expected_calibration_error,
    top_label_ece,
)
from driftcal.metrics.intervals import Estimate
from driftcal.metrics.reliability import reliability_curve
from driftcal.metrics.scores import brier_score, log_loss
from driftcal.metrics.smooth import smooth_ece
from driftcal.metrics.summary import RunningSummary

__all__ = [
    "Estimate",
    "RunningSummary",
    "brier_score",
    "calibration_intercept",
    "calibration_slope",
    "classwise_ece",
    "debiased_ece",
    "decompose",
    "expected_calibration_error",
    "log_loss",
    "observed_over_expected",
    "reliability_curve",
    "smooth_ece",
    "top_label_ece",
]
