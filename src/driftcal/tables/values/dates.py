"""Parsing dates and times of day in their common written forms."""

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

from driftcal.core.types import Floats
from driftcal.tables.values.cells import Cells, as_floats, as_mask

_STAMP = (
    r"(?is)^(?P<date>.*?)(?:[T ,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?[ \x{202f}]?(?P<half>[AP]M)? ?"
    r"(?P<zone>Z|UTC|GMT|[+-][01]\d(?::?[0-5]\d)?)?)?$"
)
_PLAIN_DATES = ["%Y %m %d", "%Y %m", "%Y %b %d"]
_NAMED_MONTHS = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"]
_DATES_BY_ORDER = {
    "dmy": ["%d %m %Y", "%d %m %y"],
    "mdy": ["%m %d %Y", "%m %d %y"],
    "ymd": ["%y %m %d"],
}
_NOT_A_DATE = "it must be a date, as in 2024-01-31 or 2024-01-31 14:05:00+01:00"


class _DateError(Exception):
    pass


class DateReader:
    """Parses all of a log's dates with one order of day and month, and refuses ambiguous ones.

    Args:
        order: "dmy", "mdy" or "ymd"; or None, to infer the only order that suits every date.
        reread: Reads all the log's dates again, for that inference.
    """

    def __init__(self, order: str | None, reread: Callable[[], Iterable[Cells]]) -> None:
        self._orders = None if order is None else {order}
        self._reread = reread
        self._has_offsets = self._has_bare_times = False

    @property
    def order(self) -> str | None:
        """The order of day, month and year, once it is known."""
        return next(iter(self._orders)) if self._orders and len(self._orders) == 1 else None

    def read(self, cells: Cells) -> Floats:
        """Seconds since 1970, from cells that are not blank."""
        parts = pc.extract_regex(cells.text(), _STAMP)
        hours, minutes, seconds = (_number(parts.field(n)) for n in ("hour", "minute", "second"))
        half = pc.ascii_upper(parts.field("half"))
        is_am, is_pm = as_mask(pc.equal(half, "AM")), as_mask(pc.equal(half, "PM"))
        cells.require(~(is_am | is_pm) | (hours <= 12), _NOT_A_DATE)
        hours = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
        whole = self._midnights(cells, parts.field("date")) + 3600 * hours + 60 * minutes
        return whole - self._offsets(cells, parts.field("zone")) + seconds

    def _offsets(self, cells: Cells, zones: pa.Array) -> Floats:
        """Offsets from UTC in seconds. No zone means UTC, unless other times have an offset."""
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
            try:
                midnights[code] = self._midnight(text)
            except _DateError as error:
                cells.refuse(int((codes == code).argmax()), str(error))
        return midnights[codes]

    def _midnight(self, date: str) -> float:
        readings = _parse_date(date)
        if not readings:
            raise _DateError(_NOT_A_DATE)
        if self._orders is None and len(set(map(readings.get, _DATES_BY_ORDER))) > 1:
            self._orders = self._orders_that_fit()
        orders = sorted(self._orders or _DATES_BY_ORDER)
        meanings = {readings[order] for order in orders if order in readings}
        if not meanings:
            raise _DateError(f"the log's dates are in the order {' or '.join(orders)}")
        if len(meanings) > 1:
            flags = " or ".join(f"--date-order {order}" for order in orders)
            raise _DateError(f"no date in the log determines the order of its parts; pass {flags}")
        return meanings.pop()

    def _orders_that_fit(self) -> set[str]:
        orders = set(_DATES_BY_ORDER)
        for cells in self._reread():
            for text in pc.extract_regex(cells.text(), _STAMP).field("date").unique().to_pylist():
                orders = orders & _parse_date(text).keys() or orders
                if len(orders) == 1:
                    return orders
        return orders


@lru_cache(maxsize=2**16)
def _parse_date(date: str) -> dict[str, float]:
    """The date's midnight in seconds, for each order of its parts in which it is valid."""
    words = " ".join(re.split(r"[\s,./-]+", date))
    readings = {}
    for order, patterns in _DATES_BY_ORDER.items():
        for pattern in itertools.chain(_PLAIN_DATES, _NAMED_MONTHS, patterns):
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
