"""Converting a caller's arguments to JSON events, and rejecting what a server would reject."""

import math
import re
import threading
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from time import time as wall_clock
from typing import Any

import numpy as np

from driftcal.client.buffer import Event
from driftcal.core import checks
from driftcal.core.context import MISSING_NUMBER, Kind, is_missing, read_context, read_row
from driftcal.core.names import as_names

_MAX_ID_LENGTH = 1024
_MAX_SECONDS = 1e10
_DURATION = re.compile(r"[0-9]+(\.[0-9]+)?[smhd]")


def is_scalar(value: Any) -> bool:
    """Whether an argument is a single value, and not one for each row."""
    return isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def as_events(ids: Any) -> list[Event]:
    """An event for each id."""
    if is_scalar(ids):
        return [{"id": as_id(ids)}]
    return [{"id": as_id(each)} for each in _as_list(ids)]


def add(events: list[Event], field: str, values: Any, convert: Callable[[Any, str], Any]) -> None:
    """Set a field of the events from a scalar or a column, unless that is None."""
    if values is None:
        return
    if is_scalar(values):
        column = [convert(values, field)] * len(events)
    else:
        rows = enumerate(_as_list(values))
        column = [convert(each, f"{field}[{row}]") for row, each in rows]
    add_rows(events, field, column)


def add_rows(events: list[Event], field: str, column: list[Any]) -> None:
    """Set a field of the events from a list of converted values."""
    if len(column) != len(events):
        raise ValueError(f"{field} has {len(column)} values for {len(events)} ids")
    for event, value in zip(events, column, strict=True):
        event[field] = value


def add_times(events: list[Event], times: Any) -> None:
    """Set the events' times, which by default are now."""
    if times is None:
        now = wall_clock()
        for event in events:
            event["time"] = now
    else:
        add(events, "time", times, as_time)


def add_names(events: list[Event], field: str, given: Any) -> None:
    """Set the events' segment or model version."""
    if given is not None:
        add_rows(events, field, _broadcast(as_names(given, field, len(events)), len(events)))


def add_context(events: list[Event], context: Any, kinds: Mapping[str, Kind]) -> None:
    """Set the events' context, with each value converted as the map converted it."""
    if len(events) == 1 and (row := read_row(context, kinds)).keys() <= kinds.keys():
        events[0]["context"] = {n: None if v == MISSING_NUMBER else v for n, v in row.items()}
        return
    columns = {}
    for name, read in read_context(context, len(events), kinds).items():
        values: list[Any]
        if isinstance(read, np.ndarray):
            values = [None if value == MISSING_NUMBER else value for value in read.tolist()]
        elif name not in kinds and not is_scalar(context[name]):
            values = list(map(_keep_integer, context[name], read))
        else:
            values = read
        columns[name] = _broadcast(values, len(events))
    if columns:
        rows = zip(*columns.values(), strict=True)
        add_rows(events, "context", [dict(zip(columns, row, strict=True)) for row in rows])


def _keep_integer(value: Any, label: str | int) -> str | int | None:
    """In a column that the map lacks, keep integers and gaps: the server may know it is numeric."""
    if isinstance(value, (int, np.integer)) and re.fullmatch(r"-?[0-9]{1,18}", str(label)):
        return int(label)
    return None if is_missing(value) else label


def without_fractions(context: Any, kinds: Mapping[str, Kind]) -> tuple[Any, list[str]]:
    """The context with fractions in categorical columns made missing, and those columns' names."""
    if not isinstance(context, Mapping) and not hasattr(context, "columns"):
        return context, []
    names = context if isinstance(context, Mapping) else context.columns
    columns, changed = {name: context[name] for name in names}, []
    for name, given in columns.items():
        if kinds.get(name) == "category":
            values = [given] if is_scalar(given) else _as_list(given)
            if any(map(_is_fraction, values)):
                values = [None if _is_fraction(value) else value for value in values]
                columns[name] = values[0] if is_scalar(given) else values
                changed.append(name)
    return columns, changed


def _is_fraction(value: Any) -> bool:
    number = _unboxed(value)
    return (
        isinstance(number, (float, Decimal)) and not is_missing(number) and float(number) % 1 != 0
    )


def _broadcast(values: list[Any], rows: int) -> list[Any]:
    return values if len(values) == rows else values * rows


def as_id(value: Any) -> str | int:
    """Text or a 64-bit integer."""
    if isinstance(value, str):
        if not 0 < len(value) <= _MAX_ID_LENGTH:
            raise ValueError(
                f"an id has {len(value):,} characters: 1 to {_MAX_ID_LENGTH:,} will do"
            )
        if not value.isascii():
            value.encode()  # JSON cannot carry a lone surrogate.
        return value
    value = _unboxed(value)
    if isinstance(value, bool) or not isinstance(value, int) or not -(2**63) <= value < 2**64:
        raise TypeError(f"an id is {value!r}: it must be a string or a 64-bit integer")
    return value


def as_time(value: Any, name: str) -> float:
    """Seconds since 1970. A time with no zone is UTC."""
    seconds = value.astype("datetime64[us]").item() if isinstance(value, np.datetime64) else value
    if isinstance(seconds, date) and seconds == seconds:  # pandas' NaT is not equal to itself.
        moment = seconds if isinstance(seconds, datetime) else datetime.combine(seconds, time())
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    advice = "a datetime or seconds since 1970; milliseconds must be divided by 1,000"
    return _as_number(seconds, name, -_MAX_SECONDS, _MAX_SECONDS, advice)


def as_window(value: Any, name: str) -> float | str | None:
    """Seconds, or text such as "3d". A missing one is the stream's."""
    if is_missing(value) or value != value:
        return None
    if isinstance(value, str) and _DURATION.fullmatch(value):
        return value
    if isinstance(value, np.timedelta64):
        value = value / np.timedelta64(1, "s")
    elif isinstance(value, timedelta):
        value = value.total_seconds()
    return _as_number(value, name, 0, _MAX_SECONDS, 'a timedelta, seconds, or text such as "3d"')


def as_timeout(value: Any) -> float | None:
    """A timeout in seconds that a lock accepts, or None for no limit."""
    if value is None:
        return None
    seconds = _as_number(value, "timeout", -math.inf, math.inf, "seconds, or None for no limit")
    return min(seconds, threading.TIMEOUT_MAX)


def as_sample_weight(value: Any, name: str) -> float:
    """The number of identical rows that a row counts as."""
    return _as_number(value, name, 0, checks.MAX_WEIGHT, f"from 0 to {checks.MAX_WEIGHT:g}")


def as_sampling_weight(value: Any, name: str) -> float:
    """The inverse of the probability that a row was sampled."""
    advice = "1 over the probability that the row was sampled, so at least 1"
    return _as_number(value, name, 1, checks.MAX_WEIGHT, advice)


def as_probability(value: Any, name: str) -> float:
    """A probability."""
    return _as_number(value, name, 0, 1, "a number from 0 to 1")


def as_flag(value: Any, name: str) -> bool:
    """True or False."""
    if _unboxed(value) not in (0, 1):
        raise ValueError(f"{name} is {value!r}: it must be True or False")
    return bool(value)


def as_json(value: Any) -> Any:
    """Nested containers and NumPy values as ones that `json.dumps` accepts."""
    if isinstance(value, Mapping):
        return {key: as_json(each) for key, each in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return list(map(as_json, value)) if isinstance(value, list | tuple | set | frozenset) else value


def _as_number(value: Any, name: str, low: float, high: float, advice: str) -> float:
    number = _unboxed(value)
    if isinstance(number, bool) or not isinstance(number, (int, float)):
        raise TypeError(f"{name} is {value!r}: it must be {advice}")
    if not low <= number <= high:
        raise ValueError(f"{name} is {value!r}: it must be {advice}")
    return float(number)


def _unboxed(value: Any) -> Any:
    return value.item() if isinstance(value, (np.generic, np.ndarray)) else value


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, (list, tuple, range)):  # NumPy would turn [1, "a"] into ["1", "a"].
        return list(values)
    array = np.asarray(values)
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"an argument has shape {array.shape}, not one value a row")
    return list(array.reshape(-1)) if array.dtype.kind in "Mm" else array.reshape(-1).tolist()
