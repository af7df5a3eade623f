"""An incident is a run of miscalibration in one subgroup. This module words it as a finding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import rel_entr

from driftcal.core.context import MODEL
from driftcal.live.monitor.cusum import EVENTS, EXPECTED, OBSERVED, OWN, TESTED
from driftcal.live.monitor.finding import CLASS, Finding, off_by, place_in_words
from driftcal.live.monitor.steps import HIGHER
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate, wilson

_CLEAR = 3.0  # Standard errors. Many subgroups are looked at, so two would not do.
_IF_WATCHED = (
    "This column is watched, so calibration does not correct for it. Review the model's inputs for "
    "these events, and the decisions made on them."
)


@dataclass
class Incident:
    """See `RUN`. Times are in microseconds, and `until` is that of its last forecast so far."""

    slot: int
    k: int
    about: int
    sign: int
    first: float
    since: float
    raised: float
    until: float
    dispersion: float
    sums: list[list[float]]
    where: dict[str, str]
    is_over: bool

    @property
    def excess(self) -> float:
        """Observed less expected."""
        return self.sums[OWN][OBSERVED] - self.sums[OWN][EXPECTED]

    @property
    def tested_excess(self) -> float:
        """Observed less what the test expected, which may allow for the parent's error."""
        return (self.sums[TESTED][OBSERVED] - self.sums[TESTED][EXPECTED]) * self._scale

    @property
    def information(self) -> float:
        """The variance of the count that was expected."""
        events, _, expected = self.sums[OWN]
        return max(expected * (1 - expected / events), 1e-9)

    @property
    def noise(self) -> float:
        """The standard error of `excess`."""
        events, observed, _ = self.sums[OWN]
        variance = max(observed * (1 - observed / events), self.information)
        return math.sqrt(variance * self.dispersion * self._scale)

    @property
    def is_relative(self) -> bool:
        """Whether it is off only relative to the rest, whose opposite error hides its own."""
        is_part = self.slot == HIGHER or bool(self.where.keys() - {MODEL, CLASS})
        clear = min(_CLEAR * self.noise, abs(self.tested_excess) / 2)
        return is_part and self.sign * self.excess < clear

    @property
    def counts(self) -> tuple[float, float, float]:
        """Events, observed and expected, as the finding gives them."""
        events, observed, expected = self.sums[OWN]
        observed = min(max(observed, 0.0), events)
        if self.is_relative:
            expected = observed - self.tested_excess
        return events, observed, min(max(expected, 1e-12 * events), (1 - 1e-12) * events)

    @property
    def loss(self) -> float:
        """The log loss of the expected rate less that of the observed rate, in nats."""
        events, observed, expected = self.counts
        return float(rel_entr(observed, expected) + rel_entr(events - observed, events - expected))

    @property
    def _scale(self) -> float:
        return self.sums[OWN][EVENTS] / self.sums[TESTED][EVENTS]

    def finding(
        self, start: float, others: Sequence["Incident"], watched: Sequence[str] = ()
    ) -> Finding:
        """As a finding, given the stream's first time, the open incidents and watched columns."""
        events, observed, expected = self.counts
        low, high = wilson(observed / events, self.sums[TESTED][EVENTS] / self.dispersion)
        ratio = Estimate(
            observed / expected, *(float(end * events / expected) for end in (low, high))
        )
        subject = "The calibrated forecasts" if self.about else "The model's scores"
        verb, place = "were" if self.is_over else "are", place_in_words(self.where)
        kind = "too low" if self.sign > 0 else "too high"
        error = f"{verb} {off_by(ratio.value)}{place}"
        if self.slot == HIGHER:
            kind = "too timid" if self.sign > 0 else "too extreme"
            error = f"{verb} {kind}{place}. The higher ones {verb} {off_by(ratio.value)}"
        seen = f"{observed:,.0f} {'cases' if CLASS in self.where else 'positives'} were seen"
        beside = ", compared with the rest" * self.is_relative
        return Finding(
            "forecasts" if self.about else "scores",
            dict(self.where),
            ratio,
            self.since / SECOND,
            self.until / SECOND if self.is_over else None,
            self.loss,
            f"{subject} {error}{beside}: {seen}, and {expected:,.0f} expected.",
            _IF_WATCHED if self.where.keys() & watched else self._advice(start, others),
            kind,
            observed=observed,
            expected=expected,
            from_start=self.since <= start,
        )

    def _advice(self, start: float, others: Sequence["Incident"]) -> str:
        if self.is_over:
            return "Review the decisions made then, and give the cause as context if it recurs."
        if self.about:
            return (
                "Calibration has not caught up, so treat these forecasts with caution. If it "
                "lasts, give whatever sets these events apart as context, or retrain the model."
            )
        if self.where.keys() - {CLASS, MODEL}:
            cause = "Check the model's inputs for these events, and retrain if they are right."
        elif self.since <= start:
            cause = "It was so from the start: check the training data's sampling and keep_rate."
        elif MODEL in self.where:
            cause = "Compare this version's training data and keep_rate with the last one's."
        else:
            cause = "Look for a change in the inputs or in the labels, and retrain if it lasts."
        if any(each.about and (each.holds(self) or self.holds(each)) for each in others):
            return f"{cause} Calibration has not yet made up for it."
        return f"{cause} Until then, decide on the calibrated forecasts and not on the raw scores."

    def holds(self, other: "Incident") -> bool:
        """Whether all of the other's subgroup is in this one's."""
        is_same_kind = (self.slot == HIGHER) == (other.slot == HIGHER)
        return is_same_kind and self.where.items() <= other.where.items()
