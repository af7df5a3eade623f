"""Reading times: numbers, timestamps or dates."""

import re

import numpy as np
import pyarrow as pa

from driftcal.core.types import Floats
from driftcal.evaluate.replaying.log import EpochWatch
from driftcal.tables.values.cells import Cells, as_floats
from driftcal.tables.values.dates import DateReader

_PER_SECOND: dict[str, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NUMERAL = re.compile(r"[+\-\u2212]?(\d*[.,]?\d+|\d{1,3}([,.\s]\d{3})+([.,]\d+)?)([eE][+-]?\d+)?")


class TimeReader:
    """Turns a log's time columns into seconds. They must all be dates, or all plain numbers."""

    def __init__(self, dates: DateReader, unit: str) -> None:
        self._per_second = _PER_SECOND[unit]
        self.has_dates: bool | None = None
        self._dates, self._epochs = dates, EpochWatch()

    def read(self, cells: Cells, decimal_mark: str | None) -> Floats:
        """Times in seconds, since 1970 for dates. A blank is NaN."""
        is_given, seconds = ~cells.blanks(), np.full(len(cells.values), np.nan)
        if is_given.any():
            seconds[is_given] = self._read_given(cells.where(is_given), decimal_mark)
        return seconds

    def _read_given(self, cells: Cells, decimal_mark: str | None) -> Floats:
        kind = cells.values.type
        is_stamped = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        is_date = is_stamped or not (
            cells.is_numeric or _NUMERAL.fullmatch(cells.text()[0].as_py())
        )
        if self.has_dates is None:
            self.has_dates = is_date
        if is_date != self.has_dates:
            others = "dates" if self.has_dates else "plain numbers"
            cells.refuse(0, f"the log's other times are {others}")
        if is_stamped:
            stamps = (
                cells.values.cast(pa.timestamp("s")) if pa.types.is_date(kind) else cells.values
            )
            return as_floats(stamps.cast(pa.int64())) / _PER_SECOND[stamps.type.unit]
        if is_date:
            return self._dates.read(cells)
        numbers = cells.numbers(decimal_mark, "it must be a number, like the times before it")
        cells.require(~np.isinf(numbers), "a time must be finite")
        cells.require(self._epochs.fits(numbers), EpochWatch.ADVICE)
        return numbers / self._per_second
