"""Replaying a log that arrives in chunks, in memory that does not grow with its length."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.calibrators.refitting.base import Refitting
from driftcal.core import maps
from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Ints
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.evaluate.replaying.live import LivePlayer
from driftcal.evaluate.replaying.log import EventQueue, Events, Names, Survey
from driftcal.evaluate.replaying.plan import Plan
from driftcal.evaluate.replaying.rows import RowPlayer
from driftcal.evaluate.watching import Watch
from driftcal.live import Finding, LiveCalibrator

_SCORES_PER_STEP = 65_536
_NO_SEGMENT = "(none)"


class Replay:
    """One run of some calibrators over a surveyed log. A report judges the first."""

    def __init__(
        self,
        methods: Mapping[str, Calibrator],
        plan: Plan,
        log: Survey,
        class_names: Sequence[str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        doubts = plan.check(log)
        self._plan, self._log = plan, log
        self.record = ReplayRecord(list(methods), settings, class_names, plan.costs)
        self.record.doubts += doubts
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
        self._watch = None  # With a window the first method finds; a plain log's sums are enough.
        if plan.is_live(log) and plan.window_for(log) is None:
            self._watch = Watch(log.n_rows, self._inputs != "binary", plan.keep_rate)
        self.n_pending = 0  # Rows with no outcome yet.
        self.n_left_out = 0  # Rows with one, which are too recent to be scored without bias.

    @cached_property
    def calibrators(self) -> dict[str, Any]:
        """After the run, each method's calibrator, or the `LiveCalibrator` that wraps it."""
        return {name: player.for_later_use() for name, player in self._players.items()}

    @property
    def live(self) -> LiveCalibrator | None:
        """The first method's live calibrator, if the replay needs one."""
        first = self._players[self.record.headline]
        return first.calibrator if isinstance(first, LivePlayer) else None

    def run(self, chunks: Iterable[Events]) -> Iterator[tuple[Events, dict[str, Floats]]]:
        """Take the log in time order, and yield runs of events with every method's forecasts."""
        record, played = self.record, 0
        model = ""  # The version that made the latest forecast.
        for events in self._steps(EventQueue(chunks)):
            raw = events.scores if events.unscaled is None else events.unscaled
            forecasts = {RAW: softmax(raw) if self._inputs == "logits" else raw}
            forecasts |= {name: player.play(events) for name, player in self._players.items()}
            self._score(events, forecasts)
            played += len(events)
            model = "" if events.models is None else events.models[-1]
            if record.next_map_row <= played < self._log.n_rows:
                self._note_map(played, model)
            yield events, forecasts
        for player in self._players.values():
            player.finish()
        if isinstance(first := self._players[record.headline], LivePlayer):
            first.warn_if_little_was_learned()
            record.n_alarms, record.findings = first.n_alarms, self._findings(first.calibrator)
        self._note_map(played, model)
        record.settings["pending rows"] = self.n_pending or None
        record.settings["outcomes too recent to score"] = self.n_left_out or None

    def _note_map(self, played: int, model: str) -> None:
        first = self._players[self.record.headline]
        if isinstance(first, LivePlayer):
            self.record.add_map(first.calibrator.freeze(model=model), played, model)
        else:
            self.record.add_map(first.calibrator.freeze(), played)

    def _steps(self, queue: EventQueue) -> Iterator[Events]:
        """Each is announced a step ahead, unless its length depends on a map that comes first."""
        played, events = 0, self._next_step(queue, 0)
        while events:
            played += len(events)
            is_map_due = self.record.next_map_row <= played
            coming = None if is_map_due else self._next_step(queue, played)
            yield events
            events = self._next_step(queue, played) if is_map_due else coming

    def _next_step(self, queue: EventQueue, played: int) -> Events | None:
        """As many rows as suit the cache, or as lead up to the record's next map."""
        usual = _SCORES_PER_STEP // max(1, len(self.record.class_names))
        n_rows = min(usual, self.record.next_map_row - played)
        events = self._plan.next_step(queue, n_rows, self._log)
        for player in self._players.values():
            if events and isinstance(player, LivePlayer):
                player.announce(events)
        return events

    def _score(self, events: Events, forecasts: dict[str, Floats]) -> None:
        outcomes, is_old = events.outcomes, self._is_old(events)
        if self._plan.unreported == "negative":
            outcomes = np.where(np.isnan(outcomes) & is_old, 0.0, outcomes)
        if events.observed is not None:
            outcomes = np.where(events.observed, outcomes, np.nan)
        is_known = ~np.isnan(outcomes)
        known = np.flatnonzero(is_known & is_old)
        self.n_pending += int((~is_known).sum())
        self.n_left_out += int(is_known.sum()) - known.size
        rows = slice(None) if known.size == len(events) else known
        scored = events[rows]
        made = {name: column[rows] for name, column in forecasts.items()}
        self.record.has_context = events.segments is not None or events.context is not None
        if self._watch:
            self._show(self._watch, scored, outcomes[rows], made)
        self.record.add(
            outcomes[rows],
            made,
            _weights_of(scored),
            None if scored.times is None else self._as_logged(scored.times),
            None if scored.segments is None else _coded(scored.segments),
        )

    def _is_old(self, events: Events) -> NDArray[np.bool_] | bool:
        """Whether each row has had all its time, so that silence is an answer too."""
        wait = self._plan.wait_for(self._log)
        if wait is None or events.times is None:
            return True
        waits = wait if events.windows is None else np.fmin(wait, events.windows)
        return events.times + waits < self._log.end

    def _as_logged(self, seconds: Floats) -> NDArray[Any]:
        return np.rint(seconds * 1e6).astype("M8[us]") if self._log.has_dates else seconds

    def _show(
        self, watch: Watch, scored: Events, outcomes: Floats, forecasts: dict[str, Floats]
    ) -> None:
        """Hand the next scored rows to the watch, a period at a time."""
        rows = self.record.n_rows + np.arange(len(scored))
        edges = np.union1d(np.flatnonzero(rows % watch.period == 0), [0, rows.size]).tolist()
        raw, served = forecasts[RAW], forecasts[self.record.headline]
        for some in map(slice, edges, edges[1:]):
            events = scored[some]
            watch.add(
                *(rows[some], outcomes[some], raw[some], served[some]),
                segment=events.segments,
                model=events.models,
                context=events.context,
                sample_weight=events.weights,
                sampling_weight=_weights_of(replace(events, weights=None)),
            )

    def _findings(self, live: LiveCalibrator) -> list[Finding]:
        """A log's gaps and its end are no faults, nor is a pace of outcomes that was made up."""
        if not self.record.n_rows:
            return []
        if self._watch:
            return self._watch.findings(self.record.timeline)
        moot = ["no forecasts", *([] if self._log.has_outcome_times else ["no outcomes", "behind"])]
        return [each for each in live.findings(ended=True) if each.kind not in moot]


def softmax(logits: Floats) -> Floats:
    """The probabilities that a table of logits stands for."""
    return maps.SoftmaxMap.of_temperature("logits", 1.0).calibrate(logits)


def _weights_of(events: Events) -> Floats | None:
    """How many rows each stands for, counting those that were not logged or not let through."""
    shares = None if events.propensities is None else 1 / events.propensities
    factors = [f for f in (events.weights, events.sampling_weights, shares) if f is not None]
    return np.prod(factors, axis=0) if factors else None


def _coded(segments: Names) -> tuple[Ints, list[str]]:
    code_of = {name: code for code, name in enumerate(dict.fromkeys(segments))}
    codes = np.fromiter(map(code_of.__getitem__, segments), np.int64, len(segments))
    return codes, [name or _NO_SEGMENT for name in code_of]
