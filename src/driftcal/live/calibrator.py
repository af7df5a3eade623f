"""`LiveCalibrator`: validates each call, takes the lock, and passes the call to the stream."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from time import time as wall_clock
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import MODEL
from driftcal.core.names import UNNAMED, as_names
from driftcal.core.state.saveable import Saveable, State, restore, state_of
from driftcal.core.types import Floats
from driftcal.live import arguments, recording
from driftcal.live.formats import version_1, version_2
from driftcal.live.ids import as_keys
from driftcal.live.labelling import draw_for_labelling
from driftcal.live.ledger.ledger import Forecasts
from driftcal.live.locking import fork_safe_lock
from driftcal.live.queries import Queries
from driftcal.live.settings import MAX_CLASSES, Settings, Unreported, as_columns
from driftcal.live.single_event import SingleEvent
from driftcal.live.status import UNKNOWN, Change, Resolution
from driftcal.live.steering import Steering
from driftcal.live.stream import UNKNOWN_COLUMNS, Stream
from driftcal.live.times import (
    MICROSECOND,
    SECOND,
    Duration,
    Times,
    as_duration,
    as_instant,
    as_instants,
    as_windows,
)

_MOVED_BACK = "the stream's first time was decades ahead, so its events were moved to this one"


class LiveCalibrator(Queries, Steering, Saveable, kind="live", version=3):
    """Calibrates a deployed model whose outcomes arrive late, or never.

    It remembers each forecast by id until its window closes. It is thread-safe, and a call that
    raises an error changes nothing.

    >>> live = LiveCalibrator("72h", unreported="negative", keep_rate=0.1)
    >>> live.issue(["a", "b"], [0.5, 0.2], time=0).round(4)
    array([0.0909, 0.0244])
    >>> live.resolve("a", 1, time=3600).accepted
    1
    >>> live.status().pending
    1

    Args:
        window: How long an outcome may take: a timedelta, seconds, or text such as "72h".
        calibrator: The calibrator that each model version starts from; `AutoCalibrator()` by
            default. It is copied, and may be trained or multiclass.
        unreported: Whether a forecast with no outcome is dropped ("ignore") or a "negative".
        keep_rate: The share of negatives that were kept in the model's training data.
        false_alarm_every: Higher values make false findings proportionally rarer.
        tolerance: The error in the odds below which there is no finding: 0.1 is 10% either way.
        max_pending: With this many windows open, new forecasts are returned but not recorded.
        max_segments: The most values of each context column. Further values have no effect.
        max_models: Beyond this many model versions, those idle for two windows are retired.
        expect_late: Whether the window defines the outcome, so that later reports are expected.
        watch: Context columns that get findings and history, but never change a forecast.
        odds_within: The lowest and highest factor applied to a score's odds, after `keep_rate`.
        goals: Named sets of arguments of `threshold`, such as `{"accept": {"precision": 0.9}}`.
            `freeze(context=True)` includes their thresholds in the map.
    """

    _migrations: ClassVar[dict[int, Callable[[State], State]]] = {
        1: version_1.upgrade,
        2: version_2.upgrade,
    }

    def __init__(
        self,
        window: Duration,
        *,
        calibrator: Calibrator | None = None,
        unreported: Unreported = "ignore",
        keep_rate: float = 1.0,
        false_alarm_every: float = 1_000_000,
        tolerance: float = 0.1,
        max_pending: int = 20_000_000,
        max_segments: int = 100_000,
        max_models: int = 8,
        expect_late: bool = False,
        watch: Sequence[str] = (),
        odds_within: tuple[float, float] | None = None,
        goals: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        settings = Settings(
            as_duration(window) // MICROSECOND,
            unreported,
            keep_rate,
            false_alarm_every,
            tolerance,
            max_pending,
            max_segments,
            max_models,
            expect_late,
            as_columns(watch, "watch"),
            odds_within=odds_within,
            goals=goals or {},
        )
        self._set_up(AutoCalibrator() if calibrator is None else calibrator, settings, None)

    def _set_up(self, start: Calibrator, settings: Settings, columns: int | None) -> None:
        if not isinstance(start, Calibrator):
            raise TypeError(f"calibrator is {start!r}: it must be a driftcal calibrator")
        settings.require_suits(start.inputs)
        self._binary = start.inputs == "binary"
        known = 1 if self._binary else getattr(start, "n_classes", None)
        if columns is not None and (columns != known if known else columns == 1):
            raise ValueError(f"{start!r} does not take scores with {columns} columns")
        self._stream = Stream(copy.deepcopy(start), settings, known or columns or UNKNOWN_COLUMNS)
        self._lock, self._single, self._changes = fork_safe_lock(), SingleEvent(), []

    def issue(
        self,
        ids: Any,
        p: ArrayLike,
        *,
        time: Any = None,
        segment: Any = None,
        model: Any = None,
        context: Any = None,
        window: Any = None,
        sample_weight: ArrayLike | None = None,
        sampling_weight: ArrayLike | None = None,
        served: ArrayLike | None = None,
    ) -> Any:
        """Calibrate scores, and record the forecasts so that their outcomes can be reported.

        An id that is still open gets its first forecast again, so a retry is safe. Every keyword
        takes one value for the call, or one for each row.

        Args:
            ids: Strings or integers.
            p: The model's raw scores.
            time: A datetime or seconds since 1970; now by default. All rows are forecast from what
                was known at the earliest of their times.
            segment: A string or an integer. It is short for a context column named "segment".
            model: The model version that made the scores: a string or an integer. If all versions
                so far have names, the default is the one used last. An id that is open under
                another version gets a shadow forecast, and its outcome updates both versions.
            context: A dict of columns, or a data frame. Floats are numeric, the rest categorical.
            window: How long this row's outcome may take, up to the stream's window.
            sample_weight: The row counts as this many repeats of itself.
            sampling_weight: One over the probability that the row was kept, if rows were sampled.
            served: The forecasts that were really served, to be recorded in place of new ones.

        Returns:
            The calibrated probabilities, in the shape of `p`.

        Warns:
            LateOutcomesWarning: The times span more than a window, so some rows close at once.
            RuntimeWarning: A timestamp is far ahead of the clock, or a size limit was reached.
        """
        if self._binary and window is sample_weight is sampling_weight is served is None:
            with self._lock:
                done = self._single.issue(self._stream, ids, p, time, segment, model, context)
            if done:
                recording.emit(done[1], self._stream)
                return done[0]
        keys, lone = as_keys(ids)
        rows = len(keys)
        names = as_names(model, MODEL, rows)
        repeats = arguments.weights(sample_weight, rows, "sample_weight")
        sampling = arguments.weights(sampling_weight, rows, "sampling_weight", least=1.0)
        with self._lock:
            scores = self._check_scores(p)
            if len(scores) != rows:
                raise ValueError(f"p has {len(scores)} rows of scores for {rows} ids")
            times = self._check_times(time, rows)
            columns = self._stream.vocabulary.read(context, segment, rows)
            if not rows:
                return self._shaped(scores.copy(), lone)
            windows = as_windows(window, rows, self._stream.settings.window)
            forecasts = None if served is None else self._check_served(served, scores)
            stream, problems = self._stream.with_columns(scores.shape[1]), list[Warning]()
            if stream.ledger.clock.began_in_far_future(times.earliest):
                stream = recording.moved_back_to(stream, times.earliest)
                problems.append(RuntimeWarning(_MOVED_BACK))
            _require_within_horizon(stream, times)
            stream.vocabulary.require_room(columns)
            groups = arguments.by_version(names, stream.versions.meant_by)
            stream.ledger.reserve(rows)  # The last check. What follows changes the stream.
            self._stream = stream
            known = arguments.serials(groups, list(map(stream.versions.peek, groups)), rows)
            accepted = recording.prepare_clock(stream, keys, known, scores, times, time is None)
            table = stream.encode(columns, rows)
            counts = {name: len(scores[own]) for name, own in groups.items()}
            versions = stream.versions.use(counts, stream.ledger.clock.now)
            if forecasts is None:
                forecasts = arguments.per_version(stream.forecast, groups, versions, scores, table)
            new = Forecasts(
                keys,
                times.each,
                windows,
                arguments.serials(groups, versions, rows),
                any(name != UNNAMED for name in names) or UNNAMED in groups,
                scores,
                table,
                forecasts,
                repeats,
                sampling,
            )
            problems += recording.record_forecasts(stream, new, times, accepted)
        recording.emit(problems, stream)
        return self._shaped(forecasts, lone)

    def resolve(
        self, ids: Any, y: ArrayLike, *, time: Any = None, revise: bool = False
    ) -> Resolution:
        """Report outcomes, and return how many were accepted or rejected, and why.

        An outcome with an unknown id is held for a quarter of a window, in case its forecast comes.

        Args:
            ids: The ids that the forecasts were issued with.
            y: Outcomes from 0 to 1, or class indices.
            time: When the outcomes became known, as in `issue`.
            revise: Whether these replace earlier outcomes of forecasts that are still open.

        Warns:
            LateOutcomesWarning: Many recent outcomes have missed their window, or only positives
                are reported. `issue` and `advance` may give the second warning too.
            RuntimeWarning: A timestamp is far ahead of the clock.
        """
        if self._binary:
            with self._lock:
                done = self._single.resolve(self._stream, ids, y, time, bool(revise))
            if done:
                recording.emit(done[1], self._stream)
                return done[0]
        keys, _ = as_keys(ids)
        with self._lock:
            if self._binary:
                outcomes = checks.check_outcomes(y, "y")
            else:
                classes = checks.check_classes(y, "y", None, self.n_classes or MAX_CLASSES)
                outcomes = classes.astype(np.float64)
            if outcomes.size != len(keys):
                raise ValueError(f"y has {outcomes.size} values for {len(keys)} ids")
            times = self._check_times(time, len(keys))
            if not len(keys):
                return Resolution.of(np.empty(0, np.uint8))
            if self._stream.columns == UNKNOWN_COLUMNS:
                ledger = self._stream.ledger
                ledger.overtaking.hold(keys, outcomes, times.latest, bool(revise))
                ledger.count.unknown += len(keys)
                return Resolution.of(np.full(len(keys), UNKNOWN, np.uint8))
            verdicts, counts, problems = recording.record_outcomes(
                self._stream, keys, outcomes, times, bool(revise), time is None
            )
        recording.emit(problems, self._stream)
        return Resolution.of(verdicts, counts)

    def decide(self, ids: Any, *, observed: ArrayLike, propensity: ArrayLike = 1.0) -> Resolution:
        """Record whether the outcomes of open forecasts can be observed. By default they can.

        Args:
            ids: The ids that the forecasts were issued with.
            observed: False where a decision, such as blocking an order, hides the outcome.
            propensity: The probability of being observed. Its inverse weights the observed rows.

        Returns:
            How many were accepted, unknown, or expired because their windows had closed.

        Warns:
            RuntimeWarning: Outcomes are almost never observed in some range of scores.
        """
        keys, _ = as_keys(ids)
        propensities = arguments.propensities(observed, propensity, len(keys))
        with self._lock:
            verdicts, problems = recording.record_decisions(self._stream, keys, propensities)
        recording.emit(problems, self._stream)
        return Resolution.of(verdicts)

    def select(self, ids: Any, budget: int) -> NDArray[Any]:
        """Draw up to `budget` of these open forecasts for labelling, and return their ids.

        Uncertain forecasts are drawn more often. Each one's propensity is recorded, as by `decide`,
        so rates stay unbiased. Forecasts with a known or hidden outcome are never drawn.
        """
        (keys, _), budget = as_keys(ids), checks.check_count(budget, "budget", 1)
        with self._lock:
            own = draw_for_labelling(self._stream.ledger, keys, budget)
        listed = np.array(ids, object) if isinstance(ids, list | tuple) else np.asarray(ids)
        chosen: NDArray[Any] = listed.reshape(-1)[own]
        return chosen

    def advance(self, time: Any = None, *, learn: bool = True) -> None:
        """Move the clock to `time`, or to now, however far that is, and bring the model up to date.

        With `learn=False`, the forecasts whose windows this closes are left out of the model. Use
        that after an outage in which their outcomes may have been lost.
        """
        with self._lock:
            instant = as_instant(wall_clock() if time is None else time)
            recording.confirm_or_drop_leap(self._stream, instant, instant, learn)
            if learn:
                self._stream.advance(instant, flush=True)
            else:
                self._stream.skip(instant)
        recording.emit([], self._stream)

    def _pass_time(self, time: float, is_exact: bool = False) -> None:
        """For replays: move the clock as an event would. With `is_exact`, refit all open rows."""
        with self._lock:
            instant = as_instant(time)
            recording.confirm_or_drop_leap(self._stream, instant, instant)
            self._stream.advance(instant)
            if is_exact:
                self._stream.catch_up()
        recording.emit([], self._stream)

    def __repr__(self) -> str:
        return (
            f"<LiveCalibrator of {self._stream.start!r}: window {self.window}, {self.unreported}>"
        )

    def _check_served(self, given: ArrayLike, like: Floats) -> Floats:
        if self._binary:
            table = checks.check_scores(given, "served").reshape(-1, 1)
        else:
            table = checks.check_class_probabilities(given, "served", like.shape[1])
        if len(table) != len(like):
            raise ValueError(f"served has {len(table)} rows for {len(like)} ids")
        return table.copy()

    def _check_times(self, time: Any, rows: int) -> Times:
        if time is None:
            now = self._stream.ledger.clock.present()
            return Times(np.full(rows, now), now, now)
        return as_instants(time, rows)

    def _to_state(self) -> State:
        with self._lock:
            stream = self._stream
            settings = {**dataclasses.asdict(stream.settings), "columns": stream.columns}
            parts = {"calibrator": state_of(stream.start), "stream": stream.to_state()}
            parts["changes"] = State("part", {"changes": [c.to_dict() for c in self._changes]})
        return State(self._kind, settings, {}, parts)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        live, settings = cls.__new__(cls), dict(state.settings)
        columns = checks.check_count(settings.pop("columns"), "columns", 0, MAX_CLASSES)
        live._set_up(restore(state.parts["calibrator"]), Settings(**settings), columns)
        live._stream.restore(state.parts["stream"])
        if trail := state.parts.get("changes"):
            live._changes = [Change(**facts) for facts in trail.settings["changes"]]
        return live


def _require_within_horizon(stream: Stream, times: Times) -> None:
    clock = stream.ledger.clock.now
    if times.earliest < (horizon := clock - stream.settings.window):
        advice = (
            f"it is over a window behind the clock, {clock / SECOND}; "
            f"the horizon is {horizon / SECOND}. If the clock is wrong, call restart()"
        )
        checks.refuse("time", times.each / SECOND, int(times.each.argmin()), advice)
