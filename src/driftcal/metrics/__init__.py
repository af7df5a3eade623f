"""Scores, calibration errors, reliability curves and running summaries."""

from driftcal.metrics.ece import expected_calibration_error
from driftcal.metrics.scores import brier_score, log_loss
from driftcal.metrics.summary import RunningSummary

__all__ = ["RunningSummary", "brier_score", "expected_calibration_error", "log_loss"]
