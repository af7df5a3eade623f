"""Validates a `where` argument, and finds the forecasts that match it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MODEL, bins_of
from driftcal.core.names import name_of
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, VERSION
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.monitor.finding import CLASS
from driftcal.live.monitor.history import OF_WHOLE, History
from driftcal.live.monitor.subgroups import Subgroups


class Selection(NamedTuple):
    """A checked `where`."""

    where: dict[str, str]  # As a finding would give it, without the class.
    k: int | None
    serial: int | None
    codes: dict[int, tuple[int, Floats | None]]  # By column: a code, and a number's edges.
    cell: int
    series: int  # Of the history, if above 0.

    def holds(
        self, serials: Ints, is_shadow: NDArray[np.bool_], context: Floats
    ) -> NDArray[np.bool_]:
        """Which of some rows are chosen. A shadow counts only for its own version."""
        is_own = ~is_shadow if self.serial is None else serials == self.serial
        for column, (code, edges) in self.codes.items():
            values = context[:, column]
            is_own &= (values if edges is None else bins_of(values, edges)) == code
            is_own &= values != NOT_GIVEN
        return is_own


def select(where: Any, subgroups: Subgroups, history: History) -> Selection:
    """Check a `where`, and look up its values."""
    if not isinstance(where, Mapping | None):
        raise TypeError(f'where is {where!r}: it must be a dict such as {{"model": "v2"}}')
    k, serial, names, codes, axes = None, None, {}, {}, {}
    cells, columns = subgroups.cells, list(subgroups.vocabulary.kinds)
    for column, value in (where or {}).items():
        is_amount = subgroups.vocabulary.kinds.get(column) == "number" and isinstance(value, float)
        name = repr(float(value)) if is_amount else name_of(value, f"where[{column!r}]")
        if column == CLASS and subgroups.columns > 1:
            k = _position(name, list(map(str, range(subgroups.columns))), column)
        elif column == MODEL:
            versions = subgroups.versions.by_name
            serial = list(versions.values())[_position(name, list(versions), column)].serial
            names[MODEL], axes[VERSION] = name, serial
        elif column in columns:
            axis, code = _code_of(column, name, subgroups)
            edges = cells.edges_of(axis) if cells.axes["n_bins"][axis] else None
            codes[columns.index(column)], axes[axis] = (code, edges), code
            names[column] = subgroups.name_of(column, axis, code)
        else:
            known = [MODEL, *[CLASS] * (subgroups.columns > 1), *columns]
            raise ValueError(f"where names {column!r}: this stream has only {', '.join(known)}")
    if not codes:
        series = OF_WHOLE if serial is None else history.of_version.get(serial, 0)
        return Selection(names, k, serial, codes, NO_CELL, series)
    cell = cells.cell_with(axes)
    return Selection(names, k, serial, codes, cell, int(history.of_cell[cell]))


def _position(name: str, names: list[Any], column: str) -> int:
    if name not in names:
        some = ", ".join(repr(each) for each in names[:20] if each is not None) or "none yet"
        raise ValueError(
            f"{column} has no value {name!r}: it has {some}{', …' * (len(names) > 20)}"
        )
    return names.index(name)


def _code_of(column: str, name: str, subgroups: Subgroups) -> tuple[int, int]:
    """A value's axis and its code there. A number stands for the range that holds it."""
    cells = subgroups.cells
    axis = int(cells.groups["first"][cells.group_of(column)])
    if column in subgroups.vocabulary.categories:
        return axis, _position(name, subgroups.vocabulary.categories[column].names, column)
    with suppress(ValueError):
        if np.isfinite(number := float(name)):
            return axis, int(bins_of(np.array([number]), cells.edges_of(axis))[0])
    ranges = [(a, code) for a in (axis, axis + 1) for code in range(cells.edges_of(a).size + 2)]
    return ranges[_position(name, [subgroups.name_of(column, *each) for each in ranges], column)]
