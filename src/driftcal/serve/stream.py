"""One stream: a live calibrator, and the write-ahead log of calls that can rebuild it."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from driftcal.core.maps.context_map import ContextMap
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.core.types import Floats
from driftcal.live import LiveCalibrator
from driftcal.live.status import VERDICTS
from driftcal.serve import actions
from driftcal.serve.clock import Clock, Outage
from driftcal.serve.errors import RequestError
from driftcal.serve.events import Events, read_events
from driftcal.serve.limits import MAX_SENDERS
from driftcal.serve.responses import PresentSettings, Status
from driftcal.serve.store.schema import Action, Activation, Call, Verb

Reply = dict[str, Any]

_DOUBLES = np.dtype("<f8")
_METADATA = "service"
_ACTIONS = frozenset(get_args(Action))

# A snapshot is due when the log is twice the size of the last snapshot. That bounds disk use and
# recovery time by the size of the state, and the cost of snapshots by a share of the log's.
_LOG_PER_SNAPSHOT = 2
# A takeover replays the log, which is far slower than loading a snapshot. So the log is kept
# shorter still, as long as snapshots take only about 1% of the time.
_IDLE_LOG_PER_SNAPSHOT = 0.25
_IDLE_SNAPSHOT_BYTES_PER_SECOND = 500_000
_MIN_LOG_BYTES = 2 * 2**20
_CALL_OVERHEAD_BYTES = 1024  # Bytes of events that take about as long to replay as an empty call.

_TICKS_PER_WINDOW = 128
_MAX_OVERDUE_SECONDS = 1.0
_MAX_TICK_SECONDS = 60.0


class MapInForce(NamedTuple):
    """The numbered map that is served to clients."""

    activation: Activation
    frozen: ContextMap


class Stream:
    """A live calibrator. Each change appends a call to `unsaved`, which the writer commits.

    Attributes:
        seed: The digest of the saved state that it was created from, if any.
        n_calls: The number of its latest call.
        last_call: The time of its latest call other than an `Action`, or 0.
        pending_erasures: (column, value) pairs erased from `live`, but not yet from the store.
        replay_cost: The cost of replaying the log since the last snapshot, in bytes of events.
        snapshot_time: The `last_call` of that snapshot.
    """

    in_force: MapInForce

    def __init__(self, name: str, live: LiveCalibrator, seed: str | None = None) -> None:
        self.name, self.live, self.seed = name, live, seed
        self.inputs, self._window = live.inputs, live.window.total_seconds()
        # The time since a saved state's last event counts as an outage.
        self.last_call = (live.status().clock or 0.0) if seed else 0.0
        self.clock = Clock(self.last_call or None, Outage())
        self.unsaved: list[Call] = []
        self.pending_erasures: list[tuple[str, str]] = []
        self.n_calls = self.replay_cost = self.snapshot_size = 0
        self.snapshot_time = 0.0
        self._last_by_sender: dict[str, tuple[int, Reply]] = {}

    @classmethod
    def recover(cls, name: str, state: State, calls: Iterable[Call], outage: Outage) -> "Stream":
        """Restore a snapshot, and replay the calls that were logged after it."""
        metadata = state.parts[_METADATA].settings
        stream = cls(name, restore(state), metadata["seed"])
        stream.n_calls, stream.last_call = metadata["n_calls"], metadata["last_call"]
        stream.snapshot_time = stream.last_call
        for sender, sequence, reply in metadata.get("senders", []):
            stream._last_by_sender[sender] = sequence, reply
        for call in calls:
            stream._replay(call)
        stream.clock = Clock(stream.last_call or None, outage)
        return stream

    def state(self) -> State:
        """A snapshot, which `driftcal.load` reads like any live calibrator's."""
        state = state_of(self.live)
        metadata = {"seed": self.seed, "n_calls": self.n_calls, "last_call": self.last_call}
        senders = [[sender, *last] for sender, last in self._last_by_sender.items()]
        state.parts[_METADATA] = State(_METADATA, {**metadata, "senders": senders})
        return state

    def status(self) -> Status:
        """The calibrator's status, with the stream's name, settings and map."""
        in_force = self.in_force.activation.to_dict()
        return Status(
            **self.live.status(), name=self.name, settings=self.settings, in_force=in_force
        )

    @property
    def settings(self) -> PresentSettings:
        """The calibrator's settings, in the form that responses give them."""
        own = self.live._stream.settings
        settings: Any = {"window": self._window, "unreported": own.unreported}
        settings |= {"keep_rate": own.keep_rate, "inputs": self.inputs}
        for name in ("watch", "drop", "odds_within", "goals", "expect_late"):
            if value := getattr(own, name):
                settings[name] = value
        return cast(PresentSettings, settings)

    @property
    def needs_snapshot(self) -> bool:
        """Whether the log is long enough to be compacted, or contains an erased value."""
        affordable = (self.last_call - self.snapshot_time) * _IDLE_SNAPSHOT_BYTES_PER_SECOND
        has_time_to_spare = self.snapshot_size < affordable
        share = _IDLE_LOG_PER_SNAPSHOT if has_time_to_spare else _LOG_PER_SNAPSHOT
        max_cost = max(share * self.snapshot_size, _MIN_LOG_BYTES)
        return bool(self.pending_erasures) or self.replay_cost > max_cost

    def apply_events(self, events: Events) -> Reply:
        """Apply all of a request's events and return the response, or raise and apply none."""
        now = self.clock.now
        if (earlier := self._reply_if_duplicate(events)) is not None:
            return earlier
        self._skip_outage()
        self._check_times(events)
        if events.kind in ("forecasts", "served"):
            self._check_capacity(len(events.ids))
            self._advance_after_idle()
        try:
            if events.kind == "forecasts":
                return self._forecast(events)
            reply = self._apply_report(events, now)
        except (ValueError, TypeError) as error:
            raise events.as_request_error(error) from None
        self._log(events.kind, now, events.body)
        return reply

    def apply_action(self, action: Action, arguments: dict[str, Any], now: float) -> Reply:
        """Apply an operator's action and return the response, or raise and change nothing."""
        try:
            reply = self._run_action(action, arguments, now)
        except (ValueError, TypeError) as error:
            raise RequestError(422, str(error)) from None
        self._log(action, now, json.dumps(arguments).encode())
        return reply

    def _run_action(self, action: Action, arguments: dict[str, Any], now: float) -> Reply:
        reply = actions.apply(self.live, action, arguments, now)
        self._window = self.live.window.total_seconds()
        if action == "erase":
            self.pending_erasures += actions.with_former_names(self.live, arguments["values"])
        return reply

    def tick(self) -> None:
        """Advance the calibrator's clock if no request has lately, and a window is open."""
        self._skip_outage()
        now, next_close = self.clock.now, self.live.next_close
        if next_close is None:
            return
        # A missing outcome is evidence even before its window closes, and more so as it ages.
        step = self._window / _TICKS_PER_WINDOW
        is_overdue = now - next_close > min(step, _MAX_OVERDUE_SECONDS)
        if is_overdue or now - self.last_call > min(step, _MAX_TICK_SECONDS):
            self.live.advance(now)
            self._log("advance", now)

    def _reply_if_duplicate(self, events: Events) -> Reply | None:
        """The original response, if this repeats its sender's latest sequence number."""
        if (last := self._last_by_sender.get(events.options.get("sender", ""))) is None:
            return None
        sequence, reply = last
        if events.options["sequence"] < sequence:
            detail = f"this sender has reached sequence {sequence}"
            raise RequestError(409, detail, sequence=sequence)
        return reply if events.options["sequence"] == sequence else None

    def _skip_outage(self) -> None:
        """Close, without learning, the windows that may have lost outcomes to an outage."""
        until = min(self.clock.now, self.clock.outage.affected_until(self._window))
        next_close = self.live.next_close
        if next_close is not None and next_close < until:
            self.live.advance(until, learn=False)
            self._log("skip", until)

    def _advance_after_idle(self) -> None:
        """An idle stream does not tick, and the calibrator ignores one event's jump in time."""
        is_long = self.clock.now - self.last_call > self._window / _TICKS_PER_WINDOW
        if self.last_call and is_long and self.live.next_close is None:
            self.live.advance(self.clock.now)
            self._log("advance", self.clock.now)

    def _check_times(self, events: Events) -> None:
        """Reject times outside the window, except in a backlog, which cannot be corrected."""
        if events.kind == "served" or "sender" in events.options:
            return
        now, outage = self.clock.now, self.clock.outage
        is_backlog = events.kind == "outcomes" and now <= outage.affected_until(self._window)
        events.check_times((outage.began if is_backlog else now) - self._window, now)

    def _check_capacity(self, n_events: int) -> None:
        if self.live.remembered + n_events > self.live.max_pending:
            limit = f"{self.live.max_pending:,} open windows"
            detail = f"a stream holds at most {limit}: retry when some have closed"
            raise RequestError(429, detail, full=True)

    def _forecast(self, events: Events) -> Reply:
        now, (activation, frozen) = self.clock.now, self.in_force
        mapped = None
        if events.ids and (activation.pinned or events.options.get("with_map")):
            mapped = frozen.calibrate(events.columns["p"], **events.features(self.live.columns))
        forecasts = self._issue(events, now, mapped)
        self._log("forecasts", now, events.body, forecasts.astype(_DOUBLES).tobytes())
        reply = {"calibrated": forecasts.tolist()}
        if mapped is not None:
            is_same = (forecasts == mapped).reshape(len(mapped), -1).all(axis=1)
            reply["maps"] = [activation.map if same else None for same in is_same]
        return reply

    def _apply_report(self, events: Events, now: float) -> Reply:
        """Apply events other than forecasts, and keep the response in case the sender retries."""
        apply = {"served": self._record, "decisions": self._decide, "outcomes": self._resolve}
        reply = apply[events.kind](events, now)
        if sender := events.options.get("sender"):
            self._last_by_sender.pop(sender, None)  # Keeps the least recent sender first.
            self._last_by_sender[sender] = events.options["sequence"], reply
            if len(self._last_by_sender) > MAX_SENDERS:
                del self._last_by_sender[next(iter(self._last_by_sender))]
        return reply

    def _record(self, events: Events, now: float) -> Reply:
        open_events = events.still_open(self._window, now)
        try:
            self._issue(open_events, now, open_events.columns["q"])
        except (ValueError, TypeError) as error:
            raise open_events.as_request_error(error) from None
        return {"recorded": len(open_events.ids), "expired": len(events.ids) - len(open_events.ids)}

    def _decide(self, events: Events, now: float) -> Reply:
        observed, propensity = events.columns["observed"], events.columns.get("propensity", 1.0)
        counts = self.live.decide(events.ids, observed=observed, propensity=propensity)
        return {name: counts[name] for name in ("accepted", "unknown", "expired")}

    def _resolve(self, events: Events, now: float) -> Reply:
        revise, times = events.options.get("revise", False), events.times_at(now)
        counts = self.live.resolve(events.ids, events.columns["y"], time=times, revise=revise)
        return {name: getattr(counts, name) for name in VERDICTS if revise or name != "revised"}

    def _issue(self, events: Events, now: float, served: Floats | None) -> Floats:
        columns = events.columns
        if not events.ids:
            return np.empty(0)
        forecasts: Floats = self.live.issue(
            events.ids,
            columns["p"],
            time=events.times_at(now),
            window=columns.get("window"),
            sample_weight=columns.get("sample_weight"),
            sampling_weight=columns.get("sampling_weight"),
            served=served,
            **events.features(self.live.columns),
        )
        return forecasts

    def _replay(self, call: Call) -> None:
        if call.number != self.n_calls + 1:
            raise ValueError(f"call {self.n_calls + 1} is missing")
        if call.verb in ("advance", "skip"):
            self.live.advance(call.time, learn=call.verb == "advance")
        elif call.verb == "forecasts":
            # Use the logged forecasts: a pinned map, another release or another CPU made them.
            events = read_events(call.verb, call.body, self.live)
            served = np.frombuffer(call.forecasts, _DOUBLES).reshape(events.columns["p"].shape)
            self._issue(events, call.time, served)
        elif call.verb in ("served", "decisions", "outcomes"):
            self._apply_report(read_events(call.verb, call.body, self.live), call.time)
        else:
            self._run_action(call.verb, json.loads(call.body), call.time)
        self._count(call)

    def _log(self, verb: Verb, time: float, body: bytes = b"", forecasts: bytes = b"") -> None:
        call = Call(self.n_calls + 1, verb, time, body, forecasts)
        self.unsaved.append(call)
        self._count(call)

    def _count(self, call: Call) -> None:
        self.n_calls = call.number
        if call.verb not in _ACTIONS:  # Actions do not advance the calibrator's clock.
            self.last_call = call.time
        elif call.verb in actions.REFITTING:  # Triggers a snapshot.
            self.replay_cost += _MIN_LOG_BYTES + _LOG_PER_SNAPSHOT * self.snapshot_size
        self.replay_cost += _CALL_OVERHEAD_BYTES + len(call.body) + len(call.forecasts)
