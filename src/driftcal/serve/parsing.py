"""Validating JSON bodies against the schemas, with errors that name the invalid field."""

import reprlib
from contextlib import suppress
from operator import itemgetter
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import FailFast, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.serve.descriptions import DESCRIPTIONS
from driftcal.serve.errors import RequestError
from driftcal.serve.limits import MAX_EVENTS
from driftcal.serve.schemas import STRICT, Score

Parsed = TypeVar("Parsed")
Columns = dict[str, Any]

_ONE_BY_DEFAULT = {"sample_weight", "sampling_weight", "propensity"}
_MIN_BYTES_BY_COLUMN = 512  # For a smaller request, checking by column saves nothing.


class BatchParser:
    """Parses one kind of batch, given the schemas of the request, its events and their score."""

    def __init__(self, request: Any, event: Any, score: Any = None) -> None:
        self._request: TypeAdapter[Any] = TypeAdapter(request[score] if score else request)
        self._required: frozenset[str] = event.__required_keys__
        self._columns: dict[str, TypeAdapter[list[Any]]] = {}
        for field, hint in get_type_hints(event, include_extras=True).items():
            each: Any = hint if field in self._required else hint.__args__[0]
            each = score if each is Score else each
            self._columns[field] = TypeAdapter(Annotated[list[each], FailFast()], config=STRICT)

    def parse(self, body: bytes) -> tuple[dict[str, Any], Columns]:
        """The request's fields other than `events`, and a column for each field that events have.

        A missing weight or propensity is 1, and any other missing value is None.
        """
        if len(body) >= _MIN_BYTES_BY_COLUMN:
            with suppress(ValueError, LookupError, TypeError):
                return self._parse_by_column(body)
        options = parse_json(self._request, body)
        rows = options.pop("events")
        columns = {}
        for field in self._required.union(*rows):
            default = 1.0 if field in _ONE_BY_DEFAULT else None
            columns[field] = [row.get(field, default) for row in rows]
        return options, columns

    def _parse_by_column(self, body: bytes) -> tuple[dict[str, Any], Columns]:
        """The fast path, which raises unless all events are valid and have the same fields.

        It is up to twice as fast. Without it, large requests miss their throughput target.
        """
        request = from_json(body, allow_inf_nan=False, cache_strings="keys")
        rows = request["events"]
        options = self._request.validate_python({**request, "events": rows[:1]})
        [fields] = options.pop("events")
        if len(rows) > MAX_EVENTS or sum(map(len, rows)) != len(fields) * len(rows):
            raise LookupError
        return options, {
            field: self._columns[field].validate_python(list(map(itemgetter(field), rows)))
            for field in fields
        }


def parse_json(schema: TypeAdapter[Parsed], body: bytes) -> Parsed:
    """Validate JSON, or raise a `RequestError` that names the first invalid field."""
    try:
        return schema.validate_json(body)
    except ValidationError as errors:
        raise _as_request_error(errors.errors(include_url=False)[0], body) from None


def _as_request_error(error: ErrorDetails, body: bytes) -> RequestError:
    path = error["loc"]
    if not path:
        return RequestError(422, f"the body must be a JSON object. {error['msg']}")
    field, location, event = path[0], str(path[0])[:100], {}
    if field == "events" and len(path) > 1:
        field = path[2] if len(path) > 2 else ""
        location = f"events[{path[1]}].{str(field)[:100]}".removesuffix(".")
        event = {"event": path[1], **_id_of(from_json(body)["events"][path[1]])}
    expected = DESCRIPTIONS.get(str(field), "an object")
    if error["type"] == "extra_forbidden":
        return RequestError(422, f"{location} is not a known field", **event)
    if error["type"] == "too_long" and path == ("events",):
        return RequestError(413, f"there are too many events: send {expected}")
    found = "missing" if error["type"] == "missing" else reprlib.repr(error["input"])
    return RequestError(422, f"{location} is {found}: it must be {expected}", **event)


def _id_of(event: Any) -> dict[str, Any]:
    """The id of an invalid event, if that field is usable."""
    found = event.get("id") if isinstance(event, dict) else None
    return {"id": found} if type(found) in (str, int) and len(str(found)) <= MAX_ID_LENGTH else {}
