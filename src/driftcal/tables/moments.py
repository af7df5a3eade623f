"""The moment up to which a replay or an update sees."""

import math
import time
import warnings
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from driftcal.evaluate.replaying.plan import unit_advice
from driftcal.live.times import MAX_SECONDS, SECOND, as_instant

_CLOCK_SKEW = 86_400
LONGEST_LEAP = 2 * 86_400  # Past the last row. A nightly job on a quiet table moves by less.
_YEAR_10000 = 253_402_300_799
_EARLIEST_EPOCH = 1e8  # Below it, as with 20250301, a number is no date in seconds.


def moment_of(as_of: Any, flag: str = "--as-of") -> float:
    """Seconds, from a datetime, a number or either as text. With none, all is seen."""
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


def check_moment(as_of: float, latest: float, has_dates: bool) -> None:
    """Refuse a moment that is surely a slip, since it would close every window for good."""
    if has_dates and as_of < _EARLIEST_EPOCH and as_of % 86_400:
        raise ValueError(
            f"--as-of {as_of:.0f} is a number, but the times are dates: write 2025-03-01"
        )
    if max(time.time(), latest) + _CLOCK_SKEW < as_of < math.inf:
        raise ValueError(f"--as-of {describe(as_of, has_dates)} is in the future")


def check_unit(as_of: float, latest: float, has_dates: bool) -> None:
    """Refuse times in milliseconds, which a moment in seconds would hide as yet to come."""
    if not has_dates and _EARLIEST_EPOCH < as_of < MAX_SECONDS and latest > 10 * MAX_SECONDS:
        raise ValueError(f"the times run up to {latest:.0f}: they must be {unit_advice(latest)}")


def warn_if_in_the_future(latest: float) -> None:
    """One mistyped year would take a replay's clock with it, and close every window on the way."""
    if time.time() + _CLOCK_SKEW < latest:
        warnings.warn(
            f"the log ends in the future, at {describe(latest, True)}, so every window before that "
            "counts as closed. To hide such rows, pass --as-of",
            stacklevel=1,
        )


def within_the_rows(as_of: float, latest: float, has_dates: bool) -> float:
    """Stop at the last row if `as_of` is far beyond it, or the rows between would come too late."""
    if not -math.inf < latest < as_of - LONGEST_LEAP:
        return as_of
    warnings.warn(
        f"--as-of {describe(as_of, has_dates)} is days after the last row, so the update stops at "
        f"{describe(latest, has_dates)}: check the date, and whether files are missing",
        stacklevel=1,
    )
    return latest


def warn_if_beyond_the_rows(as_of: float, latest: float, has_dates: bool) -> None:
    """A replay may mean to close every window, but its state cannot then take the next nights."""
    if latest < as_of - LONGEST_LEAP:
        warnings.warn(
            f"--as-of is days after the last row, at {describe(latest, has_dates)}: updates of "
            "this state may lose the rows between. If any are to come, give an earlier --as-of",
            stacklevel=1,
        )


def describe(moment: float, has_dates: bool) -> str:
    """A moment as the log would write it."""
    if not has_dates or moment > _YEAR_10000:
        return f"{moment:.15g}"
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
