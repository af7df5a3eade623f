"""Parses times and durations. Internally both are whole microseconds, so boundaries are exact."""

import math
import re
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from driftcal.core import checks
from driftcal.core.context import is_missing
from driftcal.core.types import Ints

SECOND = 1_000_000
HOUR, DAY, WEEK = 3600 * SECOND, 86_400 * SECOND, 604_800 * SECOND
MAX_SECONDS = 1e10
"""The year 2286. Milliseconds since the epoch passed this number in 1970."""

MICROSECOND = timedelta(microseconds=1)
Duration = timedelta | np.timedelta64 | float | str

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NUMBERS = (float, int, np.floating, np.integer)
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_ADVICE = (
    "a time must be a datetime or seconds since 1970, within the years 1654 to 2285; "
    "milliseconds must be divided by 1,000"
)


class Times(NamedTuple):
    """The times of one call."""

    each: Ints
    earliest: int
    latest: int


def as_duration(window: Duration) -> timedelta:
    """A window given as a timedelta, in seconds, or as text.

    >>> as_duration("1.5h") == as_duration(5400) == timedelta(minutes=90)
    True
    """
    if isinstance(window, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", window)
        if not match:
            raise ValueError(f"window is {window!r}: write it like 90s, 15m, 72h or 400d")
        window = float(match[1]) * _UNITS[match[2]]
    elif isinstance(window, timedelta):
        window = window.total_seconds()
    elif isinstance(window, np.timedelta64):
        window = float(window / np.timedelta64(1, "s"))
    return timedelta(seconds=checks.check_real(window, "window in seconds", 0.001, MAX_SECONDS))


def as_windows(window: Any, rows: int, longest: int) -> Ints:
    """One window for the call or for each row, up to `longest`, which a missing one becomes."""
    if window is None:
        return np.array([longest])
    given = np.asarray(window, dtype=object if isinstance(window, (list, tuple)) else None)
    if given.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"window has shape {given.shape}: give one, or one for each of {rows}")
    if given.dtype.kind in "iufm":
        seconds = given / np.timedelta64(1, "s") if given.dtype.kind == "m" else given
    else:
        each = [math.nan if is_missing(w) else as_duration(w).total_seconds() for w in given.flat]
        seconds = np.reshape(each, given.shape)
    windows = np.rint(np.where(np.isnan(seconds), longest, seconds.astype(float) * SECOND))
    fits = (windows >= 0) & (windows <= longest)
    if not fits.all():
        advice = f"in seconds, it must be from 0 to the stream's window, {longest / SECOND:g}"
        checks.refuse("window", np.asarray(seconds), int(fits.argmin()), advice)
    return np.maximum(windows, 1).astype(np.int64).reshape(-1)


def in_seconds(instant: int | None) -> float | None:
    """An instant as seconds since 1970."""
    return None if instant is None else instant / SECOND


def as_instant(time: Any, name: str = "time") -> int:
    """One time. A time with no zone is UTC."""
    instant = math.inf
    if isinstance(time, _NUMBERS) and not isinstance(time, bool):
        if -MAX_SECONDS < time < MAX_SECONDS:
            whole = math.floor(time)
            return whole * SECOND + round((float(time) - whole) * SECOND)
    elif isinstance(time, np.datetime64):
        instant = as_instant(time.astype("datetime64[us]").item() or math.nan, name)
    elif not isinstance(time, date):
        raise TypeError(f"{name} is {time!r}: {_ADVICE}")
    elif time == time:  # pandas' NaT is a datetime that is not equal to itself.
        moment = time if isinstance(time, datetime) else datetime.combine(time, _EPOCH.time())
        aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
        instant = (aware - _EPOCH) // MICROSECOND
    if not abs(instant) < MAX_SECONDS * SECOND:
        raise ValueError(f"{name} is {time!r}: {_ADVICE}")
    return int(instant)


def as_instants(time: Any, rows: int) -> Times:
    """A time for each row, from one for the call or one for each row."""
    if isinstance(time, (float, int, date)) or np.ndim(time) == 0:
        instant = as_instant(time[()] if isinstance(time, np.ndarray) else time)
        return Times(np.array([instant]).repeat(rows), instant, instant)
    times = np.asarray(time)
    if times.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"time has shape {times.shape}: give one time, or one for each of {rows}")
    instants = _convert(times.reshape(-1))
    earliest, latest = (instants.min(), instants.max()) if rows else (0, 0)
    return Times(instants, int(earliest), int(latest))


def _convert(times: np.ndarray[Any, Any]) -> Ints:
    if times.dtype.kind not in "Miuf":
        return np.array([as_instant(t, f"time[{row}]") for row, t in enumerate(times)], np.int64)
    is_datetime = times.dtype.kind == "M"
    # NaT becomes the lowest integer, and so is out of range.
    seconds = (times.astype("datetime64[s]").view(np.int64) if is_datetime else times).astype(float)
    within = np.abs(seconds) < MAX_SECONDS
    if not within.all():
        checks.refuse("time", times, int(within.argmin()), _ADVICE)
    if is_datetime:
        return times.astype("datetime64[us]").view(np.int64)
    whole = np.floor(seconds)
    instants: Ints = whole.astype(np.int64) * SECOND
    instants += np.rint((seconds - whole) * SECOND).astype(np.int64)
    return instants
