"""Formatting values for errors and warnings."""

import reprlib
import warnings
from datetime import UTC, datetime

_YEAR_10000 = 253_402_300_799
_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def warn(message: str) -> None:
    """Warn about the data. No line of the caller's code is at fault, so none is named."""
    warnings.warn(message, stacklevel=1)


def quoted(value: object) -> str:
    """A user's value for a message: shortened, and with control characters escaped."""
    return _SHORT.repr(value)


def format_time(seconds: float, has_dates: bool = True) -> str:
    """A time as a UTC date, or as a number if the log's times are plain numbers."""
    if not has_dates or seconds > _YEAR_10000:
        return f"{seconds:.15g}"
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
