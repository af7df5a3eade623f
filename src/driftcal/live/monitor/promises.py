"""What a stream was asked to keep to: the limits on its odds, and its goals."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.monitor.finding import NO_RATIO, Finding, times_in_words
from driftcal.live.stored import Stored
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import Estimate
from driftcal.metrics.thresholds import Goal

MAX_ENDED = 50

_MOST_CUTS = 128  # Steps, so four windows.
_OFTEN = 0.01  # The share of forecasts from which a limit is said to bind.


class Promises(Stored):
    """The cut-offs that each goal has had, and findings about what is not being kept.

    Attributes:
        cuts: By goal, rows of a time and the cut-off from then on.
        current: By goal, or by "" for the limits.
    """

    def __init__(self) -> None:
        self.cuts: dict[str, Floats] = {}
        self.current: dict[str, Finding] = {}
        self.ended: list[Finding] = []

    def note_cuts(self, now: int, cuts: dict[str, float]) -> None:
        """Take every goal's present cut-off."""
        old = {name: self.cuts.get(name, np.empty((0, 2)))[1 - _MOST_CUTS :] for name in cuts}
        self.cuts = {name: np.vstack([old[name], [now, cut]]) for name, cut in cuts.items()}

    def cuts_at(self, name: str, times: Ints) -> Floats:
        """A goal's cut-offs at some times."""
        own = self.cuts[name]
        cuts: Floats = own[(own[:, 0].searchsorted(times, "right") - 1).clip(0), 1]
        return cuts

    def step(self, now: int, faults: dict[str, Finding | None]) -> None:
        """Take what is wrong now with some promises."""
        for key, finding in faults.items():
            old = self.current.pop(key, None)
            if finding and not old:  # One that reaches back to its last end goes on from there.
                olds = (e for e in self.ended if _subject(e) == _subject(finding))
                if old := next((e for e in olds if (e.until or 0) >= finding.since), None):
                    self.ended = [each for each in self.ended if each is not old]
            if finding:
                self.current[key] = replace(finding, since=(old or finding).since)
            elif old:
                self.ended = [*self.ended[1 - MAX_ENDED :], replace(old, until=now / SECOND)]

    def to_state(self) -> State:
        found: list[tuple[str | None, Any]] = [
            (key, each.to_dict()) for key, each in self.current.items()
        ]
        found += [(None, each.to_dict()) for each in self.ended]
        cuts = {str(place): each.copy() for place, each in enumerate(self.cuts.values())}
        return State("part", {"goals": list(self.cuts), "findings": list(map(list, found))}, cuts)

    def restore(self, state: State) -> None:
        for place, name in enumerate(state.settings["goals"]):
            self.cuts[name] = state.array(str(place), float, (None, 2))
        for key, facts in state.settings["findings"]:
            finding = Finding(**facts | {"ratio": NO_RATIO})
            if key is None:
                self.ended.append(finding)
            else:
                self.current[key] = finding


def _subject(finding: Finding) -> str:
    return finding.text.rpartition(":")[0]


def limit_binding(now: int, gaps: Floats, tolerance: float) -> Finding | None:
    """`gaps` are how far recent forecasts' log-odds would be from those that the limits allow."""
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
    """A goal is missed if the whole interval is, by more than the tolerance on the odds."""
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
