"""Findings about the feed: forecasts or outcomes that have stopped, are late, or are biased."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.live.exposure.outages import RECURRENCES
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.monitor.feed import FeedHealth
from driftcal.live.monitor.finding import (
    CLASS,
    MAX_ENDED,
    NO_RATIO,
    Finding,
    in_words,
    place_in_words,
    times_in_words,
)
from driftcal.live.monitor.outcomes import BlindSpot, Lateness, PositivesOnly
from driftcal.live.monitor.pauses import STOPPED, Pauses
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.stored import Stored, require
from driftcal.live.times import DAY, SECOND, WEEK
from driftcal.metrics import Estimate

CHANGED = "delays have changed"
OF_TIMING = ("no outcomes", "behind", "lost", CHANGED)

ADVICE = {
    "no forecasts": "Check that the application still sends its scores to this stream.",
    "no outcomes": "Check the job that reports outcomes, and send what it has missed.",
    "behind": "Check the job that reports outcomes. Meanwhile, forecasts hold their level.",
    "lost": "Send them again while their windows are open. Those forecasts are not judged.",
    CHANGED: "Check that the window still covers them. The new delays are being learned.",
    "positives only": 'If silence means a negative, configure unreported="negative".',
    "too late": (
        "Check that outcomes carry the ids of their forecasts, and configure a longer window. If "
        "the window is what defines the outcome, configure expect_late."
    ),
    "blind spot": "Let a random sample of these events through, and give decide() its propensity.",
}

_OF_DELAYS = ("behind", CHANGED)
_LOST_SHARE = 0.25  # With fewer missing, an outage's reports have come after all.


class FeedFindings(Stored):
    """The open and ended findings about the feed.

    Attributes:
        first: When the first forecast was issued.
        late_until: Until then, reports may be late for a shorter window that the stream had.
        current: The findings at the last step.
    """

    _arrays = ("first", "late_until")
    _parts = ("health", "forecasts", "outcomes", "lateness", "positives_only", "blind_spot")
    _optional = ("health", "forecasts", "outcomes", "blind_spot")

    def __init__(self, ledger: Ledger, subgroups: Subgroups, settings: Settings) -> None:
        self._ledger, self._subgroups, self._settings = ledger, subgroups, settings
        self.health, self.first = FeedHealth(subgroups, settings), NEVER
        self.forecasts, self.outcomes = Pauses(settings.window), Pauses(settings.window)
        self.lateness = Lateness(max(subgroups.columns, 2))
        self.positives_only, self.blind_spot = PositivesOnly(), BlindSpot()
        self.late_until = UNSET
        self.current: list[Finding] = []
        self.ended: list[Finding] = []

    def step(self, now: int) -> None:
        """Update the open and ended findings."""
        self.current, self.ended = self._record(now, has_new_reports=False)

    def findings(self, now: int, has_new_reports: bool, mature: int) -> list[Finding]:
        """The open and ended findings as of a time.

        Args:
            has_new_reports: Whether outcomes came after the last refresh.
            mature: Forecasts before this time have had most of their reports, or never will.
        """
        current, ended = self._record(now, has_new_reports)
        found = [each for each in current + ended if not self._is_usual(each, current + ended, now)]
        found += self._lost(now, mature)
        if self.positives_only.is_plain:  # Until that was plain, the negatives seemed to be late.
            return [each for each in found if each.kind not in OF_TIMING[1:]]
        return found

    def behind(self, now: int) -> float:
        """By how many seconds the feed, or a part of it, is behind."""
        since = int(self.health.gaps["since"].min(initial=self.health.stalled))
        delay_shift = self.health.delay_shift
        return (now - since if since < NEVER else delay_shift.lag if delay_shift else 0) / SECOND

    def _record(self, now: int, has_new_reports: bool) -> tuple[list[Finding], list[Finding]]:
        """The open and ended findings. One that was already open keeps its start."""
        known = {(each.kind, *each.where.items()): each for each in self.current}
        current, faults = [], self._faults(now, has_new_reports)
        for each in faults:
            old = known.pop((each.kind, *each.where.items()), each)
            current.append(each if each.kind.startswith("no ") else replace(each, since=old.since))
        if any(each.kind == "no outcomes" for each in faults):
            known.pop(("behind",), None)
        ended = list(self.ended)
        for each in known.values():
            if each.kind == CHANGED and now - each.since * SECOND < self._settings.window:
                current.append(each)  # The evidence fades as the new delays are learned.
            else:
                ended.append(replace(each, until=now / SECOND))
        return current, ended[-MAX_ENDED:]

    def _is_usual(self, finding: Finding, others: list[Finding], now: int) -> bool:
        """Whether a pause or delay proved to be routine, such as a first night or a weekend."""
        since, until = finding.since * SECOND, (finding.until or now / SECOND) * SECOND
        if finding.kind in _OF_DELAYS:
            starts = (each.since * SECOND for each in others if each.kind in _OF_DELAYS)
            lags = (abs(start - since) for start in starts)
            is_weekly = any(lag > DAY >= min(lag % WEEK, -lag % WEEK) for lag in lags)
            return is_weekly and (until - since < WEEK / 2 or finding.kind == CHANGED)
        pauses = {"no forecasts": self.forecasts, "no outcomes": self.outcomes}.get(finding.kind)
        if pauses is None or finding.until is None:
            return False
        is_young = since - self.first <= RECURRENCES * max(
            self._settings.window, STOPPED * pauses.usual
        )
        return is_young and not pauses.is_long(int(until - since))

    def _faults(self, now: int, has_new_reports: bool) -> list[Finding]:
        ledger, faults = self._ledger, []
        if self.forecasts.last == UNSET and not ledger.table.end:
            return []
        issued = self.forecasts.last
        if ledger.table.end:
            issued = max(issued, int(ledger.rows[ledger.table.end - 1]["time"]))
        if self.forecasts.is_long(now - issued):
            text = f"No forecast was asked for in {_words(now - issued)}."
            faults.append(_finding("no forecasts", issued, text))
        last_report = ledger.clock.now if has_new_reports else self.outcomes.last
        quiet = max(last_report, min(self.first, now))
        # Silence is no fault if forecasts stopped too, or if few reports were to be expected.
        is_long = self.outcomes.is_long(issued - quiet) and now - quiet > 2 * self._settings.window
        if self.outcomes.is_long(now - quiet) and (self.behind(now) or is_long):
            text = f"No outcome was reported in {_words(now - quiet)}."
            faults.append(_finding("no outcomes", quiet, text))
        else:
            faults += self._delays(now)
        return faults + self._of_settings(ledger.clock.now)

    def _delays(self, now: int) -> list[Finding]:
        """Findings for parts of the feed that are down, or else for a change in its delays."""
        found, delay_shift = [], self.health.delay_shift
        for column, code, _, _, since, observed, expected in self._gaps():
            if since < NEVER and self.outcomes.is_long(now - since):
                where = self._where_of(column, code)
                text = f"Few outcomes{place_in_words(where)} came in {_words(now - since)}"
                found.append(_finding("behind", since, text, where, observed, expected))
        if found or not delay_shift:
            return found
        where = self._where_of(delay_shift.column, delay_shift.code)
        subject = f"Outcomes{place_in_words(where)}"
        if delay_shift.lag:
            text = f"{subject} are about {_words(delay_shift.lag)} behind, whatever their age."
            is_long = self.outcomes.is_long(delay_shift.lag)
            return [_finding("behind", self._ledger.clock.now, text, where)] if is_long else []
        text = f"{subject} come about {times_in_words(delay_shift.speed)} "
        text += "sooner than they did." if delay_shift.speed > 1 else "later than they did."
        return [
            _finding(
                CHANGED, max(self._ledger.clock.now - delay_shift.age, self.first), text, where
            )
        ]

    def _lost(self, now: int, mature: int) -> list[Finding]:
        """Outages whose reports never came, though later ones did or their windows have closed."""
        found, length, window = [], self._settings.period, self._settings.window
        for column, code, first, last, since, observed, expected in self._gaps():
            is_short = expected - observed > max(_LOST_SHARE * expected, 3 * math.sqrt(expected))
            is_over = (since == NEVER and mature > (last + 1) * length) or now - since > window
            if is_short and is_over:
                where, until = self._where_of(column, code), min((last + 1) * length, now)
                text = f"Outcomes{place_in_words(where)} were lost to an outage of the feed"
                start = max(first * length, self.first)
                lost = _finding("lost", start, text, where, observed, expected)
                found.append(lost if now - until < window else replace(lost, until=until / SECOND))
        return found

    def _gaps(self) -> list[list[Any]]:
        """The outages, with adjacent pieces joined. One of the whole feed hides those of parts."""
        gaps, joined = self.health.gaps, list[list[Any]]()
        near = self._settings.periods_per_window // 8
        for gap in np.sort(gaps[gaps["last"] < NEVER], order=["column", "code", "first"]).tolist():
            if joined and joined[-1][:2] == list(gap[:2]) and gap[2] <= joined[-1][3] + near:
                own = joined[-1]
                own[3:] = max(own[3], gap[3]), min(own[4], gap[4]), own[5] + gap[5], own[6] + gap[6]
            else:
                joined.append(list(gap))
        whole = [gap for gap in joined if gap[0] == -1]
        parts = (gap for gap in joined if not any(w[2] <= gap[3] and gap[2] <= w[3] for w in whole))
        return [*whole, *parts]

    def _of_settings(self, now: int) -> list[Finding]:
        """Outcomes that do not suit the settings."""
        found = []
        if self.positives_only.is_plain:
            text = "Every outcome is positive and many forecasts get none."
            found.append(_finding("positives only", now, f"{text} Nothing true can be learned."))
        if self.lateness.too_late:
            k, share = self.lateness.worst
            where = {CLASS: str(k)} if self._subgroups.columns > 1 else {}
            which = f"outcomes{place_in_words(where)}" if where else ("negatives", "positives")[k]
            text = f"{share:.0%} of recent {which} missed the window, or had unknown ids."
            found.append(_finding("too late", now, f"{text} That biases forecasts.", where))
        low, high = self.blind_spot.scores.tolist()
        if high:
            text = f"Outcomes are next to never observed for scores from {low:.3g} to {high:.3g}"
            found.append(_finding("blind spot", now, f"{text}, so forecasts there are a guess."))
        return found

    def _where_of(self, column: int, code: int) -> dict[str, str]:
        """See `Channels.names`."""
        if column < 0:
            return {CLASS: str(code)} if column == -2 else {}
        name = list(self._subgroups.vocabulary.kinds)[column]
        return {name: self._subgroups.vocabulary.categories[name].names[code] or ""}

    def to_state(self) -> State:
        state, names = super().to_state(), ("kind", "since", "until", "text", "where")
        for key, found in (("current", self.current), ("ended", self.ended)):
            state.settings[key] = [[f[n] for n in (*names, "observed", "expected")] for f in found]
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        for key in ("current", "ended"):
            require(
                all(facts[0] in ADVICE for facts in state.settings[key]), "a finding is invalid"
            )
            found = [
                replace(_finding(kind, 0, "", *rest), since=since, until=until, text=text)
                for kind, since, until, text, *rest in state.settings[key]
            ]
            setattr(self, key, found)


def _words(microseconds: float) -> str:
    return in_words(microseconds / SECOND)


def _finding(
    kind: str,
    since: int,
    text: str,
    where: dict[str, str] | None = None,
    observed: float | None = None,
    expected: float | None = None,
) -> Finding:
    ratio = NO_RATIO
    if observed is not None and expected:
        text += f": {observed:,.0f} reports were seen, and {expected:,.0f} expected."
        ratio = Estimate(observed / expected)
    facts = where or {}, ratio, since / SECOND, None, 0.0, text, ADVICE[kind], kind
    return Finding("feed", *facts, observed=observed, expected=expected)
