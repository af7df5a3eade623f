"""The record of what has been found in scores and forecasts. One incident is one finding."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import rel_entr

from driftcal.core.context import MODEL
from driftcal.core.state import State
from driftcal.live.monitor.finding import CLASS, About, Finding, advise, describe
from driftcal.live.monitor.naming import Suspect, choose
from driftcal.live.monitor.places import HIGHER, Places
from driftcal.live.monitor.runs import ENDED, EVENTS, MAIN, NULL, QUIET, RAISED, WORSE, error_of
from driftcal.live.monitor.search import OF_CELLS, OF_HALVES, OF_VERSIONS, Search
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require
from driftcal.live.times import SECOND
from driftcal.metrics import Estimate
from driftcal.metrics.intervals import wilson

MAX_ENDED = 200

_ABOUT: tuple[About, About] = ("scores", "forecasts")
_KINDS = ("too low", "too high")
_IDLE = (2, 32)  # Windows.
_MOST_SUSPECTS = 200
_VERSION_BONUS = 1.25  # Where a version is all of the traffic, it says more than the whole.


@dataclass
class Incident:
    """A finding's facts. Times are in microseconds.

    Attributes:
        run: Its watch's id, class, scores or forecasts, and side.
        half: As in `Suspect`.
        sums: Events, observed and expected, as independent events.
        earlier: The part of those from runs that ended, before it came back.
    """

    run: list[int]
    where: dict[str, str]
    half: int
    since: float
    until: float
    sums: list[float]
    earlier: list[float]
    dispersion: float
    worth: float

    @property
    def loss(self) -> float:
        """In nats."""
        return float(_loss(np.array(self.sums))) / self.worth

    @property
    def error(self) -> float:
        """In log-odds."""
        return _error(self.sums)

    def take(self, run: Any) -> None:
        """Catch up with its run."""
        self.sums = (run["sums"][:NULL] + self.earlier).tolist()
        self.until, self.dispersion = float(run["until"]), float(run["dispersion"])

    def finding(self, is_over: bool, is_served_off: bool = False, is_late: bool = False) -> Finding:
        """In words."""
        events, observed, expected = self.sums
        rate, given = min(max(observed / events, 0.0), 1.0), max(expected / events, 1e-12)
        low, high = wilson(rate, events / self.dispersion)
        ratio = Estimate(rate / given, float(low) / given, float(high) / given)
        about, kind = _ABOUT[self.run[2]], _KINDS[self.run[3]]
        if self.half:
            kind = "too timid" if (kind == "too low") == (self.half > 0) else "too extreme"
        return Finding(
            about,
            dict(self.where),
            ratio,
            self.since / SECOND,
            self.until / SECOND if is_over else None,
            self.loss,
            describe(about, kind, self.where, self.half, ratio.value, is_over),
            advise(about, self.where, is_over, is_served_off, is_late),
            kind,
        )


class Incidents(Stored):
    """The current incidents and the ended ones."""

    def __init__(self, sources: Sources, places: Places, search: Search, window: int) -> None:
        self._sources, self._places, self._search, self._window = sources, places, search, window
        self.current: list[Incident] = []
        self.ended: list[Incident] = []

    def findings(self, ended: bool, is_late: bool) -> list[Finding]:
        """In no order. `is_late` says that many outcomes miss their window."""
        current = [dataclasses.replace(incident) for incident in self.current]
        for incident in current:
            if (run := self._run_of(incident)) is not None:
                incident.take(run)
        served = [each.where.items() for each in current if each.run[2]]
        found = []
        for each in current:
            own = each.where.items()
            is_served_off = any(other <= own or other >= own for other in served)
            found.append(each.finding(False, is_served_off, is_late))
        return found + [each.finding(True) for each in self.ended if ended]

    def review(self) -> None:
        """End the incidents whose runs have ended, and name the runs that are raised."""
        search = self._search
        all_runs, owners = search.runs[: search.table.end], search.owners()
        states, times = all_runs["state"][..., MAIN], search.noises["time"][: search.table.end]
        if not (self.current or states.any()):
            return
        # An error with no step for long has no traffic. A small cell's steps are far apart.
        lasted = (all_runs["until"] - all_runs["since"])[..., MAIN] / self._window
        lasted[search.families[: search.table.end] < OF_CELLS] = 0.0
        is_idle = (times.max() - times)[..., None] > lasted.clip(*_IDLE) * self._window
        is_gone = (is_idle & (states != QUIET)) | (owners < 0)[:, None, None, None]
        states[is_gone] = ENDED
        lasting, is_explained = {}, states == RAISED
        has_ended = np.zeros(2, bool)
        for incident in self.current:
            if (run := self._run_of(incident)) is not None:
                incident.take(run)
            if run is None or run["state"] != RAISED:
                self._end(incident)
                has_ended[incident.run[2]] = True
            else:
                lasting[tuple(incident.run)] = incident
                is_explained[(search.watch_with(incident.run[0]), *incident.run[1:])] = False
        # The echoes of an incident must not outlive it, and be named in its place.
        all_runs[is_explained & has_ended[:, None]] = np.zeros((), all_runs.dtype)
        is_ended = states == ENDED
        pairs = all_runs[is_ended]
        pairs[:, MAIN], pairs[:, WORSE] = pairs[:, WORSE], np.zeros((), pairs.dtype)
        all_runs[is_ended] = pairs
        all_runs[is_gone] = np.zeros((), pairs.dtype)
        self.current = [
            lasting.get(tuple(run)) or self._begin(run, suspect)
            for about in range(2)
            for run, suspect in self._name(about, owners)
        ]

    def _name(self, about: int, owners: Any) -> list[tuple[list[int], Suspect]]:
        """Cells and halves come first, since they are off beyond what their versions are."""
        search, sources = self._search, self._sources
        own = search.runs[: search.table.end, :, about, :, MAIN]
        watches, classes, sides = np.nonzero(own["state"] == RAISED)
        if not watches.size:
            return []
        raised, families = own[watches, classes, sides], search.families[watches]
        merit = _loss(raised["sums"]) * np.where(families == OF_VERSIONS, _VERSION_BONUS, 1.0)
        merit -= search.thresholds[families] * raised["dispersion"]
        order = np.lexsort((-merit, families < OF_HALVES))
        order = order[(np.arange(order.size) < _MOST_SUSPECTS) | (families[order] < OF_CELLS)]
        suspects, keys, versions = [], [], sources.versions
        for i in order.tolist():
            owner, k, run = int(owners[watches[i]]), int(classes[i]), raised[i]
            cell = owner if families[i] >= OF_CELLS else 0
            serial = -1 if cell else int(self._places.serials[owner])
            half = (1 if owner == HIGHER else -1) * int(families[i] == OF_HALVES)
            where = sources.where_of(cell) if cell else {}
            if serial >= 0:
                if versions.n_made == 1 or serial not in versions.by_serial:
                    continue
                where[MODEL] = versions.by_serial[serial].name
            if sources.columns > 1:
                where[CLASS] = str(k)
            events, observed = run["sums"][:2]
            information = max(observed * (1 - observed / events), 0.0) + 1
            doubt = math.sqrt(run["dispersion"] / information)
            suspects.append(
                Suspect(where, k, serial, cell, half, _error(run["sums"]), doubt, run["since"])
            )
            keys.append([int(search.ids[watches[i]]), k, about, int(sides[i])])
        return [(keys[i], suspects[i]) for i in choose(suspects, sources, about)]

    def _begin(self, key: list[int], suspect: Suspect) -> Incident:
        """A new incident, or one of like size that ended within a window and has come back."""
        worth = self._places.worth
        incident = Incident(key, suspect.where, suspect.half, 0.0, 0.0, [], [0.0] * 3, 1.0, worth)
        run = self._run_of(incident)
        incident.take(run)
        incident.since = float(run["since"])
        for old in reversed(self.ended):
            if old.run == key:
                sizes = abs(old.error), abs(incident.error)
                if incident.since - old.until <= self._window and min(sizes) > max(sizes) / 2:
                    self.ended.remove(old)
                    incident.since, incident.earlier = old.since, old.sums
                    incident.take(run)
                break
        return incident

    def _end(self, incident: Incident) -> None:
        self.ended.append(incident)
        if len(self.ended) > MAX_ENDED:
            self.ended.remove(min(self.ended[: MAX_ENDED // 2], key=lambda each: each.loss))

    def _run_of(self, incident: Incident) -> Any:
        watch = self._search.watch_with(incident.run[0])
        return self._search.runs[(watch, *incident.run[1:], MAIN)] if watch else None

    def to_state(self) -> State:
        lists = {"current": self.current, "ended": self.ended}
        return State("part", {k: list(map(dataclasses.asdict, v)) for k, v in lists.items()})

    def restore(self, state: State) -> None:
        self.current = [Incident(**facts) for facts in state.settings["current"]]
        self.ended = [Incident(**facts) for facts in state.settings["ended"]]
        for incident in self.current + self.ended:
            _, k, about, side = incident.run
            is_known = 0 <= k < self._sources.columns and {about, side} <= {0, 1}
            require(is_known and incident.sums[EVENTS] > 0, "a finding is astray")


def _loss(sums: Any) -> Any:
    """What the expected rate loses to the observed one. Sums are along the last axis."""
    events = sums[..., 0]
    rate, given = ((sums[..., i] / events).clip(1e-12, 1 - 1e-12) for i in (1, 2))
    return events * (rel_entr(rate, given) + rel_entr(1 - rate, 1 - given))


def _error(sums: Any) -> float:
    return float(error_of(sums[0], sums[1], sums[2])) or 1e-9
