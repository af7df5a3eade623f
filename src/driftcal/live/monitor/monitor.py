"""Scores and alarms, for the raw model and for the issued forecasts."""

import numpy as np
from numpy.typing import NDArray

from driftcal.core.checks import UNWEIGHTED
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence.lessons import Lesson
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.monitor.alarm import Alarm
from driftcal.live.monitor.outcomes import BlindSpot, Lateness, PositivesOnly
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored
from driftcal.metrics import RunningSummary


class Monitor(Stored):
    """Judges events once they settle, since the outcomes that happen to be in are a biased sample.

    Attributes:
        latest: The time of the latest event.
        heaviest: The most that one event has stood for, through sampling.
        lacks_negatives: Set when the feed turns out to hold only positives, for the owner to clear.
    """

    _arrays = ("heaviest", "latest")
    _parts = ("raw", "issued", "raw_alarm", "alarm", "lateness", "positives_only", "blind_spot")

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger, self.heaviest = settings, ledger, 1.0
        self.forget_events()
        self.lateness = Lateness(max(ledger.scores.shape[1], 2))
        self.positives_only, self.lacks_negatives = PositivesOnly(), False
        self.blind_spot = BlindSpot()

    def forget_events(self) -> None:
        """Start the scores and the alarms afresh."""
        settings, self.latest = self._settings, UNSET
        self.raw, self.issued = RunningSummary(), RunningSummary()
        self.raw_alarm = Alarm(settings.false_alarm_every, settings.tolerance)
        self.alarm = Alarm(settings.false_alarm_every, settings.tolerance)

    def add(self, lesson: Lesson, raw: Floats) -> None:
        """Take in settled events, and their scores as probabilities after `keep_rate`.

        Shadow forecasts are left out. Multiclass alarms watch the top label.
        """
        ledger, rows, outcomes = self._ledger, lesson.rows, lesson.outcomes
        is_binary = raw.shape[1] == 1
        if is_binary and self._settings.unreported == "ignore":
            self.lacks_negatives |= self.positives_only.has_begun(raw, outcomes, lesson.n_dropped)
        times = lesson.times
        if ledger.count.shadowed:
            own = ledger.rows["earlier"][rows] == 0
            rows, outcomes, raw, times = rows[own], outcomes[own], raw[own], times[own]
        if not rows.size:
            return
        if (is_straggler := times < self.latest).any():
            order = _spread_evenly(is_straggler)
            rows, outcomes, raw, times = rows[order], outcomes[order], raw[order], times[order]
        self.latest = max(self.latest, int(times.max()))
        repeats = sampling = None
        if lesson.weights.size or self.heaviest > 1:
            facts = ledger.rows.take(rows)
            repeats = facts["repeats"]
            sampling = facts["sampling_weight"].astype(float) / facts["propensity"]
            self.heaviest = max(self.heaviest, float(sampling.max()))
        served = ledger.served.take(rows, axis=0)
        scores = ledger.scores.take(rows, axis=0) if is_binary else raw
        self.raw.add(outcomes, scores, repeats, sampling_weight=sampling)
        self.issued.add(outcomes, served, repeats, sampling_weight=sampling)
        stakes = UNWEIGHTED if sampling is None else sampling / self.heaviest
        for table, alarm in ((raw, self.raw_alarm), (served, self.alarm)):
            if is_binary:
                alarm.watch(table[:, 0], outcomes, times, stakes)
            else:
                is_right = (table.argmax(axis=1) == outcomes).astype(float)
                alarm.watch(table.max(axis=1), is_right, times, stakes)

    def summaries(self) -> dict[str, RunningSummary]:
        """Copies of the two summaries."""
        return {"raw": self.raw + RunningSummary(), "issued": self.issued + RunningSummary()}

    def scores(self) -> dict[str, dict[str, float]]:
        """The summaries' main figures, once there are any."""
        figures = ("n_rows", "log_loss", "brier", "ece", "observed", "expected")
        return {
            name: {figure: getattr(summary, figure) for figure in figures}
            for name, summary in (("raw", self.raw), ("issued", self.issued))
            if summary.n_rows
        }


def _spread_evenly(is_straggler: NDArray[np.bool_]) -> Ints:
    """An order that spreads the stragglers out. They are of the slowest class, and so are a run."""
    places = np.empty(is_straggler.size)
    for own in (is_straggler, ~is_straggler):
        places[own] = (np.arange(own.sum()) + 0.5) / max(own.sum(), 1)
    return places.argsort(kind="stable")
