"""Formats findings for the report, the service's pages and the command line."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from driftcal.evaluate.record import ReplayRecord
from driftcal.live import Finding
from driftcal.report import words

SUBJECTS = {"scores": "raw scores", "forecasts": "calibrated forecasts", "feed": "feed"}

_DAYS_FOR_DATES = 120  # In a longer log, the time of day means little.

Clock = Callable[[float], str]


class Entry(NamedTuple):
    """A finding, formatted as an item of a list."""

    about: str
    subject: str
    text: str
    when: str
    size: str
    advice: str  # Empty once it has ended.
    where: Mapping[str, str]


def entry_of(finding: Finding, clock: Clock = words.moment) -> Entry:
    """A finding, given how to write its times."""
    sizes, (_, low, high) = [], finding.ratio
    if finding.observed is not None and finding.expected is not None:
        excess = finding.observed - finding.expected
        sizes.append(f"{abs(excess):,.0f} {'more' if excess > 0 else 'fewer'} than expected")
        if finding.cost:
            sizes.append(f"or {words.count(abs(finding.cost))} at the cost of a false negative")
        sizes += [f"95% interval {words.error_span(finding.ratio)}"] * math.isfinite(high - low)
    return Entry(
        finding.about,
        SUBJECTS[finding.about],
        words.shortened(finding.text, 400),
        when_of(finding, clock),
        ", ".join(sizes),
        words.shortened(finding.advice, 600) if finding.until is None else "",
        finding.where,
    )


def shown_findings(record: ReplayRecord) -> list[Finding]:
    """The findings to show. If the log itself is suspect, only those about the feed."""
    return [each for each in record.findings if each.about == "feed" or not record.caveats]


def when_of(finding: Finding, clock: Clock) -> str:
    """As in "since 2024-03-01 06:00 UTC"."""
    since = "the start" if finding.from_start else clock(finding.since)
    if finding.until is None:
        return f"{'from' if finding.from_start else 'since'} {since}"
    return f"from {since.removesuffix(' UTC')} to {clock(finding.until)}"


def place_of(where: Mapping[str, str]) -> str:
    """As in "country FR, model v2". Empty for all rows."""
    return ", ".join(
        f"{words.shortened(column, 40)} {words.shortened(value, 40)}".rstrip()
        for column, value in where.items()
    )


def clock_of(record: ReplayRecord) -> Clock:
    """How to write the times of a replay's findings."""
    if record.timeline.times is None:
        return lambda row: f"row {row:,.0f}"
    if record.timeline.times.dtype.kind == "M":
        is_long = np.ptp(record.timeline.times) > np.timedelta64(_DAYS_FOR_DATES, "D")
        return (lambda time: words.moment(time)[:10]) if is_long else words.moment
    return lambda time: f"time {time:.10g}"
