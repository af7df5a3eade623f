"""One stream: a live calibrator, and the log of calls from which it can be rebuilt."""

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
from driftcal.serve.events import Events, read_events
from driftcal.serve.limits import MAX_SENDERS, Refusal
from driftcal.serve.outages import Clock, Outage
from driftcal.serve.schemas import InForce, PresentSettings, Status
from driftcal.serve.store.schema import Action, Call, Term, Verb

Reply = dict[str, Any]

_DOUBLES = np.dtype("<f8")
_NOTE = "service"
_ACTIONS = frozenset(get_args(Action))

# A snapshot is due when the log weighs twice as much as the last one. That bounds the disk and
# the replay by the size of the state, and the cost of snapshots by a share of the log's.
_LOG_PER_SNAPSHOT = 2
# A takeover replays the log, which is far slower than loading a snapshot. So it is kept shorter
# still while snapshots come seldom enough to take about a hundredth of the time.
_LOG_PER_SNAPSHOT_AT_LEISURE = 0.25
_LEISURELY_BYTES_A_SECOND = 500_000
_LIGHTEST_LOG = 2 * 2**20
_WEIGHT_OF_A_CALL = 1024  # Bytes of events that take about as long to replay as an empty call.

_TICKS_PER_WINDOW = 128
_LONGEST_OVERDUE = 1.0
_LONGEST_QUIET = 60.0


class MapInForce(NamedTuple):
    """The numbered map that clients are given."""

    term: Term
    frozen: ContextMap


class Stream:
    """Each change to `live` leaves a call in `unsaved`, for the writer to commit.

    Attributes:
        seed: The digest of the state it started from, if any.
        n_calls: The number of its latest call.
        last_call: When the latest was made that was no `Action`, or 0.
        erasing: The columns and values that are erased from `live`, but not yet from the store.
        log_weight: Roughly the bytes logged since the last snapshot.
        snapshot_time: The `last_call` of that snapshot.
    """

    in_force: MapInForce

    def __init__(self, name: str, live: LiveCalibrator, seed: str | None = None) -> None:
        self.name, self.live, self.seed = name, live, seed
        self.inputs, self._window = live.inputs, live.window.total_seconds()
        # Since a seed's last event nothing has been heard, which is an outage like any other.
        self.last_call = (live.status().clock or 0.0) if seed else 0.0
        self.clock = Clock(self.last_call or None, Outage())
        self.unsaved: list[Call] = []
        self.erasing: list[tuple[str, str]] = []
        self.n_calls = self.log_weight = self.snapshot_size = 0
        self.snapshot_time = 0.0
        self._last_of_sender: dict[str, tuple[int, Reply]] = {}

    @classmethod
    def rebuilt(cls, name: str, state: State, calls: Iterable[Call], outage: Outage) -> "Stream":
        """The stream that had this state and then took these calls."""
        note = state.parts[_NOTE].settings
        stream = cls(name, restore(state), note["seed"])
        stream.n_calls, stream.last_call = note["n_calls"], note["last_call"]
        stream.snapshot_time = stream.last_call
        for sender, sequence, reply in note.get("senders", []):
            stream._last_of_sender[sender] = sequence, reply
        for call in calls:
            stream._replay(call)
        stream.clock = Clock(stream.last_call or None, outage)
        return stream

    def state(self) -> State:
        """A snapshot, which `driftcal.load` reads like any live calibrator's."""
        state = state_of(self.live)
        note = {"seed": self.seed, "n_calls": self.n_calls, "last_call": self.last_call}
        senders = [[sender, *last] for sender, last in self._last_of_sender.items()]
        state.parts[_NOTE] = State(_NOTE, {**note, "senders": senders})
        return state

    def status(self) -> Status:
        """The calibrator's status, with the stream's name, settings and map."""
        in_force = describe(self.in_force.term)
        return Status(
            **self.live.status(), name=self.name, settings=self.settings, in_force=in_force
        )

    @property
    def settings(self) -> PresentSettings:
        """The calibrator's settings, as replies give them."""
        own = self.live._stream.settings
        settings: Any = {"window": self._window, "unreported": own.unreported}
        settings |= {"keep_rate": own.keep_rate, "inputs": self.inputs}
        for name in ("watch", "drop", "odds_within", "goals", "expect_late"):
            if value := getattr(own, name):
                settings[name] = value
        return cast(PresentSettings, settings)

    @property
    def wants_snapshot(self) -> bool:
        """Whether the log has grown enough to be worth replacing, or holds an erased value."""
        affordable = (self.last_call - self.snapshot_time) * _LEISURELY_BYTES_A_SECOND
        is_leisurely = self.snapshot_size < affordable
        share = _LOG_PER_SNAPSHOT_AT_LEISURE if is_leisurely else _LOG_PER_SNAPSHOT
        return bool(self.erasing) or self.log_weight > max(
            share * self.snapshot_size, _LIGHTEST_LOG
        )

    def take(self, events: Events) -> Reply:
        """Apply a request and return its reply, or refuse it and apply none of it."""
        now = self.clock.now
        if (earlier := self._earlier_reply(events)) is not None:
            return earlier
        self._skip_unheard()
        self._require_timely(events)
        if events.kind in ("forecasts", "served"):
            self._require_room(len(events.ids))
            self._end_any_break()
        try:
            if events.kind == "forecasts":
                return self._forecast(events)
            reply = self._report(events, now)
        except (ValueError, TypeError) as error:
            raise events.refusal_for(error) from None
        self._log(events.kind, now, events.body)
        return reply

    def act(self, action: Action, arguments: dict[str, Any], now: float) -> Reply:
        """Apply an operator's call and return its reply, or refuse it and apply none of it."""
        try:
            reply = self._act(action, arguments, now)
        except (ValueError, TypeError) as error:
            raise Refusal(422, str(error)) from None
        self._log(action, now, json.dumps(arguments).encode())
        return reply

    def _act(self, action: Action, arguments: dict[str, Any], now: float) -> Reply:
        reply = actions.apply(self.live, action, arguments, now)
        self._window = self.live.window.total_seconds()
        if action == "erase":
            self.erasing += actions.under_all_names(self.live, arguments["values"])
        return reply

    def tick(self) -> None:
        """Advance the calibrator if traffic has not. With no window open, this logs nothing."""
        self._skip_unheard()
        now, next_close = self.clock.now, self.live.next_close
        if next_close is None:
            return
        # Even before a window closes, silence is evidence that grows with each forecast's age.
        step = self._window / _TICKS_PER_WINDOW
        is_overdue = now - next_close > min(step, _LONGEST_OVERDUE)
        if is_overdue or now - self.last_call > min(step, _LONGEST_QUIET):
            self.live.advance(now)
            self._log("advance", now)

    def _earlier_reply(self, events: Events) -> Reply | None:
        """What a numbered request was told the first time, if this is not the first."""
        if (last := self._last_of_sender.get(events.options.get("sender", ""))) is None:
            return None
        sequence, reply = last
        if events.options["sequence"] < sequence:
            raise Refusal(409, f"this sender has reached sequence {sequence}", sequence=sequence)
        return reply if events.options["sequence"] == sequence else None

    def _skip_unheard(self) -> None:
        """Close, unlearned, the windows whose outcomes an outage may have kept from us."""
        until = min(self.clock.now, self.clock.outage.deaf_until(self._window))
        next_close = self.live.next_close
        if next_close is not None and next_close < until:
            self.live.advance(until, learn=False)
            self._log("skip", until)

    def _end_any_break(self) -> None:
        """With no window open nothing ticks, and a calibrator distrusts an event's leap in time."""
        is_long = self.clock.now - self.last_call > self._window / _TICKS_PER_WINDOW
        if self.last_call and is_long and self.live.next_close is None:
            self.live.advance(self.clock.now)
            self._log("advance", self.clock.now)

    def _require_timely(self, events: Events) -> None:
        """A sender's backlog is never refused, since it cannot be corrected and sent again."""
        if events.kind == "served" or "sender" in events.options:
            return
        now, outage = self.clock.now, self.clock.outage
        is_backlog = events.kind == "outcomes" and now <= outage.deaf_until(self._window)
        events.require_between((outage.began if is_backlog else now) - self._window, now)

    def _require_room(self, n_events: int) -> None:
        if self.live.remembered + n_events > self.live.max_pending:
            limit = f"{self.live.max_pending:,} open windows"
            detail = f"a stream holds at most {limit}: retry when some have closed"
            raise Refusal(429, detail, full=True)

    def _forecast(self, events: Events) -> Reply:
        now, (term, frozen) = self.clock.now, self.in_force
        mapped = None
        if events.ids and (term.pinned or events.options.get("with_map")):
            mapped = frozen.calibrate(events.columns["p"], **events.setting(self.live.columns))
        forecasts = self._issue(events, now, mapped)
        self._log("forecasts", now, events.body, forecasts.astype(_DOUBLES).tobytes())
        reply = {"calibrated": forecasts.tolist()}
        if mapped is not None:
            is_same = (forecasts == mapped).reshape(len(mapped), -1).all(axis=1)
            reply["maps"] = [term.map if same else None for same in is_same]
        return reply

    def _report(self, events: Events, now: float) -> Reply:
        record = {"served": self._record, "decisions": self._decide, "outcomes": self._resolve}
        reply = record[events.kind](events, now)
        if sender := events.options.get("sender"):
            self._last_of_sender.pop(sender, None)  # So that the longest silent comes first.
            self._last_of_sender[sender] = events.options["sequence"], reply
            if len(self._last_of_sender) > MAX_SENDERS:
                del self._last_of_sender[next(iter(self._last_of_sender))]
        return reply

    def _record(self, events: Events, now: float) -> Reply:
        timely = events.still_open(self._window, now)
        try:
            self._issue(timely, now, timely.columns["q"])
        except (ValueError, TypeError) as error:
            raise timely.refusal_for(error) from None
        return {"recorded": len(timely.ids), "expired": len(events.ids) - len(timely.ids)}

    def _decide(self, events: Events, now: float) -> Reply:
        observed, chance = events.columns["observed"], events.columns.get("propensity", 1.0)
        counts = self.live.decide(events.ids, observed=observed, propensity=chance)
        return {verdict: counts[verdict] for verdict in ("accepted", "unknown", "expired")}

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
            **events.setting(self.live.columns),
        )
        return forecasts

    def _replay(self, call: Call) -> None:
        if call.number != self.n_calls + 1:
            raise ValueError(f"call {self.n_calls + 1} is missing")
        if call.verb == "advance" or call.verb == "skip":
            self.live.advance(call.time, learn=call.verb == "advance")
        elif call.verb == "forecasts":
            # A pinned map, another release or another processor may have made these forecasts.
            events = read_events(call.verb, call.body, self.live)
            served = np.frombuffer(call.forecasts, _DOUBLES).reshape(events.columns["p"].shape)
            self._issue(events, call.time, served)
        elif call.verb == "served" or call.verb == "decisions" or call.verb == "outcomes":
            self._report(read_events(call.verb, call.body, self.live), call.time)
        else:
            self._act(call.verb, json.loads(call.body), call.time)
        self._count(call)

    def _log(self, verb: Verb, time: float, body: bytes = b"", forecasts: bytes = b"") -> None:
        call = Call(self.n_calls + 1, verb, time, body, forecasts)
        self.unsaved.append(call)
        self._count(call)

    def _count(self, call: Call) -> None:
        self.n_calls = call.number
        if call.verb not in _ACTIONS:  # Those do not move the calibrator's clock.
            self.last_call = call.time
        elif call.verb in actions.RELEARNING:  # Slow to replay, so a snapshot should follow.
            self.log_weight += _LIGHTEST_LOG + _LOG_PER_SNAPSHOT * self.snapshot_size
        self.log_weight += _WEIGHT_OF_A_CALL + len(call.body) + len(call.forecasts)


def describe(term: Term) -> InForce:
    """A term as replies give it."""
    return {"map": term.map, "since": term.since, "pinned": term.pinned}
