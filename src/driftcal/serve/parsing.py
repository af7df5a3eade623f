"""JSON checked against the schemas, and the refusals that name what does not fit."""

import reprlib
from contextlib import suppress
from operator import itemgetter
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import FailFast, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, from_json

from driftcal.live.ids import MAX_ID_LENGTH
from driftcal.serve.limits import MAX_EVENTS, Refusal
from driftcal.serve.schemas import ADVICE, EXACT

Parsed = TypeVar("Parsed")
Columns = dict[str, Any]

_ONE_BY_DEFAULT = {"sample_weight", "sampling_weight", "propensity"}
_FEWEST_BYTES = 512  # For a smaller request, checking by column saves nothing.


class Batch:
    """Reads one kind of request, given its schema, that of its events, and their kind of score."""

    def __init__(self, request: Any, event: Any, score: Any = None) -> None:
        self._whole: TypeAdapter[Any] = TypeAdapter(request[score] if score else request)
        self._required: frozenset[str] = event.__required_keys__
        self._columns: dict[str, TypeAdapter[list[Any]]] = {}
        for field, hint in get_type_hints(event, include_extras=True).items():
            each: Any = hint if field in self._required else hint.__args__[0]
            each = each[score] if getattr(each, "__parameters__", ()) else each
            self._columns[field] = TypeAdapter(Annotated[list[each], FailFast()], config=EXACT)

    def read(self, body: bytes) -> tuple[dict[str, Any], Columns]:
        """The request's fields other than `events`, and a column for each field that events have.

        Where an event lacks one, a weight or a propensity is 1, and the rest is None.
        """
        if len(body) >= _FEWEST_BYTES:
            with suppress(ValueError, LookupError, TypeError):
                return self._read_by_column(body)
        options = parse(self._whole, body)
        rows = options.pop("events")
        columns = {}
        for field in self._required.union(*rows):
            default = 1.0 if field in _ONE_BY_DEFAULT else None
            columns[field] = [row.get(field, default) for row in rows]
        return options, columns

    def _read_by_column(self, body: bytes) -> tuple[dict[str, Any], Columns]:
        """Raises unless all events are sound and have like fields.

        It is up to twice as quick. Without it, large requests miss their throughput target.
        """
        request = from_json(body, allow_inf_nan=False, cache_strings="keys")
        rows = request["events"]
        options = self._whole.validate_python({**request, "events": rows[:1]})
        [fields] = options.pop("events")
        if len(rows) > MAX_EVENTS or sum(map(len, rows)) != len(fields) * len(rows):
            raise LookupError
        return options, {
            field: self._columns[field].validate_python(list(map(itemgetter(field), rows)))
            for field in fields
        }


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
