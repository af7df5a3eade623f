"""The parts of a live calibrator, and the order in which data moves through them.

    issue, resolve, decide -> ledger -> sample -> exposure -> model -> forecasts
                                 '------------------'-------> monitor

A call writes only to the ledger. The other parts are updated by `refresh`: once in each period that
has reports, whenever many reports have accumulated, and at a fixed interval without any.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from driftcal.core.calibrator import Calibrator
from driftcal.core.context import SEGMENT, Values
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.folding import within
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import SAMPLE
from driftcal.live.ledger.archive import Archive
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.exclusions import Exclusions
from driftcal.live.ledger.ledger import Ledger, spread_over
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.ledger.versions import Version, Versions
from driftcal.live.ledger.vocabulary import NOT_GIVEN, Vocabulary
from driftcal.live.model.fingerprint import fingerprint
from driftcal.live.model.fit import Setting, by_source
from driftcal.live.model.last_map import stored_map
from driftcal.live.model.map import Map
from driftcal.live.model.model import Model
from driftcal.live.monitor.constraints import LIMITS, goal_missed, limit_binding
from driftcal.live.monitor.finding import Finding
from driftcal.live.monitor.monitor import STEPS_PER_WINDOW, Monitor
from driftcal.live.monitor.nowcast import Pending
from driftcal.live.monitor.periods import progress_of
from driftcal.live.monitor.selection import select
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.performance import performance_of
from driftcal.live.settings import Settings
from driftcal.live.status import LiveStatus, SegmentStatus
from driftcal.live.stored import Stored
from driftcal.live.thresholds import cut_off_of
from driftcal.live.times import SECOND, in_seconds
from driftcal.metrics.intervals import Z
from driftcal.metrics.thresholds import Goal

UNKNOWN_COLUMNS = 0  # Of a multiclass stream that has had no scores.

_MANY_REPORTS = 1 / 16  # New reports that force a refresh, as a share of those in open windows.
_UNSEEN_CHANGE = 1 / 8  # In log-odds: too recent or too slight for any report to show yet.
_MOST_PENDING = 2**13  # The size of a nowcast's sample of unreported rows, and of reported ones.
_STEPS_PER_GOAL = 4  # Between two checks of whether a goal is met.
_STALE = 8.0  # A feed that is one window behind adds this many times that variance.


class Stream(Stored):
    """Owns the ledger, the model and the monitor, and updates them as the clock moves.

    Attributes:
        refreshed: The time of the last refresh.
        exact: The time of the last one that refitted all open rows from the settled fit.
        scored: The time of the last one that scored closed rows.
        n_reports: Outcomes since the last refresh.
        enough_reports: How many of those trigger the next refresh.
    """

    _arrays = ("refreshed", "exact", "scored", "n_reports", "enough_reports")
    _parts = ("vocabulary", "versions", "ledger", "archive", "monitor")

    def __init__(self, start: Calibrator, settings: Settings, columns: int) -> None:
        self.start, self.settings, self.columns = start, settings, columns
        self.vocabulary = Vocabulary(min(settings.max_segments, 2**26), settings.drop)
        self.versions = Versions(settings, start.n_seen)
        self.ledger = ledger = Ledger(settings.window, columns, settings.max_pending)
        self.archive = Archive(ledger, settings, Exclusions(self.vocabulary, self.versions))
        self._setting = Setting(start, settings, columns, self.vocabulary, self.versions)
        self.model = Model(self._setting, ledger, self.archive)
        subgroups = Subgroups(self.vocabulary, self.versions, columns, self._setting.raw_of)
        self.monitor = Monitor(settings, ledger, self.archive, subgroups)
        self.refreshed = self.exact = self.scored = UNSET
        self.longest_window = np.array([settings.window])
        self.n_reports, self.enough_reports, self._limits = 0, 1, settings.limits
        self._period, self._step = settings.period, settings.window // STEPS_PER_WINDOW

    def with_columns(self, columns: int) -> "Stream":
        """This stream, or a new one if the number of classes was not known until now."""
        if self.columns != UNKNOWN_COLUMNS:
            return self
        stream, old = Stream(self.start, self.settings, columns), self.ledger
        stream.ledger.clock.now, stream.ledger.counts[:] = old.clock.now, old.counts
        stream.archive.exclusions.restore(self.archive.exclusions.to_state())
        held = old.overtaking.held.items()
        stream.ledger.overtaking.held.update(each for each in held if each[1][0] < columns)
        return stream

    def encode(self, context: Mapping[str, Values], rows: int) -> Floats:
        """Encode context for the ledger, adding new columns and values to the vocabulary."""
        self.vocabulary.add_columns(context)
        if len(self.vocabulary.kinds) > self.ledger.context.shape[1]:
            self._add_columns()
        return self.vocabulary.encode(context, rows, admit=True)

    def forecast(self, version: Version, scores: Floats, context: Floats) -> Floats:
        """A new table of one version's forecasts."""
        return self.limited(scores, self.unlimited(version, scores, context))

    def unlimited(self, version: Version, scores: Floats, context: Floats) -> Floats:
        """The model's forecasts, before `odds_within` is applied."""
        served = self.model.map
        return served.forecast(served.curve_for(version), version.serials, scores, context)

    def limited(self, scores: Floats, forecasts: Floats) -> Floats:
        """Apply `odds_within` to the forecasts of these scores."""
        return within(forecasts, scores, self._limits) if self._limits else forecasts

    def interval(self, version: Version, scores: Floats, context: Floats) -> Floats:
        """The forecasts and the two ends of their 95% intervals, along a last axis."""
        unlimited = self.unlimited(version, scores, context)
        q, z = self.limited(scores, unlimited), _log_odds(unlimited)
        margin = Z * np.sqrt(self.variance(version, scores, context))
        return np.stack([q, np.minimum(expit(z - margin), q), np.maximum(expit(z + margin), q)], -1)

    def lasting_map(self) -> Map:
        """A map without transient or seasonal effects, to be served for long without updates."""
        served, latest, ledger = self.model.map.lasting(), self.versions.latest, self.ledger
        if not latest or self.columns > 1:
            return served
        rows = ledger.spread(SAMPLE)
        rows = rows[ledger.rows["version"][rows] == latest.serial]
        error = self.monitor.history.long_run_error(latest.serial)
        if error is not None and rows.size:
            scores, context = ledger.scores[rows], ledger.context[rows]
            wanted = logit(self._setting.raw_of(scores).mean()) + error
            for _ in range(3):
                q = served.forecast(served.curve_for(latest), latest.serials, scores, context)
                shift = np.nan_to_num(wanted - logit(q.mean()), posinf=0, neginf=0)
                served = served.lasting(float(shift))
        return served

    def variance(self, version: Version, scores: Floats, context: Floats | None) -> Floats:
        """The variance of the forecasts' error in log-odds. It grows while the feed is behind."""
        silence = self.monitor.feed.behind(self.ledger.clock.now) * SECOND / self.settings.window
        unseen = _UNSEEN_CHANGE**2 * (1 + _STALE * silence)
        # Recent errors already include the posterior's, so the two are not added.
        known = np.maximum(
            self.model.map.variance(version, scores, context), self.monitor.history.recent_error()
        )
        variance: Floats = known + unseen
        return variance

    def reforecast(self, rows: Ints, is_one_cell: bool) -> tuple[Floats, Floats]:
        """What the current map forecasts for some ledger rows, and the `variance` of that."""
        ledger, serials = self.ledger, self.ledger.rows["version"][rows]
        forecasts, variance = np.empty((2, rows.size, self.columns))
        for serial, own in by_source(serials):
            version = self.versions.by_serial.get(serial) or self.versions.peek("")
            scores, context = ledger.scores[rows[own]], ledger.context[rows[own]]
            forecasts[own] = self.unlimited(version, scores, context)
            variance[own] = self.variance(version, scores, context if is_one_cell else None)
        return forecasts, variance

    def pending(self, rows: Ints, is_one_cell: bool) -> Pending | None:
        """The open ones among some ledger rows, sampled if many. None if all are reported."""
        facts = self.ledger.rows.take(rows)
        weights = facts["repeats"].astype(float) * facts["sampling_weight"]
        weights *= (facts["propensity"] > 0) / np.maximum(facts["propensity"], 1e-9)
        is_open, kept = (facts["flags"] & CLOSED == 0) & (weights > 0), list[Ints]()
        for is_silent in (True, False):
            own = np.flatnonzero(is_open & ((facts["outcome"] == SILENT) == is_silent))
            kept.append(own[spread_over(own.size, _MOST_PENDING)])
            weights[kept[-1]] *= weights[own].sum() / max(weights[kept[-1]].sum(), 1e-300)
        if not kept[0].size:
            return None
        own = np.concatenate(kept)
        progress = progress_of(self.monitor.sources, self.model.feed, rows[own])
        return Pending(rows[own], weights[own], *self.reforecast(rows[own], is_one_cell), progress)

    def freeze(self, only: tuple[str, str] | None, is_lasting: bool) -> ContextMap:
        """See `Map.freeze`. The whole map holds the goals' cut-offs for its own forecasts."""
        present = self.model.map
        try:
            self.model.map = self.lasting_map() if is_lasting else present
            whole = self.model.map.freeze(only)
            has_goals = self.settings.goals and not only
            return replace(whole, thresholds=self.thresholds()) if has_goals else whole
        finally:
            self.model.map = present

    def thresholds(self) -> dict[str, float]:
        """Each goal's cut-off for the present map."""
        return {name: cut_off_of(self, Goal.of(g)) for name, g in self.settings.goals.items()}

    def check_constraints(self, is_reconfigured: bool = False) -> None:
        """Record the goals' cut-offs, and whether a goal is missed or the limits on odds bind."""
        settings, ledger, constraints = self.settings, self.ledger, self.monitor.promises
        if (now := ledger.clock.time) is None:
            return
        found: dict[str, Finding | None] = {}
        if is_reconfigured:
            found = dict.fromkeys(constraints.current)
            constraints.cuts.clear()
        if self._limits:
            rows = ledger.spread(SAMPLE // 4, ledger.table.end - SAMPLE)
            free = self.reforecast(rows, False)[0].clip(1e-12, 1 - 1e-12)
            gaps = logit(free) - _log_odds(self.limited(ledger.scores[rows], free))
            found[LIMITS] = limit_binding(now, gaps, settings.tolerance)
        interval = _STEPS_PER_GOAL * self._step + 1
        if now // interval > self.scored // interval:
            everyone = select(None, self.monitor.subgroups, self.monitor.history)
            for name, cuts in constraints.cuts.items():
                goal = Goal.of(settings.goals[name])
                since = max(int(cuts[0, 0]), now - settings.window)
                cut = functools.partial(constraints.cuts_at, name)
                reached = getattr(performance_of(self, cut, everyone, (since, NEVER)), goal.measure)
                found[name] = goal_missed(name, goal, reached, since, settings.tolerance)
        constraints.note_cuts(now, self.thresholds())
        constraints.update(now, found)

    def advance(self, time: int, n_reports: int = 0, flush: bool = False) -> None:
        """Move the clock, and refresh if that is due or `flush` is set."""
        clock = self.ledger.clock
        if time > clock.now:
            clock.move_to(time)
            self.ledger.close()
        self.n_reports += n_reports
        period = clock.now // self._period
        is_news = self.n_reports and period != self.refreshed // self._period
        is_time = clock.now - self.refreshed >= self._step and clock.now > self.refreshed
        if flush or is_news or is_time or self.n_reports >= self.enough_reports:
            self.refresh(flush, is_exact=flush and period != self.exact // self._period)

    def catch_up(self) -> None:
        """Refit all open rows, so that the map does not depend on the timing of past refreshes."""
        if self.ledger.clock.time is not None:
            self.refresh(flush=True, is_exact=True)

    def relearn(self) -> None:
        """Refit and retest the unsettled rows, after they have been changed."""
        self.monitor.rewind()
        self.catch_up()

    def skip(self, time: int) -> None:
        """Move the clock, and learn nothing from the windows that this closes."""
        clock = self.ledger.clock
        if time > clock.now:
            clock.move_to(time)
            self.ledger.close(skip=True)
        self.refresh(flush=True, is_exact=True)

    def refresh(self, flush: bool, is_exact: bool) -> None:
        """Bring the model and the monitor up to the ledger."""
        ledger, now = self.ledger, self.ledger.clock.now
        if self.monitor.note(self.n_reports):
            self._free_values()
        observe = functools.partial(self.monitor.observe, flush=flush)
        self.model.refresh(observe, self.monitor.settle, is_exact)
        if flush or now - self.scored >= self._step:
            self.monitor.close()
            ledger.forget(self.archive.first)
            if self._limits or self.settings.goals:
                self.check_constraints()
            self.scored = now
        heard = ledger.count.resolved / max(ledger.count.issued, 1) * ledger.n_open
        self.enough_reports = max(int(heard * _MANY_REPORTS), 1)
        self.refreshed, self.exact, self.n_reports = now, now if is_exact else self.exact, 0

    def restarted(self, settings: Settings) -> "Stream":
        """A new stream with an empty ledger, which starts from this one's map."""
        stream = Stream(self.start, settings, self.columns)
        stream.vocabulary.restore(self.vocabulary.to_state())
        stream.versions.restore(self.versions.to_state())
        stream._add_columns()
        stream.archive.exclusions.restore(self.archive.exclusions.to_state())
        for version in stream.versions.by_name.values():
            version.born = version.last_used = UNSET
        stream.model.take_over(self.model.map)
        return stream

    def findings(self, now: int) -> list[Finding]:
        """Open and ended findings, as of a time."""
        now = max(now, self.ledger.clock.now)
        return self.monitor.findings(now, self.n_reports > 0, self.model.anchors)

    def status(self) -> LiveStatus:
        """The counts, scores and alarms."""
        ledger, monitor, versions = self.ledger, self.monitor, self.versions
        counts = dict(zip(ledger.counts.dtype.names or (), ledger.counts[0].tolist(), strict=True))
        clock, (raw_alarm, alarm) = ledger.clock.time, monitor.alarms(self.model.anchors)
        done = counts["resolved"] + counts["unreported"] + counts["blocked"]
        return LiveStatus(
            **counts,
            pending=counts["issued"] - done,
            remembered=ledger.n_open,
            too_late=monitor.feed.lateness.too_late,
            clock=in_seconds(clock),
            horizon=None if clock is None else in_seconds(clock - self.settings.window),
            segments=len(self.vocabulary.categories.get(SEGMENT, ())),
            models={name: version.n_learned for name, version in versions.by_name.items()},
            scores=monitor.scores(),
            alarm=alarm,
            raw_alarm=raw_alarm,
            behind=monitor.feed.behind(ledger.clock.now),
            retired=versions.n_retired,
            full_columns=self.vocabulary.full_columns(),
        )

    def segments(self) -> dict[str, SegmentStatus]:
        """Each segment's outcomes, and the factor on its odds at a middling forecast."""
        if SEGMENT not in self.vocabulary.categories:
            return {}
        names, served = self.vocabulary.categories[SEGMENT].names, self.model.map
        own = self.monitor.cells.of_values(SEGMENT)
        events = (self.monitor.cells.events[own] * (own > 0)).tolist()
        shifts = np.zeros((len(names), self.columns))
        if served.fit.cells.n_columns > list(self.vocabulary.kinds).index(SEGMENT):
            cells = served.fit.cells
            shifts = served.entries(cells.group_of(SEGMENT), cells.of_values(SEGMENT))[0]
        return {
            name: SegmentStatus(round(n), odds[0] if self.columns == 1 else tuple(odds))
            for name, n, odds in zip(names, events, np.exp(shifts).tolist(), strict=True)
            if name is not None
        }

    def forget(self, name: str, codes: Ints) -> None:
        """Release some codes of a categorical column. No row of the ledger may have them."""
        vocabulary, health = self.vocabulary, self.monitor.feed.health
        vocabulary.categories[name] = vocabulary.categories[name].without(codes)
        column = list(vocabulary.kinds).index(name)
        for part in (self.monitor.cells, self.archive, self.model):
            part.forget(column, codes)
        is_gone = (health.gaps["column"] == column) & np.isin(health.gaps["code"], codes)
        health.gaps = health.gaps[~is_gone]

    def _add_columns(self) -> None:
        self.ledger.widen(len(self.vocabulary.kinds))
        self.archive.widen()
        self.monitor.add_columns()

    def _free_values(self) -> None:
        """In each full column, release the codes of rare values that are not in the ledger."""
        ledger, vocabulary, cells = self.ledger, self.vocabulary, self.monitor.cells
        for name in vocabulary.full_columns():
            column, own = list(vocabulary.kinds).index(name), cells.of_values(name)
            events = cells.events[own] * (own > 0)
            remembered = ledger.context[ledger.table.start : ledger.table.end, column]
            events[remembered[remembered != NOT_GIVEN].astype(np.int64)] = np.inf
            rarest = events.argsort(kind="stable")[: len(events) // 4]
            if (codes := rarest[np.isfinite(events[rarest])]).size:
                self.forget(name, codes)

    def to_state(self) -> State:
        state, estimates = super().to_state(), self.model.to_state()
        estimates.settings["fingerprint"] = fingerprint()
        state.parts["map"], state.parts["estimates"] = stored_map(self.model.map), estimates
        return state

    def restore(self, state: State) -> None:
        self.vocabulary.restore(state.parts["vocabulary"])
        self.ledger.widen(len(self.vocabulary.kinds))
        super().restore(state)
        estimates = state.parts.get("estimates")
        if estimates and estimates.settings.get("fingerprint") == fingerprint():
            self.model.restore(estimates)
        else:
            self.model.start_from_map(state.parts["map"])
            if self.ledger.clock.time is not None:  # History and nowcasts need the delays.
                judge = functools.partial(
                    self.monitor.feed.health.update, now=self.ledger.clock.now
                )
                self.model.refresh(judge, judge, is_exact=True)


def _log_odds(forecasts: Floats) -> Floats:
    log_odds: Floats = logit(forecasts.clip(1e-12, 1 - 1e-12))
    return log_odds
