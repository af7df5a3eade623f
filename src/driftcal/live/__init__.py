"""Calibration in production: delayed outcomes, context, model versions and monitoring."""

from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.monitor.finding import Finding
from driftcal.live.status import LateOutcomesWarning, LiveStatus, Resolution

__all__ = ["Finding", "LateOutcomesWarning", "LiveCalibrator", "LiveStatus", "Resolution"]
