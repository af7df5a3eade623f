"""Scores and alarms, for the raw model and for the issued forecasts."""

from driftcal.core import checks
from driftcal.core.maps import apply_temperature
from driftcal.core.types import Floats, Inputs, Ints
from driftcal.live.alarm import Alarm
from driftcal.live.classes import with_odds_scaled
from driftcal.live.part import Part
from driftcal.live.settings import Settings
from driftcal.metrics import RunningSummary


class Monitor(Part):
    """Judges events in issue order, since the outcomes that happen to be in are a biased sample."""

    _parts = ("raw", "issued", "raw_alarm", "alarm")

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self._inputs, self._keep_rate = inputs, settings.keep_rate
        self.raw, self.issued = RunningSummary(), RunningSummary()
        self.raw_alarm = Alarm(settings.false_alarm_every, settings.tolerance)
        self.alarm = Alarm(settings.false_alarm_every, settings.tolerance)

    def add(self, scores: Floats, forecasts: Floats, outcomes: Floats, times: Ints) -> None:
        """Take in events, in issue order. Multiclass alarms watch the top label."""
        if self._inputs == "binary":
            self.raw.add(outcomes, scores[:, 0])
            self.issued.add(outcomes, forecasts[:, 0])
            self.raw_alarm.watch(with_odds_scaled(scores, self._keep_rate)[:, 0], outcomes, times)
            self.alarm.watch(forecasts[:, 0], outcomes, times)
            return
        raw = apply_temperature(checks.check_logits(scores, "p", self._inputs), 1.0)
        for table, summary, alarm in (
            (raw, self.raw, self.raw_alarm),
            (forecasts, self.issued, self.alarm),
        ):
            summary.add(outcomes, table)
            alarm.watch(table.max(axis=1), (table.argmax(axis=1) == outcomes).astype(float), times)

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
