"""Replaying a log, and comparing methods on it."""

from driftcal.evaluate.replay import ReplayResult, replay

__all__ = ["ReplayResult", "replay"]
