"""The public face of the package: it checks input, and lets one thread in at a time."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from time import time as wall_clock
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import MODEL, SEGMENT, Kind, Values
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.names import UNNAMED, as_names
from driftcal.core.state.saveable import Saveable, State, restore, state_of
from driftcal.core.types import Floats
from driftcal.live import arguments, recording
from driftcal.live.decisions import chances_to_label, drawn
from driftcal.live.formats import version_1, version_2
from driftcal.live.ids import as_keys
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import ANY_VERSION, Forecasts
from driftcal.live.ledger.rows import SILENT
from driftcal.live.ledger.versions import Version
from driftcal.live.locking import fork_safe_lock
from driftcal.live.questions import Questions
from driftcal.live.settings import Settings, Unreported
from driftcal.live.signs import Sign, warn_of
from driftcal.live.single import Single
from driftcal.live.status import (
    VERDICTS,
    Change,
    LiveStatus,
    Resolution,
    SegmentStatus,
)
from driftcal.live.steering import Steering
from driftcal.live.stream import Stream
from driftcal.live.times import (
    MICROSECOND,
    SECOND,
    Duration,
    Times,
    as_duration,
    as_instant,
    as_instants,
    as_windows,
    in_seconds,
)
from driftcal.metrics import RunningSummary

_UNKNOWN_COLUMNS = 0
_MAX_CLASSES = 10_000


class LiveCalibrator(Questions, Steering, Saveable, kind="live", version=3):
    """Calibrates a deployed model whose outcomes come late, or never.

    It remembers each forecast until its window closes, and is safe to call from several threads.
    A refused call changes nothing.

    >>> live = LiveCalibrator("72h", unreported="negative", keep_rate=0.1)
    >>> live.issue(["a", "b"], [0.5, 0.2], time=0).round(4)
    array([0.0909, 0.0244])
    >>> live.resolve("a", 1, time=3600).accepted
    1
    >>> live.status().pending
    1

    Args:
        window: How long an outcome may take: a timedelta, seconds, or text such as "72h".
        calibrator: What each model version starts from; `AutoCalibrator()` by default. It is
            copied, and may be trained or multiclass.
        unreported: Whether a forecast with no outcome is dropped ("ignore") or a "negative".
        keep_rate: The share of negatives that the model's training kept.
        false_alarm_every: False findings grow rarer in proportion to this.
        tolerance: The error in the odds that makes no finding: 0.1 is 10% either way.
        max_pending: With this many windows open, new forecasts are returned but not recorded.
        max_segments: How many values each column of context may have. Further ones have no effect.
        max_models: Beyond this many versions, those idle for two windows are retired.
        expect_late: The window defines the outcome, so reports that come after it are no fault.
        watch: Columns of context that get findings and history, and never change a forecast.
        odds_within: The least and the most factor on a score's odds, after `keep_rate`.
        goals: By name, arguments of `threshold`. Each map of all context holds their cut-offs.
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
        steering: dict[str, Any] = {
            "watch": watch,
            "odds_within": odds_within,
            "goals": goals or {},
        }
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
            **steering,
        )
        self._set_up(AutoCalibrator() if calibrator is None else calibrator, settings, None)

    def _set_up(self, start: Calibrator, settings: Settings, columns: int | None) -> None:
        if not isinstance(start, Calibrator):
            raise TypeError(f"calibrator is {start!r}: it must be a driftcal calibrator")
        settings.require_suits(start.inputs)
        self._start, self._binary = copy.deepcopy(start), start.inputs == "binary"
        known = 1 if self._binary else getattr(start, "n_classes", None)
        if columns is not None and (columns != known if known else columns == 1):
            raise ValueError(f"{start!r} does not take scores with {columns} columns")
        self._stream = Stream(self._start, settings, known or columns or _UNKNOWN_COLUMNS)
        self._lock, self._single, self._changes = fork_safe_lock(), Single(), []

    @property
    def window(self) -> timedelta:
        """How long an outcome may take."""
        return self._stream.settings.window * MICROSECOND

    @property
    def unreported(self) -> Unreported:
        """What becomes of a forecast with no outcome."""
        return self._stream.settings.unreported

    @property
    def keep_rate(self) -> float:
        """The share of negatives that the model's training kept."""
        return self._stream.settings.keep_rate

    @property
    def max_pending(self) -> int:
        """How many windows may be open at once."""
        return self._stream.settings.max_pending

    @property
    def remembered(self) -> int:
        """How many windows are open."""
        with self._lock:
            return self._stream.ledger.n_open

    @property
    def next_close(self) -> float | None:
        """When the next window ends, in seconds since 1970; None if none is open."""
        with self._lock:
            deadline = self._stream.ledger.deadlines.next
        return None if deadline == NEVER else in_seconds(deadline)

    @property
    def n_classes(self) -> int | None:
        """How many classes a multiclass stream has, once that is known."""
        return self._stream.columns if self._stream.columns > 1 else None

    @property
    def columns(self) -> dict[str, Kind]:
        """The columns of context so far, each a "category" or a "number"."""
        with self._lock:
            kinds, dropped = self._stream.vocabulary.kinds, self._stream.settings.drop
            return {name: kind for name, kind in kinds.items() if name not in dropped}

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
        """Forecast, and remember the forecasts. An id that is still open gets its first again.

        Every keyword takes one value for the call, or one a row.

        Args:
            ids: Strings or integers.
            p: The model's raw scores.
            time: A datetime or seconds since 1970; now by default. Every row is forecast from what
                was known at the earliest.
            segment: A string or an integer: the column of context named "segment".
            model: The version that made the scores, named in the same way. If all versions so far
                have names, the default is the one used last. An id that is open under another
                version gets a shadow forecast, and one outcome teaches both.
            context: A dict of columns, or a data frame. Floats are numbers; the rest, categories.
            window: How long this outcome may take, up to the stream's window.
            sample_weight: The row counts as this many repeats of itself.
            sampling_weight: One over the chance that the row was kept, if rows were sampled.
            served: The forecasts that were really served, to be recorded in place of new ones.

        Warns:
            LateOutcomesWarning: The times span more than a window, so some close at once.
            RuntimeWarning: A time is wild, or a limit was met.
        """
        if self._binary and window is sample_weight is sampling_weight is served is None:
            with self._lock:
                done = self._single.issue(self._stream, ids, p, time, segment, model, context)
            if done:
                warn_of(done[1], self._stream)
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
            times, columns = self._check_times(time, rows), self._read(context, segment, rows)
            if not rows:
                return self._shaped(scores.copy(), lone)
            windows = as_windows(window, rows, self._stream.settings.window)
            given = None if served is None else self._check_served(served, scores)
            stream, signs = self._stream_for(scores), []
            if stream.ledger.clock.began_wild(times.earliest):
                stream, signs = recording.begun_again(stream, times.earliest), [Sign.WILD_START]
            self._require_within_horizon(stream, times)
            stream.vocabulary.require_room(columns)
            groups = arguments.by_version(names, stream.versions.meant_by)
            stream.ledger.reserve(rows)  # The last check. What follows changes the stream.
            self._stream = stream
            known = arguments.serials(groups, list(map(stream.versions.peek, groups)), rows)
            believed = recording.prepare_clock(stream, keys, known, scores, times, time is None)
            table = stream.encode(columns, rows)
            counts = {name: len(scores[own]) for name, own in groups.items()}
            versions = stream.versions.use(counts, stream.ledger.clock.now)
            forecasts = (
                self._forecast(stream, scores, table, groups, versions) if given is None else given
            )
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
            signs += recording.record_forecasts(stream, new, times, believed)
        warn_of(signs, stream, times)
        return self._shaped(forecasts, lone)

    def resolve(
        self, ids: Any, y: ArrayLike, *, time: Any = None, revise: bool = False
    ) -> Resolution:
        """Report outcomes, and learn what became of each.

        An outcome with an unknown id is held for a quarter of a window, for its forecast to come.

        Args:
            ids: The ids that the forecasts were issued with.
            y: From 0 to 1, or class indices.
            time: When the outcomes became known, as in `issue`.
            revise: Whether these replace earlier outcomes, within their windows.

        Warns:
            LateOutcomesWarning: Many recent outcomes have missed their window, or only positives
                are reported. `issue` and `advance` may give the second warning too.
            RuntimeWarning: A time is wild.
        """
        if self._binary:
            with self._lock:
                done = self._single.resolve(self._stream, ids, y, time, bool(revise))
            if done:
                warn_of(done[1], self._stream)
                return done[0]
        keys, _ = as_keys(ids)
        with self._lock:
            if self._binary:
                outcomes = checks.check_outcomes(y, "y")
            else:
                classes = checks.check_classes(y, "y", None, self.n_classes or _MAX_CLASSES)
                outcomes = classes.astype(np.float64)
            if outcomes.size != len(keys):
                raise ValueError(f"y has {outcomes.size} values for {len(keys)} ids")
            times = self._check_times(time, len(keys))
            if not len(keys):
                return Resolution.of(np.empty(0, np.uint8))
            if self._stream.columns == _UNKNOWN_COLUMNS:
                ledger = self._stream.ledger
                ledger.overtaking.hold(keys, outcomes, times.latest, bool(revise))
                ledger.count.unknown += len(keys)
                return Resolution.of(np.full(len(keys), VERDICTS.index("unknown"), np.uint8))
            verdicts, counts, signs = recording.record_outcomes(
                self._stream, keys, outcomes, times, bool(revise), time is None
            )
        warn_of(signs, self._stream, times)
        return Resolution.of(verdicts, counts)

    def decide(self, ids: Any, *, observed: ArrayLike, propensity: ArrayLike = 1.0) -> Resolution:
        """Say whether the outcomes of open forecasts can be seen. Until told, they can.

        Args:
            ids: The ids that the forecasts were issued with.
            observed: False where a decision, such as blocking an order, hides the outcome.
            propensity: The chance that it would be observed. Those that are stand for the rest.

        Returns:
            How many were accepted, unknown, or expired since their windows had closed.

        Warns:
            RuntimeWarning: A range of scores is next to never observed.
        """
        keys, _ = as_keys(ids)
        propensities = arguments.propensities(observed, propensity, len(keys))
        with self._lock:
            verdicts, signs = recording.record_decisions(self._stream, keys, propensities)
        warn_of(signs, self._stream)
        return Resolution.of(verdicts)

    def select(self, ids: Any, budget: int) -> NDArray[Any]:
        """Draw the ids of some open forecasts to be labelled, most likely where a label tells most.

        It records each one's propensity, as `decide` does, so that rates stay unbiased. Forecasts
        that have an outcome, or whose outcome cannot be seen, are never drawn.
        """
        (keys, _), budget = as_keys(ids), checks.check_count(budget, "budget", 1)
        with self._lock:
            ledger = self._stream.ledger
            rows = ledger.find(keys, ANY_VERSION)
            if (rows < 0).any():
                row = int(rows.argmin())
                raise ValueError(
                    f"ids[{row}] has no open forecast: issue it first, within the window"
                )
            facts = ledger.rows[rows]
            own = np.unique(rows, return_index=True)[1]
            own = own[(facts["outcome"][own] == SILENT) & (facts["propensity"][own] > 0)]
            if own.size:
                chances = chances_to_label(ledger.served[rows[own]], budget)
                is_drawn = drawn(chances, [ledger.count.issued, *keys[own[0]].view(np.uint64)])
                ledger.decide(keys[own], facts["propensity"][own] * chances * is_drawn)
                own = np.sort(own[is_drawn])
        listed = np.array(ids, object) if isinstance(ids, list | tuple) else np.asarray(ids)
        chosen: NDArray[Any] = listed.reshape(-1)[own]
        return chosen

    def advance(self, time: Any = None, *, learn: bool = True) -> None:
        """Move the clock to `time`, or now, and learn all that is ready. Any leap is believed.

        With `learn=False` the windows that this closes teach nothing. Use that after an outage,
        when their outcomes may have gone unheard.
        """
        with self._lock:
            instant = as_instant(wall_clock() if time is None else time)
            recording.settle_doubt(self._stream, instant, instant, learn)
            if learn:
                self._stream.advance(instant, flush=True)
            else:
                self._stream.skip(instant)
        warn_of([], self._stream)

    def _pass_time(self, time: float, is_exact: bool = False) -> None:
        """For replays: move the clock as an event would, or else leave the map exact."""
        with self._lock:
            instant = as_instant(time)
            recording.settle_doubt(self._stream, instant, instant)
            self._stream.advance(instant)
            if is_exact:
                self._stream.catch_up()
        warn_of([], self._stream)

    def restart(self, window: Duration | None = None, unreported: Unreported | None = None) -> None:
        """Keep what was learned, but drop the open forecasts, the clock, the counts and alarms."""
        with self._lock:
            settings = dataclasses.replace(
                self._stream.settings,
                window=as_duration(self.window if window is None else window) // MICROSECOND,
                unreported=self.unreported if unreported is None else unreported,
            )
            settings.require_suits(self.inputs)
            is_noted = self._stream.ledger.clock.time is not None
            self._stream.catch_up()
            entry, self._stream = self._entry(None, None), self._stream.restarted(settings)
            if is_noted:
                self._note(
                    entry,
                    "restart",
                    window=settings.window / SECOND,
                    unreported=settings.unreported,
                )

    def calibrate(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> Any:
        """What `issue` would return at the present clock. Nothing is recorded."""
        with self._lock:
            scores = self._check_scores(p)
            forecasts, rows, groups = scores.copy(), len(scores), {}
            if rows:
                stream = self._stream_for(scores)
                table = stream.vocabulary.encode(self._read(context, segment, rows), rows, False)
                known = stream.versions
                groups = arguments.by_version(as_names(model, MODEL, rows), known.meant_by)
                versions = [known.peek(name) for name in groups]
                forecasts = self._forecast(stream, scores, table, groups, versions)
        self._warn_if_retired(groups)
        return self._shaped(forecasts, rows == 1 and np.ndim(p) == (0 if self._binary else 1))

    @overload
    def freeze(self, *, context: Literal[True], lasting: bool = False) -> ContextMap: ...
    @overload
    def freeze(
        self,
        segment: Any = None,
        model: Any = None,
        *,
        context: bool = False,
        lasting: bool = False,
    ) -> FrozenMap: ...
    def freeze(
        self,
        segment: Any = None,
        model: Any = None,
        *,
        context: bool = False,
        lasting: bool = False,
    ) -> FrozenMap:
        """`calibrate` as an immutable map.

        By default it is for one segment and version, to within 1e-6. With `context=True` it is
        exact, and its `calibrate` takes `context`, `segment` and `model` as this one's does. With
        `lasting=True` it leaves out passing effects, which suits a map that will not be replaced.
        """
        if not isinstance(context, bool) or (context and not (segment is model is None)):
            raise ValueError(
                "context must be True or False, and with True the map holds every segment and "
                "model. For one of them, use freeze(context=True).select(context=, model=)"
            )
        with self._lock:
            stream = self._stream
            name = stream.versions.meant_by(str(as_names(model, MODEL, 1)[0]))
            only = None if context else (str(as_names(segment, SEGMENT, 1)[0]), name)
            whole = stream.freeze(only, lasting)
        self._warn_if_retired([name])
        return whole if context else whole.select(segment=segment, model=name)

    def explain(
        self, p: ArrayLike, *, segment: Any = None, model: Any = None, context: Any = None
    ) -> dict[str, Any]:
        """The factors on the odds that make up a correction. See `FrozenMap.explain`."""
        return self.freeze(context=True).explain(p, context=context, segment=segment, model=model)

    def status(self) -> LiveStatus:
        """Counts, scores and alarms, as of the latest time seen."""
        with self._lock:
            return self._stream.status()

    def summaries(self) -> dict[str, RunningSummary]:
        """Running summaries of the "raw" and the "issued" forecasts, over the events learned."""
        with self._lock:
            return self._stream.monitor.summaries()

    def segments(self) -> dict[str, SegmentStatus]:
        """Each segment's number of outcomes, and its correction."""
        with self._lock:
            return self._stream.segments()

    def __repr__(self) -> str:
        return f"<LiveCalibrator of {self._start!r}: window {self.window}, {self.unreported}>"

    def _check_scores(self, p: ArrayLike) -> Floats:
        """Scores as a table with one column, or one a class."""
        inputs = self.inputs
        if inputs == "binary":
            return checks.check_scores(p, "p").reshape(-1, 1)
        shape = checks.check_logits(p, "p", inputs, self.n_classes).shape
        checks.check_count(shape[1], "the number of classes in p", 2, _MAX_CLASSES)
        return checks.as_floats(p, "p").reshape(shape)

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

    def _read(self, context: Any, segment: Any, rows: int) -> dict[str, Values]:
        return self._stream.vocabulary.read(context, segment, rows)

    @staticmethod
    def _require_within_horizon(stream: Stream, times: Times) -> None:
        clock = stream.ledger.clock.now
        if times.earliest < (horizon := clock - stream.settings.window):
            advice = (
                f"it is over a window behind the clock, {in_seconds(clock)}; "
                f"the horizon is {in_seconds(horizon)}. If the clock is wrong, call restart()"
            )
            checks.refuse("time", times.each / SECOND, int(times.each.argmin()), advice)

    @staticmethod
    def _forecast(
        stream: Stream,
        scores: Floats,
        context: Floats,
        groups: dict[str, Any],
        versions: list[Version],
    ) -> Floats:
        if len(versions) == 1:
            return stream.forecast(versions[0], scores, context)
        forecasts = np.empty(scores.shape)
        for rows, version in zip(groups.values(), versions, strict=True):
            forecasts[rows] = stream.forecast(version, scores[rows], context[rows])
        return forecasts

    def _warn_if_retired(self, names: Any) -> None:
        for name in names:
            if name in self._stream.versions.retired:
                message = f"model {name!r} was retired, and is forecast as a new version would be"
                warnings.warn(f"{message}: raise max_models", RuntimeWarning, stacklevel=3)

    def _stream_for(self, scores: Floats) -> Stream:
        """The stream, or a new one if these are the first scores to show the number of classes."""
        if self._stream.columns != _UNKNOWN_COLUMNS:
            return self._stream
        stream = Stream(self._start, self._stream.settings, scores.shape[1])
        old = self._stream.ledger
        stream.ledger.clock.now, stream.ledger.counts[:] = old.clock.now, old.counts
        stream.archive.exclusions.restore(self._stream.archive.exclusions.to_state())
        held = old.overtaking.held.items()
        stream.ledger.overtaking.held.update(each for each in held if each[1][0] < stream.columns)
        return stream

    def _shaped(self, forecasts: Floats, lone: bool) -> Any:
        if self._binary:
            return forecasts.item() if lone else forecasts.reshape(-1)
        return forecasts[0] if lone else forecasts

    def _to_state(self) -> State:
        with self._lock:
            stream = self._stream
            settings = {**dataclasses.asdict(stream.settings), "columns": stream.columns}
            parts = {"calibrator": state_of(self._start), "stream": stream.to_state()}
            parts["changes"] = State("part", {"changes": [c.to_dict() for c in self._changes]})
        return State(self._kind, settings, {}, parts)

    @classmethod
    def _from_state(cls, state: State) -> Self:
        live, settings = cls.__new__(cls), dict(state.settings)
        columns = checks.check_count(settings.pop("columns"), "columns", 0, _MAX_CLASSES)
        live._set_up(restore(state.parts["calibrator"]), Settings(**settings), columns)
        live._stream.restore(state.parts["stream"])
        if trail := state.parts.get("changes"):
            live._changes = [Change(**facts) for facts in trail.settings["changes"]]
        return live
