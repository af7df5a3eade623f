"""One model version: its calibrator, and the provisional correction on top of it."""

import copy

import numpy as np

from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.live.classes import FIRST, reweighted, with_odds_scaled
from driftcal.live.cohorts import Cohorts
from driftcal.live.delays import Delays
from driftcal.live.hindsight import Hindsight, blend
from driftcal.live.part import Part
from driftcal.live.provisional import MIN_KNOWN, N_EXPERTS, propose
from driftcal.live.settings import Settings
from driftcal.live.shrinkage import POOL

SAMPLE = 512
"""How many scores it takes to see how far a calibrator has moved."""

_NEW_FOR = 2  # Windows: one until anything closes, and one for the calibrator to learn.
_NEWS_WORTH_HEARING = 1 / 256  # New reports, as a share of those in open windows.
_UNBORN = np.iinfo(np.int64).max


class Version(Part):
    """Everything that is learned separately for each version of the model.

    Attributes:
        serial: Its number in the book, never used again.
        weights: The provisional correction: one row, with a weight for each class.
        whole: The error that all segments have lately shared.
    """

    _arrays = ("serial", "weights", "whole", "shifts", "_born", "_n_reports", "_n_heard")
    _parts = ("calibrator", "cohorts")

    def __init__(self, serial: int, start: Calibrator, settings: Settings, n_classes: int) -> None:
        self.serial, self.calibrator = serial, copy.deepcopy(start)
        self.whole = np.zeros((n_classes, POOL))
        self.restart(settings)

    def restart(self, settings: Settings) -> None:
        """Forget the open forecasts."""
        n_classes, self._settings = len(self.whole), settings
        self.cohorts = Cohorts(settings.window, n_classes, N_EXPERTS)
        self.weights, self.shifts = np.ones((1, n_classes)), np.zeros((n_classes, N_EXPERTS))
        self._born = _UNBORN
        self._n_reports = self._n_heard = 0

    def calibrate(self, scores: Floats) -> Floats:
        """A new table of the calibrator's own forecasts."""
        forecasts: Floats = self.calibrator.calibrate(self._as_input(scores))
        return forecasts.reshape(scores.shape)

    def correct(self, forecasts: Floats) -> Floats:
        """A new table, with the provisional correction."""
        return reweighted(forecasts, self.weights, FIRST)

    def learn(self, scores: Floats, outcomes: Floats, as_of: Ints, open_scores: Floats) -> None:
        """Teach the calibrator.

        Whatever that changes in its forecasts of `open_scores` is no longer a surprise in the
        open cohorts, and so is not corrected for twice.
        """
        probe = open_scores if len(open_scores) else scores[-SAMPLE:]
        before = self._class_totals(probe)
        self.calibrator.learn(self._as_input(scores), outcomes, as_of=as_of)
        self.cohorts.rescale(self._class_totals(probe) / before)

    def hear(self, n_reports: int) -> bool:
        """Count early reports. Returns whether enough have come to revise the correction."""
        self._n_reports += n_reports
        return n_reports > 0 and self._n_reports >= self._n_heard * _NEWS_WORTH_HEARING

    def revise(self, now: int, delays: Delays, hindsight: Hindsight) -> None:
        """Work out the provisional correction afresh."""
        window, cohorts = self._settings.window, self.cohorts
        self._born = min(self._born, now)
        is_new = now - self._born < _NEW_FOR * window
        # Delays are unknown until a window has closed, and hindsight takes another to expose any
        # that mislead. The first may come from one odd hour or season, so trust in them grows.
        experience = max((now - delays.since) / window - 1, 0)
        known = np.minimum(delays.known, MIN_KNOWN + 20 * experience**2 if experience else 0.0)
        trust = min(0.25 + experience / 2, 1.0)
        self._n_heard = propose(
            self.shifts,
            cohorts.ring,
            cohorts.sums,
            cohorts.heard,
            now,
            window,
            delays.silence,
            known,
            is_new,
        )
        self._n_reports = 0
        blend(self.weights, self.shifts, hindsight.shares, trust)

    def _as_input(self, scores: Floats) -> Floats:
        if scores.shape[1] > 1:
            return scores
        return with_odds_scaled(scores, self._settings.keep_rate).reshape(-1)

    def _class_totals(self, scores: Floats) -> Floats:
        totals: Floats = self.calibrate(scores).sum(axis=0)
        if totals.size == 1:
            totals = np.array([max(len(scores) - totals[0], 0.0), totals[0]])
        return totals + 1e-9
