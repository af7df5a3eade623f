"""Parsing and checking the as-of time, at which a replay or an update stops."""

import math
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from driftcal.evaluate.replaying.plan import unit_advice
from driftcal.live.times import MAX_SECONDS, SECOND, as_instant
from driftcal.tables.messages import format_time, warn

_CLOCK_SKEW = 86_400
MAX_GAP = 2 * 86_400  # Between the last row and the as-of time, even for a quiet table.
_EARLIEST_EPOCH = 1e8  # A smaller number, such as 20250301, is not a date in seconds.


def parse_time(as_of: Any, flag: str = "--as-of") -> float:
    """Seconds from a datetime, a number, or either as text. None gives infinity."""
    if as_of is None:
        return math.inf
    if isinstance(as_of, str):
        with suppress(ValueError):
            as_of = float(as_of)
    if isinstance(as_of, int | float) and math.isfinite(as_of):
        return float(as_of)
    try:
        moment = datetime.fromisoformat(as_of.strip()) if isinstance(as_of, str) else as_of
        return as_instant(moment, "as_of") / SECOND
    except ValueError:
        raise ValueError(
            f"{flag} is {as_of!r}: write it like 2025-03-01 or 2025-03-01T06:00+01:00"
        ) from None


def check_as_of(as_of: float, latest: float, has_dates: bool) -> None:
    """Refuse an as-of time that is clearly a mistake, since closed windows cannot be reopened."""
    if has_dates and as_of < _EARLIEST_EPOCH and as_of % 86_400:
        raise ValueError(
            f"--as-of {as_of:.0f} is a number, but the times are dates: write 2025-03-01"
        )
    if max(time.time(), latest) + _CLOCK_SKEW < as_of < math.inf:
        raise ValueError(f"--as-of {format_time(as_of, has_dates)} is in the future")


def check_time_unit(as_of: float, latest: float, has_dates: bool) -> None:
    """Refuse times in milliseconds, which an as-of time in seconds would hide as future rows."""
    if not has_dates and _EARLIEST_EPOCH < as_of < MAX_SECONDS and latest > 10 * MAX_SECONDS:
        raise ValueError(f"the times run up to {latest:.0f}: they must be {unit_advice(latest)}")


def warn_if_in_the_future(latest: float) -> None:
    """Warn of a future date, since one mistyped year closes every earlier window."""
    if time.time() + _CLOCK_SKEW < latest:
        warn(
            f"the log ends in the future, at {format_time(latest)}, so every window before that "
            "counts as closed. To hide such rows, pass --as-of"
        )


def limit_as_of(as_of: float, latest: float, has_dates: bool) -> float:
    """Stop at the last row if `as_of` is long after it, or rows still to land would be lost."""
    if not -math.inf < latest < as_of - MAX_GAP:
        return as_of
    warn(
        f"--as-of {format_time(as_of, has_dates)} is days after the last row, so the update stops "
        f"at {format_time(latest, has_dates)}: check the date, and whether files are missing"
    )
    return latest


def warn_if_long_after_last_row(as_of: float, latest: float, has_dates: bool) -> None:
    """Warn that a state saved as of such a time cannot learn the rows in between."""
    if latest < as_of - MAX_GAP:
        warn(
            f"--as-of is days after the last row, at {format_time(latest, has_dates)}: updates of "
            "this state may lose the rows between. If any are to come, give an earlier --as-of"
        )
