"""Replaying a log, and comparing methods on it."""

from driftcal.evaluate.replaying.replay import ReplayResult, replay

__all__ = ["ReplayResult", "replay"]
