"""One stream: a live calibrator, and the log of calls from which it can be rebuilt."""

import io
from typing import Any

import numpy as np

from driftcal.core.state import State, StateError, restore, state_of
from driftcal.core.storage import read_state
from driftcal.core.types import Floats
from driftcal.live import LiveCalibrator
from driftcal.live.cohorts import PER_WINDOW
from driftcal.live.status import VERDICTS
from driftcal.serve.events import Events, read_events
from driftcal.serve.limits import Refusal
from driftcal.serve.outages import Outage
from driftcal.serve.schemas import Settings, Status
from driftcal.serve.store import Call, Store, Verb

_DOUBLES = np.dtype("<f8")
_NOTE = "service"

# A snapshot is due when the log weighs twice as much as the last one. That bounds the disk and
# the replay by the size of the state, and the cost of snapshots by a share of the log's.
_LOG_PER_SNAPSHOT = 2
_LIGHTEST_LOG = 2 * 2**20
_WEIGHT_OF_A_CALL = 1024  # Bytes of events that take about as long to replay as an empty call.

_LONGEST_OVERDUE = 1.0
_LONGEST_QUIET = 60.0


class Stream:
    """Each change to `live` leaves a call in `unsaved`, for the service to commit.

    Attributes:
        seed: The digest of the state it started from, if any.
        n_calls: The number of its latest call.
        last_call: When that was made, or 0.
        log_weight: Roughly the bytes logged since the last snapshot.
    """

    def __init__(self, name: str, live: LiveCalibrator, seed: str | None = None) -> None:
        self.name, self.live, self.seed = name, live, seed
        self.inputs, self._window = live.inputs, live.window.total_seconds()
        self.settings = Settings(
            window=self._window,
            unreported=live.unreported,
            keep_rate=live.keep_rate,
            inputs=live.inputs,
        )
        self.unsaved: list[Call] = []
        self.n_calls = self.log_weight = self.snapshot_size = 0
        self.last_call = 0.0

    @classmethod
    def load(cls, name: str, store: Store) -> "Stream":
        """The stream as it is on disk."""
        try:
            snapshot = store.snapshot(name)
            state = read_state(io.BytesIO(snapshot))
            note = state.parts[_NOTE].settings
            stream = cls(name, restore(state), note["seed"])
            stream.n_calls, stream.snapshot_size = note["n_calls"], len(snapshot)
            stream.last_call = note["last_call"]
            for call in store.calls(name):
                stream._replay(call)
        except (ValueError, KeyError, Refusal) as error:
            raise StateError(f"cannot load stream {name!r} from {store.path}: {error}") from None
        return stream

    def state(self) -> State:
        """A snapshot, which `driftcal.load` reads like any live calibrator's."""
        state = state_of(self.live)
        note = {"seed": self.seed, "n_calls": self.n_calls, "last_call": self.last_call}
        state.parts[_NOTE] = State(_NOTE, note)
        return state

    def status(self) -> Status:
        """The calibrator's status, with the stream's name and settings."""
        return Status(**self.live.status(), name=self.name, settings=self.settings)

    @property
    def wants_snapshot(self) -> bool:
        """Whether the log has grown enough to be worth replacing."""
        return self.log_weight > max(_LOG_PER_SNAPSHOT * self.snapshot_size, _LIGHTEST_LOG)

    def take(self, events: Events, now: float, outage: Outage) -> dict[str, Any]:
        """Apply a request and return its reply, or refuse it and apply none of it."""
        self._skip_unheard(now, outage)
        is_backlog = events.kind == "outcomes" and now <= outage.deaf_until(self._window)
        events.require_between((outage.began if is_backlog else now) - self._window, now)
        try:
            if events.kind == "outcomes":
                resolution = self._resolve(events, now)
                self._log("outcomes", now, events.body)
                return resolution
            self._require_room(len(events.ids))
            forecasts = self._issue(events, now)
        except ValueError as error:
            raise events.refusal_for(error) from None
        self._log("forecasts", now, events.body, forecasts.astype(_DOUBLES).tobytes())
        return {"calibrated": forecasts.tolist()}

    def tick(self, now: float, outage: Outage) -> None:
        """Move the clock if traffic has not. With no window open, this logs nothing."""
        self._skip_unheard(now, outage)
        next_close = self.live.next_close
        if next_close is None:
            return
        # Even before a window closes, silence is evidence that grows with each cohort's age.
        cohort = self._window / PER_WINDOW
        is_overdue = now - next_close > min(cohort, _LONGEST_OVERDUE)
        if is_overdue or now - self.last_call > min(cohort, _LONGEST_QUIET):
            self.live.advance(now)
            self._log("advance", now)

    def _skip_unheard(self, now: float, outage: Outage) -> None:
        """Close, unlearned, the windows whose outcomes an outage may have kept from us."""
        until, next_close = min(now, outage.deaf_until(self._window)), self.live.next_close
        if next_close is not None and next_close < until:
            self.live.advance(until, learn=False)
            self._log("skip", until)

    def _require_room(self, n_events: int) -> None:
        if self.live.remembered + n_events > self.live.max_pending:
            limit = f"{self.live.max_pending:,} open windows"
            raise Refusal(429, f"a stream holds at most {limit}: retry when some have closed")

    def _issue(self, events: Events, now: float) -> Floats:
        forecasts: Floats = self.live.issue(
            events.ids,
            events.values,
            time=events.times_at(now),
            segment=events.segments,
            model=events.models,
        )
        return forecasts

    def _resolve(self, events: Events, now: float) -> dict[str, int]:
        counts = self.live.resolve(events.ids, events.values, time=events.times_at(now))
        return {verdict: getattr(counts, verdict) for verdict in VERDICTS}

    def _replay(self, call: Call) -> None:
        if call.number != self.n_calls + 1:
            raise ValueError(f"call {self.n_calls + 1} is missing")
        if call.verb == "forecasts":
            events = read_events(call.verb, call.body, self.live)
            forecasts = self._issue(events, call.time)
            served = np.frombuffer(call.forecasts, _DOUBLES).reshape(forecasts.shape)
            if (forecasts != served).any():  # Another release, or another processor, logged it.
                self.live.honour(events.ids, served)
        elif call.verb == "outcomes":
            self._resolve(read_events(call.verb, call.body, self.live), call.time)
        else:
            self.live.advance(call.time, learn=call.verb == "advance")
        self._count(call)

    def _log(self, verb: Verb, time: float, body: bytes = b"", forecasts: bytes = b"") -> None:
        call = Call(self.name, self.n_calls + 1, verb, time, body, forecasts)
        self.unsaved.append(call)
        self._count(call)

    def _count(self, call: Call) -> None:
        self.n_calls, self.last_call = call.number, call.time
        self.log_weight += _WEIGHT_OF_A_CALL + len(call.body) + len(call.forecasts)
