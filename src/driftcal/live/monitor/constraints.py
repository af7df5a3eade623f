"""Findings about the user's constraints: the goals, and the limits on the odds."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.monitor.finding import MAX_ENDED, NO_RATIO, Finding, times_in_words
from driftcal.live.stored import Stored
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate
from driftcal.metrics.thresholds import Goal

LIMITS = ""  # The name under which `odds_within` is kept beside the goals.

_MOST_CUTS = 128  # Steps, so four windows.
_OFTEN = 0.01  # The share of forecasts from which a limit is said to bind.


class Constraints(Stored):
    """The cut-offs that each goal has had, and the findings about goals and limits.

    Attributes:
        cuts: By goal, rows of a time and the cut-off from then on.
        current: The open findings, by goal or `LIMITS`.
        ended: The ended ones, each with that name, or with None if it must not be reopened.
    """

    def __init__(self) -> None:
        self.cuts: dict[str, Floats] = {}
        self.current: dict[str, Finding] = {}
        self.ended: list[tuple[str | None, Finding]] = []

    @property
    def findings(self) -> list[Finding]:
        """Ended and open."""
        return [finding for _, finding in (*self.ended, *self.current.items())]

    def note_cuts(self, now: int, cuts: dict[str, float]) -> None:
        """Record every goal's current cut-off."""
        old = {name: self.cuts.get(name, np.empty((0, 2)))[1 - _MOST_CUTS :] for name in cuts}
        self.cuts = {name: np.vstack([old[name], [now, cut]]) for name, cut in cuts.items()}

    def cuts_at(self, name: str, times: Ints) -> Floats:
        """A goal's cut-offs at some times."""
        own = self.cuts[name]
        cuts: Floats = own[(own[:, 0].searchsorted(times, "right") - 1).clip(0), 1]
        return cuts

    def update(self, now: int, found: dict[str, Finding | None]) -> None:
        """Open or end the findings of these constraints. None means that one is met."""
        for name, finding in found.items():
            old = self.current.pop(name, None)
            if finding:
                old = old or self._reopen(name, finding.since) or finding
                self.current[name] = replace(finding, since=old.since)
            elif old:
                self.ended.append((name, replace(old, until=now / SECOND)))
                del self.ended[:-MAX_ENDED]

    def disown(self, names: Iterable[str]) -> None:
        """Keep the ended findings of goals that were redefined from ever being reopened."""
        redefined = set(names)
        self.ended = [(None if name in redefined else name, each) for name, each in self.ended]

    def _reopen(self, name: str, since: float) -> Finding | None:
        """Take out an ended finding that a new one overlaps, so that the two become one."""
        for index, (own_name, finding) in enumerate(self.ended):
            if own_name == name and (finding.until or 0) >= since:
                return self.ended.pop(index)[1]
        return None

    def to_state(self) -> State:
        found = [[name, each.to_dict()] for name, each in (*self.current.items(), *self.ended)]
        cuts = {str(index): each.copy() for index, each in enumerate(self.cuts.values())}
        return State("part", {"goals": list(self.cuts), "findings": found}, cuts)

    def restore(self, state: State) -> None:
        for index, name in enumerate(state.settings["goals"]):
            self.cuts[name] = state.array(str(index), float, (None, 2))
        for name, fields in state.settings["findings"]:
            finding = Finding(**fields | {"ratio": NO_RATIO})
            if finding.until is None:
                self.current[name] = finding
            else:
                self.ended.append((name, finding))


def limit_binding(now: int, gaps: Floats, tolerance: float) -> Finding | None:
    """A finding if the limits often bind. `gaps` are the log-odds that they hold back."""
    is_held = np.abs(gaps) > math.log1p(tolerance)
    if not is_held.any() or is_held.mean() < _OFTEN:
        return None
    gap = float(np.median(gaps[is_held]))
    text = (
        f"The limits on the odds hold back {is_held.mean():.0%} of recent forecasts. Their odds "
        f"would be {times_in_words(math.exp(gap))} {'higher' if gap > 0 else 'lower'}."
    )
    advice = "Widen odds_within if the correction is to be trusted, or else retrain the model."
    return Finding("forecasts", {}, NO_RATIO, now / SECOND, None, 0.0, text, advice, "limited")


def goal_missed(
    name: str, goal: Goal, reached: Estimate, since: int, tolerance: float
) -> Finding | None:
    """A finding if the whole interval misses the goal by more than the tolerance on the odds."""
    best = reached.high if goal.is_floor else 1 - reached.low
    if not best * (1 - goal.share) * (1 + tolerance) < goal.share * (1 - best):
        return None
    text = (
        f"The goal {name} ({goal}) is being missed: recent decisions reach about "
        f"{100 * reached.value:.3g}%."
    )
    advice = "Look at the other findings. If there are none, raise the goal's confidence."
    facts = NO_RATIO, since / SECOND, None, 0.0, text, advice, "goal missed"
    return Finding("forecasts", {}, *facts)
