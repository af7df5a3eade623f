"""Reading times: numbers, timestamps, or dates as people write them."""

import itertools
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from driftcal.cli.files.cells import Cells, as_floats, as_mask
from driftcal.core.types import Floats
from driftcal.evaluate.replay_log import EpochWatch

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NUMERAL = re.compile(r"[+\-\u2212]?(\d*[.,]?\d+|\d{1,3}([,.\s]\d{3})+([.,]\d+)?)([eE][+-]?\d+)?")
_STAMP = (
    r"(?is)^(?P<date>.*?)(?:[T ,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?[ \x{202f}]?(?P<half>[AP]M)? ?"
    r"(?P<zone>Z|UTC|GMT|[+-][01]\d(?::?[0-5]\d)?)?)?$"
)
_PLAIN_DATES = [
    "%Y %m %d",
    "%Y %m",
    "%Y %b %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
]
_DATES_BY_ORDER = {
    "dmy": ["%d %m %Y", "%d %m %y"],
    "mdy": ["%m %d %Y", "%m %d %y"],
    "ymd": ["%y %m %d"],
}
_NOT_A_DATE = "it must be a date, as in 2024-01-31 or 2024-01-31 14:05:00+01:00"


class TimeReader:
    """Turns a log's time columns into seconds, with NaN for a blank. They must all be of one kind.

    Args:
        date_order: "dmy", "mdy" or "ymd"; or None, to accept whichever alone suits every date.
        reread: Gives all the time cells afresh, to settle that order.
    """

    def __init__(self, date_order: str | None, reread: Callable[[], Iterable[Cells]]) -> None:
        self.has_dates: bool | None = None
        self._orders = None if date_order is None else {date_order}
        self._reread = reread
        self._epochs = EpochWatch()
        self._has_offsets = self._has_bare_times = False

    def read(self, cells: Cells, decimal_mark: str) -> Floats:
        """Seconds since 1970 for dates, and numbers as they are."""
        is_given, seconds = ~cells.blanks(), np.full(len(cells.values), np.nan)
        if not is_given.any():
            return seconds
        cells, kind = cells.where(is_given), cells.values.type
        is_timestamp = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        is_date = is_timestamp or not (
            cells.is_numeric
            or _NUMERAL.fullmatch(cells.where(cells.rows == cells.rows[0]).text()[0].as_py())
        )
        if self.has_dates is None:
            self.has_dates = is_date
        if is_date != self.has_dates:
            earlier = "dates" if self.has_dates else "plain numbers"
            cells.refuse(0, f"the log's other times are {earlier}")
        if is_timestamp:
            stamps = cells.values.cast(
                pa.timestamp(getattr(kind, "unit", "ms"), getattr(kind, "tz", None))
            )
            seconds[is_given] = as_floats(stamps.cast(pa.int64())) / _PER_SECOND[stamps.type.unit]
        else:
            seconds[is_given] = (
                self._stamps(cells) if is_date else self._numbers(cells, decimal_mark)
            )
        return seconds

    def _numbers(self, cells: Cells, decimal_mark: str) -> Floats:
        numbers = cells.numbers(decimal_mark, "it must be a number, like the times before it")
        cells.require(~np.isinf(numbers), "a time must be finite")
        cells.require(self._epochs.fits(numbers), EpochWatch.ADVICE)
        return numbers

    def _stamps(self, cells: Cells) -> Floats:
        parts = pc.extract_regex(cells.text(), _STAMP)
        hours, minutes, seconds = (_number(parts.field(n)) for n in ("hour", "minute", "second"))
        half = pc.ascii_upper(parts.field("half"))
        is_am, is_pm = as_mask(pc.equal(half, "AM")), as_mask(pc.equal(half, "PM"))
        cells.require(~(is_am | is_pm) | (hours <= 12), _NOT_A_DATE)
        hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
        whole = self._midnights(cells, parts.field("date")) + 3600 * hours + 60 * minutes
        return whole - self._offsets(cells, parts.field("zone")) + seconds

    def _offsets(self, cells: Cells, zones: pa.Array) -> Floats:
        """A time with no zone is UTC, which is only safe while no other is known to be local."""
        texts, codes = replace(cells, values=zones).distinct()
        offsets = np.array([_offset(text) for text in texts])[codes]
        is_bare = np.array([not text for text in texts])[codes]
        has_offsets = self._has_offsets | np.logical_or.accumulate(offsets != 0)
        has_bare_times = self._has_bare_times | np.logical_or.accumulate(is_bare)
        cells.require(
            ~(has_offsets & has_bare_times),
            "some times have an offset from UTC and some have none; give all of them one, or none",
        )
        self._has_offsets, self._has_bare_times = has_offsets[-1], has_bare_times[-1]
        return offsets

    def _midnights(self, cells: Cells, dates: pa.Array) -> Floats:
        texts, codes = replace(cells, values=dates).distinct()
        midnights = np.empty(len(texts))
        for code, text in enumerate(texts):
            readings = _readings(text)
            if (
                self._orders is None
                and readings
                and len(set(map(readings.get, _DATES_BY_ORDER))) > 1
            ):
                self._orders = self._orders_that_fit()
            orders = sorted(self._orders or _DATES_BY_ORDER)
            meanings = {readings[order] for order in orders if order in readings}
            if len(meanings) != 1:
                advice = _NOT_A_DATE
                if meanings:
                    choices = " or ".join(f"--date-order {order}" for order in orders)
                    advice = (
                        f"no date in the file settles the order of day and month; pass {choices}"
                    )
                elif readings:
                    advice = (
                        f"it is no date in the order {' or '.join(orders)}, which the others have"
                    )
                cells.refuse(int((codes == code).argmax()), advice)
            midnights[code] = meanings.pop()
        return midnights[codes]

    def _orders_that_fit(self) -> set[str]:
        orders = set(_DATES_BY_ORDER)
        for cells in self._reread():
            for text in pc.extract_regex(cells.text(), _STAMP).field("date").unique().to_pylist():
                orders = orders & _readings(text).keys() or orders
                if len(orders) == 1:
                    return orders
        return orders


@lru_cache(maxsize=2**16)
def _readings(date: str) -> dict[str, float]:
    """The midnight that a date stands for, in each order in which it is one."""
    words = " ".join(re.split(r"[\s,./-]+", date))
    readings = {}
    for order, patterns in _DATES_BY_ORDER.items():
        for pattern in itertools.chain(_PLAIN_DATES, patterns):
            with suppress(ValueError):
                readings[order] = datetime.strptime(words, pattern).replace(tzinfo=UTC).timestamp()
                break
    return readings


def _number(digits: pa.Array) -> Floats:
    return as_floats(pc.binary_join_element_wise("0", pc.replace_substring(digits, ",", "."), ""))


def _offset(zone: str) -> int:
    if not zone.startswith(("+", "-")):
        return 0
    seconds = int(zone[1:3]) * 3600 + int(zone[3:].lstrip(":") or 0) * 60
    return -seconds if zone[0] == "-" else seconds
