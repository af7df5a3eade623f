"""Formats numbers, intervals, times and names for display."""

import math
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from driftcal.live.monitor.finding import off_by
from driftcal.metrics.intervals import Estimate

NO_FIGURE = "\N{EN DASH}"


class Cell(NamedTuple):
    """A figure in a table, with a note beneath it."""

    text: str
    note: str = ""


def number(value: float, digits: int = 3) -> str:
    """A number to `digits` significant figures, with an exponent only at the extremes."""
    if not math.isfinite(value):
        return NO_FIGURE if math.isnan(value) else "∞" if value > 0 else "\N{MINUS SIGN}∞"
    if abs(value) < 1e-12:  # Rounding error.
        return "0"
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    text = f"{value:,.{max(decimals, 0)}f}" if -16 < decimals < 9 else f"{value:.1e}"
    return text.replace("-", "\N{MINUS SIGN}")


def count(value: float) -> str:
    """A number of rows or events, which weights can make fractional."""
    return f"{value:,.0f}" if value >= 100 or value == round(value) else number(value)


def percent(share: float) -> str:
    """0.041 as 4.1%."""
    return NO_FIGURE if math.isnan(share) else f"{points(share)}%"


def points(share: float) -> str:
    """0.041 as 4.1, for the ends of a percentage's interval."""
    rounded = float(f"{100 * share:.2g}")  # So that 9.99 is 10.0, like its neighbours.
    return number(100 * share, 2) if abs(rounded) < 10 else number(round(100 * share, 1), 3)


def span(estimate: Estimate, style: Callable[[float], str] = number) -> str:
    """An interval, as in "3.2 to 5.0", or nothing if it has no bounds."""
    if not (math.isfinite(estimate.low) and math.isfinite(estimate.high)):
        return ""
    return f"{style(estimate.low)} to {style(estimate.high)}"


def with_span(estimate: Estimate) -> Cell:
    """A figure with its interval beneath it, if it has one."""
    return Cell(number(estimate.value), span(estimate))


def error_span(ratio: Estimate) -> str:
    """The interval of an observed over expected, in the words of `off_by`."""
    if not 0 < ratio.low <= ratio.high < math.inf:
        return ""
    near, far = map(off_by, sorted(ratio[1:], key=lambda end: abs(math.log(end))))
    if near == far:
        return f"close to {far}"
    return f"{near.split()[0] if ratio.low > 1 or ratio.high < 1 else near} to {far}"


def error_cell(ratio: Estimate) -> Cell:
    """An observed over expected as an error. Beneath it is its interval, or that it may be none."""
    if math.isnan(ratio.value):
        return Cell(NO_FIGURE)
    is_sure = ratio.low > 1 or ratio.high < 1
    note = error_span(ratio).partition(" times")[0] if is_sure else "may be chance"
    return Cell("none") if abs(ratio.value - 1) < 0.005 else Cell(off_by(ratio.value), note)


def negated(estimate: Estimate) -> Estimate:
    """The estimate with its sign reversed."""
    return Estimate(-estimate.value, -estimate.high, -estimate.low)


def moment(seconds: float) -> str:
    """Seconds since 1970 as a time, to the minute."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def shortened(name: object, width: int = 100) -> str:
    """A user's text as one printable line, `width` columns at most. CJK characters take two."""
    line = ""
    for character in str(name):
        width -= 2 if unicodedata.east_asian_width(character) in "WF" else 1
        if width < 0:
            return line[:-1] + "…"
        line += character if character.isprintable() else " "
    return line
