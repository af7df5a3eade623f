"""Findings about the feed: forecasts or outcomes that have stopped, run late or mislead."""

import math

import numpy as np

from driftcal.core.state import State
from driftcal.live.ledger.clock import UNSET
from driftcal.live.monitor.feed import FeedHealth
from driftcal.live.monitor.finding import Finding, in_words
from driftcal.live.monitor.monitor import Monitor
from driftcal.live.monitor.outcomes import LATE_SHARE
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require
from driftcal.live.times import SECOND
from driftcal.metrics import Estimate

MAX_ENDED = 50

_HABIT = 3  # A pause is a habit once it has happened this often,
_TURN = 16  # in two turns of this many windows, or of the longest pause if that is longer.
_KNOWN = 20  # Until there have been this many pauses, only one of a whole window is long.
_STOPPED = 3.0  # In habitual pauses.
_SHORTEST = 1 / 32  # In windows.

ADVICE = {
    "no forecasts": "Check that the application still sends its scores to this stream.",
    "no outcomes": "Check the job that reports outcomes, and send what it has missed.",
    "behind": "Check the job that reports outcomes. Meanwhile, forecasts hold their level.",
    "positives only": 'If silence means a negative, set unreported="negative" on a new stream.',
    "too late": "Lengthen the window, and check that outcomes carry the ids of their forecasts.",
    "blind spot": "Let a random sample of these events through, and give decide() its propensity.",
}


class Rhythm(Stored):
    """When something last came, and its longest recent pauses.

    Attributes:
        pauses: The longest since `turned`, shortest first, and the same for the turn before.
    """

    _arrays = ("last", "turned", "n_pauses", "pauses")

    def __init__(self, window: int) -> None:
        self._window, self.last, self.turned, self.n_pauses = window, UNSET, UNSET, 0
        self.pauses = np.zeros((2, _HABIT), np.int64)

    @property
    def habit(self) -> int:
        """The longest pause that keeps coming, such as that between daily files."""
        longest = sorted(self.pauses.reshape(-1).tolist())[-_HABIT:]
        return next((int(length) for length in longest if length), 0)

    def note(self, time: int) -> None:
        """More came, up to this time. A pause runs from the end of one batch to the next's."""
        if time > self.last > UNSET:
            self.n_pauses += 1
            if time - self.turned > _TURN * max(self._window, int(self.pauses[0, -1])):
                self.pauses[1], self.pauses[0], self.turned = self.pauses[0], 0, time
            if time - self.last > self.pauses[0, 0]:
                self.pauses[0, 0] = time - self.last
                self.pauses[0].sort()
        self.last = max(self.last, time)

    def is_long(self, pause: int) -> bool:
        """Whether a pause is far beyond the habit."""
        least = self._window * (_SHORTEST if self.n_pauses >= _KNOWN else 1)
        return pause > max(_STOPPED * self.habit, least)


class Pulse(Stored):
    """Watches the feed.

    Attributes:
        current: By kind, the start and the sentence of each finding at the last step.
        ended: The kind, start, end and sentence of each.
    """

    _parts = ("forecasts", "outcomes")

    def __init__(self, sources: Sources, monitor: Monitor, health: FeedHealth) -> None:
        self._sources, self._monitor, self._health = sources, monitor, health
        self._window = window = sources.settings.window
        self.forecasts, self.outcomes = Rhythm(window), Rhythm(window)
        self.current: dict[str, tuple[int, str]] = {}
        self.ended: list[tuple[str, int, int, str]] = []

    def step(self, now: int, first: float) -> None:
        """Keep a record of what is wrong now."""
        faults = self._faults(now, first, has_news=False)
        for kind, (since, text) in self.current.items():
            if kind not in faults and not (kind == "behind" and "no outcomes" in faults):
                self.ended = [*self.ended[1 - MAX_ENDED :], (kind, since, now, text)]
        self.current = faults

    def findings(self, now: int, first: float, has_news: bool, ended: bool) -> list[Finding]:
        """What is wrong at a time. `has_news` says that outcomes came after the last refresh."""
        faults = self._faults(now, first, has_news)
        found = [_finding(kind, since, None, text) for kind, (since, text) in faults.items()]
        if ended:
            over = [(k, s, now, text) for k, (s, text) in self.current.items() if k not in faults]
            faults_over = self.ended + over
            found += [_finding(*f) for f in faults_over if not self._was_habit(*f[:3], first)]
        if "positives only" in faults:  # Until that was plain, the negatives seemed to be late.
            return [each for each in found if each.kind != "behind"]
        return found

    def _was_habit(self, kind: str, since: int, until: int, first: float) -> bool:
        """Whether a young stream's pause, such as its first night, has turned out to be usual."""
        rhythm = {"no forecasts": self.forecasts, "no outcomes": self.outcomes}.get(kind)
        if rhythm is None or since - first > _HABIT * max(self._window, _STOPPED * rhythm.habit):
            return False
        return not rhythm.is_long(until - since)

    def _faults(self, now: int, first: float, has_news: bool) -> dict[str, tuple[int, str]]:
        ledger, monitor, faults = self._sources.ledger, self._monitor, {}
        if self.forecasts.last == UNSET and not ledger.table.end:
            return {}
        issued = self.forecasts.last
        if ledger.table.end:
            issued = max(issued, int(ledger.rows[ledger.table.end - 1]["time"]))
        heard = ledger.clock.now if has_news else self.outcomes.last
        if self.forecasts.is_long(now - issued):
            faults["no forecasts"] = issued, f"No forecast was asked for in {_words(now - issued)}."
        behind, quiet = self._health.behind(now), int(max(heard, min(first, now)))
        is_late = behind is not None and self.outcomes.is_long(behind[0])
        if self._have_outcomes_stopped(quiet, issued, now, behind is not None):
            faults["no outcomes"] = quiet, f"No outcome was reported in {_words(now - quiet)}."
        elif behind and is_late and not monitor.positives_only.is_plain:
            faults["behind"] = int(behind[1]), f"Outcomes are about {_words(behind[0])} behind."
        lasting = {}
        if monitor.positives_only.is_plain:
            lasting["positives only"] = (
                "Every outcome reported is positive and many forecasts get none, "
                "so nothing true can be learned."
            )
        if monitor.lateness.too_late:
            lasting["too late"] = (
                f"Over {LATE_SHARE:.0%} of one class's recent outcomes missed the window "
                "or had unknown ids, which biases forecasts."
            )
        low, high = monitor.blind_spot.scores.tolist()
        if high:
            lasting["blind spot"] = (
                f"Outcomes are next to never observed for scores from {low:.3g} to {high:.3g}, "
                "so forecasts there are a guess."
            )
        for kind, text in lasting.items():
            faults[kind] = self.current.get(kind, (ledger.clock.now,))[0], text
        return faults

    def _have_outcomes_stopped(self, quiet: int, issued: int, now: int, is_late: bool) -> bool:
        """Silence is no fault if forecasts stopped too, or if few reports were to be expected."""
        if not self.outcomes.is_long(now - quiet):
            return False
        return is_late or (self.outcomes.is_long(issued - quiet) and now - quiet > 2 * self._window)

    def to_state(self) -> State:
        state = super().to_state()
        state.settings["current"] = [[kind, *facts] for kind, facts in self.current.items()]
        state.settings["ended"] = [list(facts) for facts in self.ended]
        return state

    def restore(self, state: State) -> None:
        super().restore(state)
        self.current = {k: (int(since), str(text)) for k, since, text in state.settings["current"]}
        self.ended = [(k, int(a), int(b), str(text)) for k, a, b, text in state.settings["ended"]]
        kinds = {*self.current, *(facts[0] for facts in self.ended)}
        require(kinds <= ADVICE.keys(), "a finding is astray")


def _words(microseconds: float) -> str:
    return in_words(microseconds / SECOND)


def _finding(kind: str, since: int, until: int | None, text: str) -> Finding:
    end = None if until is None else until / SECOND
    return Finding(
        "feed", {}, Estimate(math.nan), since / SECOND, end, 0.0, text, ADVICE[kind], kind
    )
