"""From a request's bytes to the columns that a live calibrator takes."""

import re
import reprlib
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from driftcal.core.types import Floats
from driftcal.live import LiveCalibrator
from driftcal.live.clock import SECOND, as_instant
from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.serve.limits import MAX_SECONDS_AHEAD, Refusal
from driftcal.serve.schemas import ADVICE, Batch, Forecast, Outcome, Probability, Vector

Kind = Literal["forecasts", "outcomes"]
Ids = list[str | int]
Parsed = TypeVar("Parsed")

_BINARY = TypeAdapter(Batch[Forecast[Probability]])
_MULTICLASS = TypeAdapter(Batch[Forecast[Vector]])
_OUTCOMES = TypeAdapter(Batch[Outcome])


@dataclass(slots=True)
class Events:
    """One request's events. An optional column that no event has is None."""

    kind: Kind
    body: bytes
    ids: Ids
    values: Floats
    times: Floats | None = None  # NaN for an event that has none.
    segments: list[str | int | None] | None = None
    models: list[str | int | None] | None = None

    def times_at(self, now: float) -> Floats | float:
        """When each happened. A missing time is now, and so is one from a clock that runs fast."""
        return now if self.times is None else np.fmin(self.times, now)

    def require_between(self, oldest: float, now: float) -> None:
        """Refuse times before `oldest`, or further ahead than a fast clock explains."""
        if self.times is None:
            return
        wrong = (self.times < oldest) | (self.times > now + MAX_SECONDS_AHEAD)
        if wrong.any():
            row = int(wrong.argmax())
            time = self.times[row]
            cause = (
                f"that is before the open window, which starts at {oldest:.3f}"
                if time < oldest
                else f"that is over {MAX_SECONDS_AHEAD} s ahead of the server's clock, at "
                f"{now:.3f}; times are in seconds, not milliseconds"
            )
            raise _bad_event(self.ids, row, f"time is {time:.15g}: {cause}")

    def refusal_for(self, error: Exception) -> Refusal:
        """A live calibrator's complaint about `p[3]`, as one about `events[3].p`."""
        if place := re.match(r"(\w+)\[(\d+)[^\]]*\](.*)", str(error)):
            return _bad_event(self.ids, int(place[2]), place[1] + place[3])
        return Refusal(422, str(error))


def read_events(kind: Kind, body: bytes, live: LiveCalibrator) -> Events:
    """Parse and check a request, against the kind of scores that a calibrator takes."""
    is_vector = kind == "forecasts" and live.inputs != "binary"
    schema: Any = _OUTCOMES if kind == "outcomes" else _MULTICLASS if is_vector else _BINARY
    rows = parse(schema, body)["events"]
    ids = list(map(itemgetter("id"), rows))
    values = list(map(itemgetter("y" if kind == "outcomes" else "p"), rows))
    if is_vector and values:
        _require_classes(live.n_classes or len(values[0]), values, ids)
    events = Events(kind, body, ids, np.array(values, np.float64))
    if sum(map(len, rows)) > 2 * len(rows):  # Some event has an optional field.
        times = _column(rows, "time")
        events.times = None if times is None else _in_seconds(times, ids)
        events.segments, events.models = _column(rows, "segment"), _column(rows, "model")
    return events


def _require_classes(n_classes: int, vectors: list[list[float]], ids: Ids) -> None:
    for row, vector in enumerate(vectors):
        if len(vector) != n_classes:
            raise _bad_event(ids, row, f"p has {len(vector)} classes, not {n_classes}")


def _bad_event(ids: Ids, row: int, complaint: str) -> Refusal:
    """The complaint starts with the name of the field at fault."""
    return Refusal(422, f"events[{row}].{complaint}", event=row, id=ids[row])


def _column(rows: list[dict[str, Any]], field: str) -> list[Any] | None:
    column = [row.get(field) for row in rows]
    return None if column.count(None) == len(column) else column


def _in_seconds(times: list[Any], ids: Ids) -> Floats:
    for row, time in enumerate(times):
        if isinstance(time, str):
            try:
                times[row] = as_instant(datetime.fromisoformat(time)) / SECOND
            except ValueError:
                complaint = f"time is {time!r}: it must be {ADVICE['time']}"
                raise _bad_event(ids, row, complaint) from None
    return np.array(times, np.float64)


def parse(schema: TypeAdapter[Parsed], body: bytes) -> Parsed:
    """JSON that fits a schema, or a refusal that names the first thing that does not."""
    try:
        return schema.validate_json(body)
    except ValidationError as errors:
        raise _refusal(errors.errors(include_url=False)[0], body) from None


def _refusal(error: ErrorDetails, body: bytes) -> Refusal:
    path = error["loc"]
    if not path:
        return Refusal(422, f"the body must be a JSON object. {error['msg']}")
    field, place, culprit = path[0], str(path[0])[:100], {}
    if field == "events" and len(path) > 1:
        field = path[2] if len(path) > 2 else ""
        place = f"events[{path[1]}].{str(field)[:100]}".removesuffix(".")
        culprit = {"event": path[1], **_id_of(from_json(body)["events"][path[1]])}
    advice = ADVICE.get(str(field), "an object")
    if error["type"] == "extra_forbidden":
        return Refusal(422, f"{place} is not a known field", **culprit)
    if error["type"] == "too_long" and path == ("events",):
        return Refusal(413, f"there are too many events: send {advice}")
    found = "missing" if error["type"] == "missing" else reprlib.repr(error["input"])
    return Refusal(422, f"{place} is {found}: it must be {advice}", **culprit)


def _id_of(event: Any) -> dict[str, Any]:
    """The id of an event that failed its checks, if that much can be read."""
    found = event.get("id") if isinstance(event, dict) else None
    return {"id": found} if type(found) in (str, int) and len(str(found)) <= MAX_ID_LENGTH else {}
