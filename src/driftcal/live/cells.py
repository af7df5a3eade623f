"""The cells of context: each value of a column, and each pair of values, that has been seen.

A row falls in one cell of each group. A group is one axis or two, and an axis is the version, a
category, or a number cut into fine or coarse bins at its quantiles.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MISSING_NUMBER, bins_of
from driftcal.core.kernels.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.state.saveable import State
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.index import SALT
from driftcal.live.ledger.vocabulary import MAX_COLUMNS, NOT_GIVEN, Vocabulary
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records, Table

NO_CELL = 0
VERSION = 0
"""The axis of the version."""

MAX_PAIRED_COLUMNS = 8
MAX_PAIRED_VALUES = 1000
MAX_GROUPS = (2 + MAX_PAIRED_COLUMNS) * MAX_COLUMNS
_MAX_NUMBERS = 2**18  # Cells times classes.

_FINE, _COARSE = 16, 4
SAMPLE, FEWEST_TO_CUT = 4096, 32  # Rows from which numbers are cut.
_AT_ONCE = 256  # Rows whose codes stay in the cache.
_BITS = 27  # Of a value's code in a key.

AXIS = np.dtype(
    [
        ("column", "i8"),
        ("n_bins", "i8"),  # 0 for a category.
        ("n_edges", "i8"),  # -1 until a number has been cut.
        ("edges", "f8", _FINE - 1),
    ]
)
GROUP = np.dtype([("first", "i8"), ("second", "i8"), ("is_on", "?"), ("is_fine", "?")])
"""`second` is -1 for a single axis."""

CellsOfRows = NDArray[np.int32]


class Cells(Stored):
    """Numbers the cells. Its owner may keep sums in columns of `table`, and hide some of context.

    Attributes:
        events: How many outcomes each cell has had.
    """

    _arrays = ("axes",)
    _parts = ("group_table", "table")

    def __init__(self, vocabulary: Vocabulary, columns: int, hidden: Collection[str]) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        self._limit = max(_MAX_NUMBERS // columns, 256)
        self.axes: Records = np.array([(-1, 0, 0, 0)], AXIS)
        self.group_table, self.table = Table(0), Table(2)
        self.groups: Records = self.group_table.column("groups", GROUP)
        self.keys: Ints = self.table.column("keys", np.int64)
        self.events: Floats = self.table.column("events", float)
        self.table.end = NO_CELL + 1
        self._reindex(self.table.capacity)

    def add_columns(self) -> None:
        """Give the vocabulary's new columns their axes and groups."""
        for column, kind in list(enumerate(self._vocabulary.kinds.values()))[self.n_columns :]:
            singles, is_shown = self.groups["first"][self.is_single], self._shown()
            earlier = singles[is_shown[self.axes["column"][singles]]].tolist()
            sizes = (_COARSE, _FINE) if kind == "number" else (0,)
            axis, new_axes = len(self.axes), [(column, n, -1 if n else 0, 0) for n in sizes]
            groups = [(axis, -1, True, False), (axis, VERSION, False, False)]
            groups += [(axis + 1, -1, True, True)] * (kind == "number")
            if is_shown[column] and len(earlier) < MAX_PAIRED_COLUMNS:
                groups += [(other, axis, True, False) for other in earlier]
            start = self.group_table.end
            self.group_table.resize(start + len(groups))
            self.axes = np.append(self.axes, np.array(new_axes, AXIS))
            self.groups[start:], self.group_table.end = groups, start + len(groups)

    @property
    def n_columns(self) -> int:
        """How many columns have axes."""
        return int(self.axes["column"][-1]) + 1

    @property
    def is_single(self) -> NDArray[np.bool_]:
        """By group, whether it is the main one of a single column."""
        is_single: NDArray[np.bool_] = (self.groups["second"] < 0) & ~self.groups["is_fine"]
        return is_single

    def cell_with(self, codes: dict[int, int]) -> int:
        """The cell that has these codes on one axis or two, or `NO_CELL`."""
        for g, (first, second, *_) in enumerate(self.groups.tolist()):
            if {first, second} - {-1} == codes.keys():
                key = (g << _BITS | codes[first]) << _BITS | codes.get(second, 0)
                return int(np.append(False, self.keys[1 : self.table.end] == key).argmax())
        return NO_CELL

    def group_of(self, column: str) -> int:
        """The group of one column alone. For a number, that of its coarse bins."""
        axis = (self.axes["column"] == list(self._vocabulary.kinds).index(column)).argmax()
        return int(((self.groups["first"] == axis) & (self.groups["second"] < 0)).argmax())

    def find(
        self, context: Floats, versions: Ints, admit: bool = False, groups: Records | None = None
    ) -> CellsOfRows:
        """Each row's cell in each group, or `NO_CELL`. With `admit`, new cells are made.

        `groups` may be a copy of the groups in which fewer are on.
        """
        groups = self.groups if groups is None else groups
        found = np.zeros((len(context), len(groups)), np.int32)
        n_absent = _find(
            found, self._by_code, self._index, self.keys, self.axes, groups, context, versions, SALT
        )
        if admit and n_absent:
            self._admit(found, groups, context, versions)
        return found

    def _admit(self, found: CellsOfRows, groups: Records, context: Floats, versions: Ints) -> None:
        """Make cells for the rows that found none, while there is room. `review` makes more."""
        table, row = self.table, 0
        while True:
            given = self._index, self.keys, self.axes, groups, context, versions
            is_last = table.capacity >= self._limit
            row, table.end = _admit(found, *given, row, table.end, is_last, SALT)
            if row == len(context):
                return
            wanted = min(2 * table.capacity + len(groups), self._limit)
            self._reindex(wanted)
            table.resize(wanted)

    def of_values(self, column: str) -> CellsOfRows:
        """The cell of each code of a category, or `NO_CELL`."""
        kinds, n = list(self._vocabulary.kinds), len(self._vocabulary.categories[column].names)
        context = np.full((n, len(kinds)), NOT_GIVEN)
        context[:, kinds.index(column)] = np.arange(n)
        return self.find(context, np.zeros(1, np.int64))[:, self.group_of(column)]

    def count(self, cells: CellsOfRows, events: Floats, totals: Floats | None = None) -> None:
        """Add some rows' events to their cells', or to another column of the table."""
        _count(self.events if totals is None else totals, cells, events)

    def parts_of(self, cells: Any) -> tuple[Ints, Ints, Ints]:
        """Each cell's group, and its code on each axis: a value, a bin or a version's serial."""
        keys, mask = self.keys[cells], (1 << _BITS) - 1
        return keys >> 2 * _BITS, keys >> _BITS & mask, keys & mask

    def edges_of(self, axis: int) -> Floats:
        """Where a number is cut. See `bins_of`."""
        edges: Floats = self.axes["edges"][axis, : max(self.axes["n_edges"][axis], 0)]
        return edges

    def review(self, context: Floats, serials: list[int]) -> NDArray[np.bool_]:
        """Bin numeric columns again from some rows, choose the pairs, and drop cells if full.

        Returns which of the cells were kept. `serials` are those of the versions still wanted.
        """
        self.choose_pairs(len(serials))
        group, _, second = self.parts_of(slice(self.table.end))
        wanted = np.isin(group, np.flatnonzero(self.groups["is_on"]))
        wanted &= ~self._holds(VERSION, np.setdiff1d(second, serials))
        for axis in np.flatnonzero(self.axes["n_bins"]).tolist():
            column, n_bins, n_edges, _ = self.axes[axis]
            edges = _recut(context[:, column], n_bins, self.edges_of(axis), n_edges >= 0)
            if edges is not None:
                self.axes["n_edges"][axis] = edges.size
                self.axes["edges"][axis, : edges.size] = edges
                wanted &= ~self._holds(axis, np.arange(n_bins + 1))
        if wanted.sum() > 0.9 * self._limit:
            order = self.events[: self.table.end].argsort(kind="stable")
            wanted[order[: order.size - self._limit * 2 // 3]] = False
        return self._keep(wanted)

    def forget(self, column: int, codes: Ints) -> NDArray[np.bool_]:
        """Drop the cells of some values of a category. Returns which of the cells were kept."""
        axes = np.flatnonzero(self.axes["column"] == column)
        return self._keep(~self._holds(int(axes[0]) if axes.size else len(self.axes), codes))

    def choose_pairs(self, n_versions: int) -> None:
        """Switch on the pairs of axes that have few enough values, and more than one version."""
        categories = self._vocabulary.categories
        sizes = [len(categories.get(name, ())) for name in self._vocabulary.kinds]
        is_small = np.array(
            [n_versions > 1, *(sizes[c] <= MAX_PAIRED_VALUES for c in self.axes["column"][1:])]
        )
        first, second = self.groups["first"], self.groups["second"]
        self.groups["is_on"] = (second < 0) | (is_small[first] & is_small[second])
        is_shown = self._shown()[self.axes["column"]]
        self.groups["is_on"] &= is_shown[first] & ((second < 0) | is_shown[second])

    def _shown(self) -> NDArray[np.bool_]:
        """By column, and then for the version."""
        return np.array([name not in self._hidden for name in self._vocabulary.kinds] + [True])

    def _holds(self, axis: int, codes: Ints) -> NDArray[np.bool_]:
        group, *own = self.parts_of(slice(self.table.end))
        holds = np.zeros(group.size, bool)
        for side, code in zip(("first", "second"), own, strict=True):
            holds |= np.isin(group, np.flatnonzero(self.groups[side] == axis)) & np.isin(
                code, codes
            )
        return holds

    def _keep(self, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        wanted[NO_CELL] = True
        if not wanted.all():
            self.table.keep(wanted)
            self._reindex(self.table.capacity)
        return wanted

    def _reindex(self, capacity: int) -> None:
        self._index = _index_for(self.keys[: self.table.end], capacity)
        # The cells of single axes, as they are found. It is far smaller than the index and keys.
        n_codes = min(capacity, self._vocabulary.max_values + _FINE)
        self._by_code = np.zeros((len(self.axes), n_codes), np.int32)

    def restore(self, state: State) -> None:
        self.axes = state.array("axes", AXIS, (None,))
        super().restore(state)
        self._reindex(self.table.capacity)
        require_between(self.axes["column"][1:], 0, len(self._vocabulary.kinds) - 1, "an axis")
        require_between(self.axes["n_edges"], -1, _FINE - 1, "an axis")
        require_between(
            self.parts_of(slice(1, self.table.end))[0], 0, len(self.groups) - 1, "a cell"
        )
        require_between(self.groups["first"], 0, len(self.axes) - 1, "a group")
        require_between(self.groups["second"], -1, len(self.axes) - 1, "a group")


def _recut(values: Floats, n_bins: int, edges: Floats, is_cut: bool) -> Floats | None:
    """Edges at the quantiles, if they would tell the values apart far better than the present."""
    values = values[np.isfinite(values)]
    if values.size < FEWEST_TO_CUT:
        return None
    distinct, counts = np.unique(values, return_counts=True)
    shares = counts / values.size
    for _ in range(8):  # A common value takes one bin, which leaves the others for the rare ones.
        shares = np.minimum(shares / shares.sum(), 1 / n_bins)
    shares /= shares.sum()
    places = ((shares.cumsum() - shares / 2) * n_bins).astype(int)
    new: Floats = distinct[1:][np.diff(places) > 0]

    def crowding(cuts: Floats) -> float:
        return float((np.bincount(bins_of(distinct, cuts), shares) ** 2).sum())

    return new if not is_cut or crowding(edges) > 1.6 * crowding(new) else None


def _index_for(keys: Ints, capacity: int) -> CellsOfRows:
    """At most a quarter full, since each collision is a branch that cannot be foreseen."""
    index = np.zeros(1 << (4 * capacity - 1).bit_length(), np.int32)
    _enter_all(index, keys, SALT)
    return index


@formula
def _entry_of(index: CellsOfRows, keys: Ints, key: int, salt: int) -> int:
    """The entry that holds a key's cell, or the empty one where it belongs."""
    mixed = np.uint64(key ^ salt) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
    entry = int(np.int64(mixed >> np.uint64(32))) & (index.size - 1)
    while index[entry] != NO_CELL and keys[index[entry]] != key:
        entry = (entry + 1) & (index.size - 1)
    return entry


@loop_kernel
def _enter_all(index: CellsOfRows, keys: Ints, salt: int) -> None:
    for cell in range(NO_CELL + 1, keys.size):
        index[_entry_of(index, keys, keys[cell], salt)] = cell


@with_fixed_types
@loop_kernel
def _count(totals: Floats, cells: CellsOfRows, events: Floats) -> None:
    for row in range(events.size):
        for cell in cells[row]:
            if cell != NO_CELL:
                totals[cell] += events[row]


@formula
def _code_of(axis: np.void, context: Floats, versions: Ints, row: int) -> int:
    """A row's code on an axis, or -1."""
    if axis["column"] < 0:
        return int(versions[min(row, versions.size - 1)] & ((1 << _BITS) - 1))
    value = context[row, axis["column"]]
    if value == NOT_GIVEN or axis["n_edges"] < 0:
        return -1
    if not axis["n_bins"]:
        return int(value)
    code = int(value != MISSING_NUMBER)
    for edge in range(axis["n_edges"]):
        code += value >= axis["edges"][edge]
    return code


@formula
def _key_of(group: int, first: int, second: int) -> int:
    """Negative if either code is."""
    return (group << _BITS | first) << _BITS | second


@with_fixed_types
@kernel
def _find(
    found: CellsOfRows,
    by_code: CellsOfRows,
    index: CellsOfRows,
    keys: Ints,
    axes: Records,
    groups: Records,
    context: Floats,
    versions: Ints,
    salt: int,
) -> int:
    """Returns how many cells are absent. Group by group, so that look-ups overlap."""
    codes = np.zeros((axes.size + 1, min(len(context), _AT_ONCE)), np.int64)  # The last is no axis.
    n_absent = 0
    for start in range(0, len(context), _AT_ONCE):
        n_rows = min(len(context) - start, _AT_ONCE)
        for axis in range(axes.size):
            for i in range(n_rows):
                codes[axis, i] = _code_of(axes[axis], context, versions, start + i)
        for g in range(groups.size):
            first, second = groups[g]["first"], groups[g]["second"]
            n_direct = by_code.shape[1] if second < 0 and first < len(by_code) else 0
            for i in range(n_rows if groups[g]["is_on"] else 0):
                code = codes[first, i]
                cell = by_code[first, code] if 0 <= code < n_direct else NO_CELL
                key = _key_of(g, code, codes[second, i])
                if cell == NO_CELL and key >= 0:
                    cell = index[_entry_of(index, keys, key, salt)]
                    n_absent += cell == NO_CELL
                    if code < n_direct:
                        by_code[first, code] = cell
                found[start + i, g] = cell
    return n_absent


@with_fixed_types
@loop_kernel
def _admit(
    found: CellsOfRows,
    index: CellsOfRows,
    keys: Ints,
    axes: Records,
    groups: Records,
    context: Floats,
    versions: Ints,
    first_row: int,
    n_cells: int,
    is_last: bool,
    salt: int,
) -> tuple[int, int]:
    """Returns the row that needs more room, or else the end, and how many cells there are."""
    for row in range(first_row, len(context)):
        for g, group in enumerate(groups):
            if found[row, g] != NO_CELL or not group["is_on"]:
                continue
            second = group["second"]
            second = _code_of(axes[second], context, versions, row) if second >= 0 else 0
            key = _key_of(g, _code_of(axes[group["first"]], context, versions, row), second)
            if key < 0:
                continue
            entry = _entry_of(index, keys, key, salt)
            if index[entry] == NO_CELL and n_cells < keys.size:
                index[entry], keys[n_cells], n_cells = n_cells, key, n_cells + 1
            elif index[entry] == NO_CELL and not is_last:
                return row, n_cells
            found[row, g] = index[entry]
    return len(context), n_cells
