"""A request's events, as the columns that a live calibrator takes."""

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
from driftcal.serve import schemas
from driftcal.serve.descriptions import DESCRIPTIONS
from driftcal.serve.errors import RequestError
from driftcal.serve.limits import MAX_SECONDS_AHEAD
from driftcal.serve.parsing import BatchParser

Kind = Literal["forecasts", "served", "decisions", "outcomes"]
Ids = list[str | int]

_BINARY: dict[Kind, BatchParser] = {
    "forecasts": BatchParser(schemas.Forecasts, schemas.Forecast, schemas.Probability),
    "served": BatchParser(schemas.ServedForecasts, schemas.Served, schemas.Probability),
    "decisions": BatchParser(schemas.Decisions, schemas.Decision),
    "outcomes": BatchParser(schemas.Outcomes, schemas.Outcome),
}
_MULTICLASS: dict[Kind, BatchParser] = _BINARY | {
    "forecasts": BatchParser(schemas.Forecasts, schemas.Forecast, schemas.Vector),
    "served": BatchParser(schemas.ServedForecasts, schemas.Served, schemas.Vector),
}
_ARGUMENT_AT_ROW = re.compile(r"""(\w+|context\[(?:'.*?'|".*?")\])\[(\d+)[^\]]*\](.*)""")
_ARRAY_FIELDS = {"p", "q", "y", "observed"}


@dataclass(slots=True)
class Events:
    """One request's events.

    Attributes:
        options: The request's fields other than `events`.
        columns: A column for each field, other than `id`, that any event has. A missing time or
            window is NaN, a missing weight or propensity is 1, and anything else is None.
        positions: Each event's index in the request, if some have been filtered out.
    """

    kind: Kind
    body: bytes
    options: dict[str, Any]
    ids: Ids
    columns: dict[str, Any]
    positions: list[int] | None = None

    def times_at(self, now: float) -> Floats | float:
        """Each event's time. One that is missing or in the future is `now`."""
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
            self, ids=[self.ids[row] for row in rows], columns=columns, positions=rows.tolist()
        )

    def features(self, known: Mapping[str, str]) -> dict[str, Any]:
        """The `segment`, `model` and `context` arguments, given the stream's context columns."""
        segments, models = self.columns.get(SEGMENT), self.columns.get(MODEL)
        rows = [each or {} for each in self.columns.get("context", ())]
        names = dict.fromkeys(chain.from_iterable(rows))
        if SEGMENT in names or MODEL in names or len(names.keys() | known) >= MAX_COLUMNS:
            self._check_columns(rows, {*known, SEGMENT} if segments else set(known))
        context = {name: [row.get(name) for row in rows] for name in names}
        for name in context.keys() & self.options.get("numbers", ()):
            context[name] = [float(v) if type(v) is int else v for v in context[name]]
        if "sender" in self.options:  # A client's map may not yet show that this is a category.
            for name in (name for name in names if known.get(name) == "category"):
                context[name] = [None if type(v) is float and v % 1 else v for v in context[name]]
        if segments and SEGMENT in context:  # Each event may give its segment in either place.
            both = zip(segments, context.pop(SEGMENT), strict=True)
            segments = [other if own is None else own for own, other in both]
        return {SEGMENT: segments, MODEL: models, "context": context or None}

    def _check_columns(self, rows: list[dict[str, Any]], names: set[str]) -> None:
        """The calibrator makes the same checks, but cannot name the invalid event."""
        for row, context in enumerate(rows):
            names.update(context)
            if len(names) > MAX_COLUMNS:
                raise self._error(row, f"context gives the stream over {MAX_COLUMNS} columns")
            if MODEL in context:
                raise self._error(row, "context has a model, which belongs beside id and p")
            if SEGMENT in context and self.columns.get(SEGMENT, {row: None})[row] is not None:
                raise self._error(row, "segment is given twice: by itself, and in the context")

    def check_times(self, oldest: float, now: float) -> None:
        """Reject times before `oldest`, or further ahead than clock skew explains."""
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
            raise self._error(row, f"time is {time:.15g}: {cause}")

    def as_request_error(self, error: Exception) -> RequestError:
        """Restate a calibrator's error about `p[3]` as one about `events[3].p`."""
        if match := _ARGUMENT_AT_ROW.match(str(error)):
            field = "q" if match[1] == "served" else match[1]
            return self._error(int(match[2]), field + match[3])
        return RequestError(422, str(error))

    def _error(self, row: int, message: str) -> RequestError:
        return _event_error(self.ids[row], self.positions[row] if self.positions else row, message)


def read_events(kind: Kind, body: bytes, live: LiveCalibrator) -> Events:
    """Parse and validate a request for a binary or a multiclass calibrator."""
    is_binary = live.inputs == "binary"
    options, columns = (_BINARY if is_binary else _MULTICLASS)[kind].parse(body)
    if ("sender" in options) != ("sequence" in options):
        raise RequestError(422, "sender and sequence go together: give both, or neither")
    ids = columns.pop("id")
    if ids and not is_binary:
        for field in sorted(columns.keys() & {"p", "q"}):
            _require_classes(live.n_classes or len(columns["p"][0]), field, columns[field], ids)
    for field in columns.keys() & _ARRAY_FIELDS:
        columns[field] = np.array(columns[field], np.float64)
    if "window" in columns:
        columns["window"] = _in_seconds(columns["window"], "window", _duration_of, ids)
    if "time" in columns:
        columns["time"] = _in_seconds(columns["time"], "time", seconds_of, ids)
    return Events(kind, body, options, ids, columns)


def _require_classes(n_classes: int, field: str, vectors: list[list[float]], ids: Ids) -> None:
    for row, vector in enumerate(vectors):
        if len(vector) != n_classes:
            raise _event_error(ids[row], row, f"{field} has {len(vector)} classes, not {n_classes}")


def _event_error(event_id: str | int, row: int, message: str) -> RequestError:
    """The error for one invalid event. The message starts with the name of the field."""
    return RequestError(422, f"events[{row}].{message}", event=row, id=event_id)


def seconds_of(text: str) -> float:
    """ISO 8601 text as seconds since 1970."""
    return as_instant(datetime.fromisoformat(text)) / SECOND


def _duration_of(text: str) -> float:
    return as_duration(text).total_seconds()


def _in_seconds(values: list[Any], field: str, parse: Callable[[str], float], ids: Ids) -> Floats:
    for row, value in enumerate(values if str in set(map(type, values)) else ()):
        if isinstance(value, str):
            try:
                values[row] = parse(value)
            except ValueError:
                message = f"{field} is {value!r}: it must be {DESCRIPTIONS[field]}"
                raise _event_error(ids[row], row, message) from None
    return np.array(values, np.float64)
