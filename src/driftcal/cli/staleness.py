"""Telling which rows come so long after a state that its passing effects no longer hold."""

import warnings

import numpy as np

from driftcal.core.types import Floats
from driftcal.tables.moments import describe
from driftcal.tables.reading import Reader
from driftcal.tables.values.cells import Cells

FRESH_FOR = 2 * 86_400


class TimedReader(Reader):
    """A forecast needs no time, so a row whose time is blank or unreadable still gets one."""

    n_untimed = 0

    def _forecast_times(self, cells: Cells) -> Floats:
        try:
            times = self._times(cells)
        except ValueError:
            times = np.full(cells.rows.size, np.nan)
        self.n_untimed += int(np.isnan(times).sum())
        return times


def warn_if_stale(
    state: object, until: float, n_stale: int, n_untimed: int, has_lasting_map: bool
) -> None:
    """Say what was done about it."""
    end = f"{state}, which has learned nothing since {describe(until, True)}"
    if n_stale:
        cure = (
            "They get its lasting map, which leaves out passing effects. Update it first"
            if has_lasting_map
            else "Its correction may have been a passing one. Replay a newer log"
        )
        warnings.warn(f"rows over two days later than {end}: {n_stale:,}. {cure}", stacklevel=1)
    if n_untimed:
        warnings.warn(
            f"rows with no readable time, which may be too late for {end}: {n_untimed:,}",
            stacklevel=1,
        )
