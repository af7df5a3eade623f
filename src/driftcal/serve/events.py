"""From a request's bytes to the columns that a live calibrator takes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any, Literal

import numpy as np

from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.types import Floats
from driftcal.live import LiveCalibrator
from driftcal.live.ledger.vocabulary import MAX_COLUMNS
from driftcal.live.times import SECOND, as_duration, as_instant
from driftcal.serve.limits import MAX_SECONDS_AHEAD, Refusal
from driftcal.serve.parsing import Batch
from driftcal.serve.schemas import (
    ADVICE,
    Decision,
    Decisions,
    Forecast,
    Forecasts,
    Outcome,
    Outcomes,
    Probability,
    Served,
    ServedForecasts,
    Vector,
)

Kind = Literal["forecasts", "served", "decisions", "outcomes"]
Ids = list[str | int]

_BINARY: dict[Kind, Batch] = {
    "forecasts": Batch(Forecasts, Forecast, Probability),
    "served": Batch(ServedForecasts, Served, Probability),
    "decisions": Batch(Decisions, Decision),
    "outcomes": Batch(Outcomes, Outcome),
}
_MULTICLASS: dict[Kind, Batch] = {
    **_BINARY,
    "forecasts": Batch(Forecasts, Forecast, Vector),
    "served": Batch(ServedForecasts, Served, Vector),
}
_PLACE = re.compile(r"""(\w+|context\[(?:'.*?'|".*?")\])\[(\d+)[^\]]*\](.*)""")
_NUMBERS = {"p", "q", "y", "observed"}


@dataclass(slots=True)
class Events:
    """One request's events.

    Attributes:
        options: The request's fields other than `events`.
        columns: The events' other fields, less those that no event has. Where only some have
            one, a time or a window is NaN, a weight or a propensity is 1, and the rest is None.
    """

    kind: Kind
    body: bytes
    options: dict[str, Any]
    ids: Ids
    columns: dict[str, Any]
    places: list[int] | None = None  # In the request, if some of its events have been left out.

    def times_at(self, now: float) -> Floats | float:
        """When each happened. A missing time is now, and so is one from a clock that runs fast."""
        return np.fmin(self.columns["time"], now) if "time" in self.columns else now

    def still_open(self, window: float, now: float) -> "Events":
        """The forecasts whose window has not ended."""
        windows = np.fmin(self.columns.get("window", window), window)
        is_open = np.broadcast_to(self.times_at(now) >= now - windows, len(self.ids))
        if is_open.all():
            return self
        rows = np.flatnonzero(is_open)
        columns = {
            field: column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]
            for field, column in self.columns.items()
        }
        return replace(
            self, ids=[self.ids[row] for row in rows], columns=columns, places=rows.tolist()
        )

    def setting(self, known: Mapping[str, str]) -> dict[str, Any]:
        """What a forecast depends on besides its score, given the stream's columns of context."""
        segments, models = self.columns.get(SEGMENT), self.columns.get(MODEL)
        rows = [each or {} for each in self.columns.get("context", ())]
        names = dict.fromkeys(chain.from_iterable(rows))
        if SEGMENT in names or MODEL in names or len(names.keys() | known) >= MAX_COLUMNS:
            self._check_columns(rows, {*known, SEGMENT} if segments else set(known))
        context = {name: [row.get(name) for row in rows] for name in names}
        for name in context.keys() & self.options.get("numbers", ()):
            context[name] = [float(v) if type(v) is int else v for v in context[name]]
        if "sender" in self.options:  # Its map may not have told it yet that this is a category.
            for name in (name for name in names if known.get(name) == "category"):
                context[name] = [None if type(v) is float and v % 1 else v for v in context[name]]
        if segments and SEGMENT in context:  # Some events give it in one way, some in the other.
            both = zip(segments, context.pop(SEGMENT), strict=True)
            segments = [other if own is None else own for own, other in both]
        return {SEGMENT: segments, MODEL: models, "context": context or None}

    def _check_columns(self, rows: list[dict[str, Any]], names: set[str]) -> None:
        """The calibrator would refuse these too, but could not say which event is at fault."""
        for row, context in enumerate(rows):
            names.update(context)
            if len(names) > MAX_COLUMNS:
                raise self._bad(row, f"context gives the stream over {MAX_COLUMNS} columns")
            if MODEL in context:
                raise self._bad(row, "context has a model, which belongs beside id and p")
            if SEGMENT in context and self.columns.get(SEGMENT, {row: None})[row] is not None:
                raise self._bad(row, "segment is given twice: by itself, and in the context")

    def require_between(self, oldest: float, now: float) -> None:
        """Refuse times before `oldest`, or further ahead than a fast clock explains."""
        if (times := self.columns.get("time")) is None:
            return
        wrong = (times < oldest) | (times > now + MAX_SECONDS_AHEAD)
        if wrong.any():
            row = int(wrong.argmax())
            time = times[row]
            cause = (
                f"that is before the open window, which starts at {oldest:.3f}"
                if time < oldest
                else f"that is over {MAX_SECONDS_AHEAD} s ahead of the server's clock, at "
                f"{now:.3f}; times are in seconds, not milliseconds"
            )
            raise self._bad(row, f"time is {time:.15g}: {cause}")

    def refusal_for(self, error: Exception) -> Refusal:
        """A live calibrator's complaint about `p[3]`, as one about `events[3].p`."""
        if place := _PLACE.match(str(error)):
            field = "q" if place[1] == "served" else place[1]
            return self._bad(int(place[2]), field + place[3])
        return Refusal(422, str(error))

    def _bad(self, row: int, complaint: str) -> Refusal:
        return _bad_event(self.ids[row], self.places[row] if self.places else row, complaint)


def read_events(kind: Kind, body: bytes, live: LiveCalibrator) -> Events:
    """Parse and check a request, against the kind of scores that a calibrator takes."""
    is_binary = live.inputs == "binary"
    options, columns = (_BINARY if is_binary else _MULTICLASS)[kind].read(body)
    if ("sender" in options) != ("sequence" in options):
        raise Refusal(422, "sender and sequence go together: give both, or neither")
    ids = columns.pop("id")
    if ids and not is_binary:
        for field in sorted(columns.keys() & {"p", "q"}):
            _require_classes(live.n_classes or len(columns["p"][0]), field, columns[field], ids)
    for field in columns.keys() & _NUMBERS:
        columns[field] = np.array(columns[field], np.float64)
    if "window" in columns:
        columns["window"] = _in_seconds(columns["window"], "window", _duration_of, ids)
    if "time" in columns:
        columns["time"] = _in_seconds(columns["time"], "time", seconds_of, ids)
    return Events(kind, body, options, ids, columns)


def _require_classes(n_classes: int, field: str, vectors: list[list[float]], ids: Ids) -> None:
    for row, vector in enumerate(vectors):
        if len(vector) != n_classes:
            raise _bad_event(ids[row], row, f"{field} has {len(vector)} classes, not {n_classes}")


def _bad_event(event_id: str | int, row: int, complaint: str) -> Refusal:
    """The complaint starts with the name of the field at fault."""
    return Refusal(422, f"events[{row}].{complaint}", event=row, id=event_id)


def seconds_of(text: str) -> float:
    """ISO 8601 text as seconds since 1970."""
    return as_instant(datetime.fromisoformat(text)) / SECOND


def _duration_of(text: str) -> float:
    return as_duration(text).total_seconds()


def _in_seconds(values: list[Any], field: str, read: Callable[[str], float], ids: Ids) -> Floats:
    for row, value in enumerate(values if str in set(map(type, values)) else ()):
        if isinstance(value, str):
            try:
                values[row] = read(value)
            except ValueError:
                complaint = f"{field} is {value!r}: it must be {ADVICE[field]}"
                raise _bad_event(ids[row], row, complaint) from None
    return np.array(values, np.float64)
