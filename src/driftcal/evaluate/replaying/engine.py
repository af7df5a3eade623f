"""Runs a replay over a log that arrives in chunks, in memory that does not grow with its length."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.maps import shapes
from driftcal.core.types import Floats
from driftcal.evaluate.goals import GoalSums, Issued
from driftcal.evaluate.offline_monitor import OfflineMonitor
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.evaluate.replaying.live import LivePlayer
from driftcal.evaluate.replaying.log import EventQueue, Events, LogProfile
from driftcal.evaluate.replaying.plan import Plan
from driftcal.evaluate.replaying.rows import RowPlayer
from driftcal.live import Finding, LiveCalibrator
from driftcal.live.monitor.feed_findings import OF_TIMING
from driftcal.metrics.rows import check_rows
from driftcal.metrics.scores import score_rows
from driftcal.metrics.thresholds import Goal

_SCORES_PER_STEP = 65_536


class Replay:
    """One run of some calibrators over a log. The report and findings are about the first."""

    def __init__(
        self,
        methods: Mapping[str, Calibrator],
        plan: Plan,
        log: LogProfile,
        class_names: Sequence[str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        caveats = plan.check(log)
        self._plan, self._log = plan, log
        self.record = ReplayRecord(list(methods), settings, class_names, plan.costs)
        self.record.caveats += caveats
        self.record.watched += plan.watch
        gaps = [method.refit_every for method in methods.values() if isinstance(method, Refitting)]
        self.refit_every = max(gaps, default=None)
        self.conditions = plan.describe(log)
        if self.refit_every not in (None, 1):
            self.conditions["refits"] = f"every {self.refit_every:,} batches"
        self.record.settings.update(self.conditions)
        self._inputs = methods[self.record.headline].inputs
        self._players: dict[str, RowPlayer | LivePlayer] = {
            name: LivePlayer.around(each, plan, log) if plan.is_live(log) else RowPlayer(each, plan)
            for name, each in methods.items()
        }
        self._first, self._window = self._players[self.record.headline], plan.window_for(log) or 0.0
        for name, goal in plan.goals.items():
            assert isinstance(self._first, LivePlayer)
            waiting = self._first.window, plan.unreported == "negative"
            self.record.goals[name] = GoalSums(Goal.of(goal), log.n_rows, *waiting)
        self._monitor = None  # With a window, the first method's live calibrator has the findings.
        if plan.window_for(log) is None:
            self._monitor = OfflineMonitor(log.n_rows, len(class_names or ()) or 1, plan.keep_rate)
        self._unscored: deque[tuple[Events, dict[str, Floats], Issued | None]] = deque()
        self.n_pending = 0  # Rows with no outcome yet.
        self.n_left_out = 0  # Rows with one, which are too recent to be scored without bias.

    @cached_property
    def calibrators(self) -> dict[str, Any]:
        """After the run, each method's calibrator, or the `LiveCalibrator` that wraps it."""
        return {name: player.for_later_use() for name, player in self._players.items()}

    @property
    def live(self) -> LiveCalibrator | None:
        """The first method's live calibrator, if the replay needs one."""
        return self._first.calibrator if isinstance(self._first, LivePlayer) else None

    def run(self, chunks: Iterable[Events]) -> Iterator[tuple[Events, dict[str, Floats]]]:
        """Take the log in time order, and yield runs of events with every method's forecasts."""
        record, plan, log, queue, played = self.record, self._plan, self._log, EventQueue(chunks), 0
        step = _SCORES_PER_STEP // max(1, len(record.class_names))  # So that it fits the cache.
        model = ""  # The version that made the latest forecast.
        while events := plan.next_step(queue, min(step, record.next_map_row - played), log):
            raw = events.scores if events.unscaled is None else events.unscaled
            forecasts = {RAW: softmax(raw) if self._inputs == "logits" else raw}
            forecasts |= {name: player.play(events) for name, player in self._players.items()}
            issued = self._first.issued if isinstance(self._first, LivePlayer) else None
            self._unscored.append((events, forecasts, issued))
            self._score_closed(is_last=False)
            played += len(events)
            model = "" if events.models is None else events.models[-1]
            if record.next_map_row <= played < log.n_rows:
                self._note_map(played, model)
            yield events, forecasts
        for player in self._players.values():
            player.finish()
        self._score_closed(is_last=True)
        if isinstance(self._first, LivePlayer):
            self._first.warn_if_little_was_learned()
        record.note_findings(self._findings())
        self._note_map(played, model)
        record.settings["pending rows"] = self.n_pending or None
        record.settings["outcomes too recent to score"] = self.n_left_out or None
        record.settings["rows whose outcomes the feed lost"] = record.n_in_outage or None

    def _note_map(self, played: int, model: str) -> None:
        frozen = self.live.freeze(model=model) if self.live else self._first.calibrator.freeze()
        self.record.add_map(frozen, played, model if self.live else "")

    def _score_closed(self, is_last: bool) -> None:
        """Score the rows played. With outcome times, wait a window so that outages are known."""
        is_waiting = self._log.has_outcome_times and not is_last
        while self._unscored:
            oldest, newest = (self._unscored[end][0].times for end in (0, -1))
            if is_waiting and oldest[-1] + self._window > newest[-1]:  # type: ignore[index]
                return
            self._score(*self._unscored.popleft())

    def _score(self, events: Events, forecasts: dict[str, Floats], issued: Issued | None) -> None:
        outcomes, is_known = self._scorable(events)
        rows = slice(None) if is_known.all() else np.flatnonzero(is_known)
        scored = replace(events, outcomes=outcomes)[rows]
        made = {name: column[rows] for name, column in forecasts.items()}
        if self._monitor:
            self._monitor.add(scored, made[RAW], made[self.record.headline])
        named = {SEGMENT: scored.segments, **(scored.context or {}), MODEL: scored.models}
        times: Any = scored.times
        if times is not None and self._log.has_dates:
            times = np.rint(times * 1e6).astype("M8[us]")
        columns = {name: values for name, values in named.items() if values is not None}
        self.record.add(scored.outcomes, made, scored.total_weights, times, columns)
        if issued and self.record.goals and len(scored):
            self._score_goals(scored, made, Issued._make(column[rows] for column in issued))

    def _scorable(self, events: Events) -> tuple[Floats, NDArray[np.bool_]]:
        """The rows' outcomes, and which of them can be scored without bias. Counts the others."""
        plan, log, outcomes = self._plan, self._log, events.outcomes
        is_old = np.ones(len(events), bool)  # It has had all its time, so silence is an answer too.
        if events.times is not None:
            if (wait := plan.wait_for(log)) is not None:
                is_old = events.times + events.windows_within(wait) < log.end
            if plan.expect_late and events.outcome_times is not None:
                is_late = events.outcome_times - events.times > events.windows_within(self._window)
                outcomes = np.where(is_late, np.nan, outcomes)
        if plan.unreported == "negative":
            outcomes = np.where(np.isnan(outcomes) & is_old, 0.0, outcomes)
        if events.observed is not None:
            outcomes = np.where(events.observed, outcomes, np.nan)
        is_known = ~np.isnan(outcomes)
        self.n_pending += int((~is_known).sum())
        self.n_left_out += int((is_known & ~is_old).sum())
        is_known &= is_old
        is_complete = not (log.pending or log.untimed_outcomes)  # The feed lost nothing, then.
        is_exempt = plan.unreported == "ignore" and (is_complete or log.has_only_positives)
        if log.has_outcome_times and not is_exempt and isinstance(self._first, LivePlayer):
            is_in_outage = is_known & self._first.is_in_outage(events)
            self.record.n_in_outage += int(is_in_outage.sum())
            is_known &= ~is_in_outage
        return outcomes, is_known

    def _score_goals(self, scored: Events, made: dict[str, Floats], issued: Issued) -> None:
        raw, calibrated = (
            score_rows(*check_rows(scored.outcomes, made[name], None)[:2])
            for name in (RAW, self.record.headline)
        )
        weights = scored.repeats, scored.sampling
        reported = issued.times if scored.outcome_times is None else scored.outcome_times
        for sums, cuts in zip(self.record.goals.values(), issued.cuts.T, strict=True):
            sums.add(issued._replace(cuts=cuts), raw, calibrated, weights, reported)

    def _findings(self) -> list[Finding]:
        """The findings, less those caused by gaps in the log or by simulated outcome times."""
        if self._monitor:
            return self._monitor.findings(self.record.timeline) if self.record.n_rows else []
        assert self.live
        ignored = ["no forecasts", *([] if self._log.has_outcome_times else OF_TIMING)]
        return [each for each in self.live.findings(ended=True) if each.kind not in ignored]


def softmax(logits: Floats) -> Floats:
    """The probabilities that a table of logits stands for."""
    return shapes.SoftmaxMap.of_temperature("logits", 1.0).calibrate(logits)
