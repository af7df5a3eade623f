"""Scores and alarms, for the raw model and for the issued forecasts."""

from typing import Any

from driftcal.core.checks import UNWEIGHTED
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import SILENT
from driftcal.live.monitor.alarm import Alarm
from driftcal.live.monitor.outcomes import BlindSpot, Lateness, PositivesOnly
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored
from driftcal.metrics import RunningSummary


class Monitor(Stored):
    """Judges events once they close, since the outcomes that happen to be in are a biased sample.

    Attributes:
        heaviest: The most that one event has stood for, through sampling.
        lacks_negatives: Set when the feed turns out to hold only positives, for the owner to clear.
    """

    _arrays = ("heaviest",)
    _parts = ("raw", "issued", "raw_alarm", "alarm", "lateness", "positives_only", "blind_spot")

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger, self.heaviest = settings, ledger, 1.0
        self.raw, self.issued = RunningSummary(), RunningSummary()
        self.raw_alarm = Alarm(settings.false_alarm_every, settings.tolerance)
        self.alarm = Alarm(settings.false_alarm_every, settings.tolerance)
        self.lateness = Lateness(max(ledger.scores.shape[1], 2))
        self.positives_only, self.lacks_negatives = PositivesOnly(), False
        self.blind_spot = BlindSpot()

    def watch_outcomes(self, rows: Ints, raw: Floats) -> None:
        """See whether closed rows with these scores have had only positives reported."""
        outcomes = self._ledger.rows["outcome"][rows]
        if raw.shape[1] == 1 and self._settings.unreported == "ignore":
            heard = outcomes != SILENT
            n_silent = int(rows.size - heard.sum())
            self.lacks_negatives |= self.positives_only.has_begun(
                raw[heard], outcomes[heard], n_silent
            )

    def add(self, rows: Ints, raw: Floats) -> None:
        """Take in closed rows whose outcomes count, and their scores after `keep_rate`.

        Multiclass alarms watch the top label.
        """
        facts, is_binary = self._ledger.rows.take(rows), raw.shape[1] == 1
        times, outcomes = facts["time"].copy(), facts["outcome"].clip(0)
        repeats: Any = facts["repeats"]
        sampling: Any = facts["sampling_weight"].astype(float) / facts["propensity"]
        self.heaviest = max(self.heaviest, float(sampling.max()))
        if self.heaviest == 1 and (repeats == 1).all():
            repeats = sampling = None
        served = self._ledger.served.take(rows, axis=0)
        self.raw.add(outcomes, raw, repeats, sampling_weight=sampling)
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
