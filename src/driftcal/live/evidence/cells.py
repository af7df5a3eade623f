"""The cells of context: each value of a column, and each pair of values, that has been seen.

A row falls in one cell of each group. A group is one axis or two, and an axis is the version, a
category, or a number cut into fine or coarse bins at its quantiles.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MISSING_NUMBER, bins_of
from driftcal.core.jit import formula, kernel, loop_kernel, with_fixed_types
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.ledger.index import SALT
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.vocabulary import NOT_GIVEN, Vocabulary
from driftcal.live.stored import Stored, require_between
from driftcal.live.table import Records, Table

NO_CELL = 0
VERSION = 0
"""The axis of the version."""

MAX_PAIRED_COLUMNS = 8
MAX_PAIRED_VALUES = 1000
_MAX_NUMBERS = 2**20  # Cells times classes.

_FINE, _COARSE = 16, 4
_SAMPLE, _FEWEST_TO_CUT = 4096, 32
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
    """Numbers the cells. Other parts keep their sums in columns of `table` and `group_table`.

    Attributes:
        events: How many outcomes each cell has had.
    """

    _arrays = ("axes", "n_rows", "next_review")
    _parts = ("group_table", "table")

    def __init__(self, ledger: Ledger, vocabulary: Vocabulary, columns: int) -> None:
        self._ledger, self._vocabulary = ledger, vocabulary
        self._limit = max(_MAX_NUMBERS // columns, 1024)
        self.axes: Records = np.array([(-1, 0, 0, 0)], AXIS)
        self.group_table, self.table = Table(0), Table(2)
        self.groups: Records = self.group_table.column("groups", GROUP)
        self.keys: Ints = self.table.column("keys", np.int64)
        self.events: Floats = self.table.column("events", float)
        self.table.end = NO_CELL + 1
        self.n_rows, self.next_review = 0, _FEWEST_TO_CUT
        self._reindex(self.table.capacity)

    def add_columns(self) -> None:
        """Give the vocabulary's new columns their axes and groups."""
        for column, kind in list(enumerate(self._vocabulary.kinds.values()))[self.n_columns :]:
            earlier = [g["first"] for g in self.groups if g["second"] < 0 and not g["is_fine"]]
            sizes = (_COARSE, _FINE) if kind == "number" else (0,)
            axis, new_axes = len(self.axes), [(column, n, -1 if n else 0, 0) for n in sizes]
            groups = [(axis, -1, True, False), (axis, VERSION, False, False)]
            groups += [(axis + 1, -1, True, True)] * (kind == "number")
            if column < MAX_PAIRED_COLUMNS:
                groups += [(other, axis, True, False) for other in earlier]
            start = self.group_table.end
            self.group_table.resize(start + len(groups))
            self.axes = np.append(self.axes, np.array(new_axes, AXIS))
            self.groups[start:], self.group_table.end = groups, start + len(groups)
            self.next_review = min(self.next_review, self.n_rows + _FEWEST_TO_CUT)

    @property
    def n_columns(self) -> int:
        """How many columns have axes."""
        return int(self.axes["column"][-1]) + 1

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

    def of(self, rows: Ints, admit: bool = False) -> CellsOfRows:
        """`find` for rows of the ledger."""
        versions = self._ledger.rows["version"][rows].astype(np.int64)
        return self.find(self._ledger.context.take(rows, axis=0), versions, admit)

    def count(self, cells: CellsOfRows, rows: Ints, events: Floats) -> None:
        """Add some ledger rows' events to their cells, unless their outcomes are hidden."""
        _count(self.events, cells, self._ledger.rows, rows, events)

    def parts_of(self, cells: Any) -> tuple[Ints, Ints, Ints]:
        """Each cell's group, and its code on each axis: a value, a bin or a version's serial."""
        keys, mask = self.keys[cells], (1 << _BITS) - 1
        return keys >> 2 * _BITS, keys >> _BITS & mask, keys & mask

    def edges_of(self, axis: int) -> Floats:
        """Where a number is cut. See `bins_of`."""
        edges: Floats = self.axes["edges"][axis, : max(self.axes["n_edges"][axis], 0)]
        return edges

    def review(self, n_new_rows: int, serials: list[int]) -> None:
        """Now and then: cut numbers afresh, choose the pairs, and make room."""
        self.n_rows += n_new_rows
        if len(serials) > 1 and not self.groups["is_on"][self.groups["second"] == VERSION].any():
            self._choose_pairs(len(serials))
        if self.n_rows < self.next_review:
            return
        table = self._ledger.table
        self.next_review = self.n_rows + min(self.n_rows, max(table.end - table.start, _SAMPLE))
        self._choose_pairs(len(serials))
        group, first, second = self.parts_of(slice(self.table.end))
        axes = self.groups["first"][group], self.groups["second"][group]
        wanted = self.groups["is_on"][group] & ((axes[1] != VERSION) | np.isin(second, serials))
        for axis in range(VERSION + 1, len(self.axes)):
            stale = self._stale_codes(axis, np.where(axes[0] == axis, first, -1))
            if stale.size:
                wanted &= ~((axes[0] == axis) & np.isin(first, stale))
                wanted &= ~((axes[1] == axis) & np.isin(second, stale))
        if wanted.sum() > 0.9 * self._limit:
            order = self.events[: self.table.end].argsort(kind="stable")
            wanted[order[: self._limit // 4]] = False
        wanted[NO_CELL] = True
        if not wanted.all():
            self.table.keep(wanted)
            self._reindex(self.table.capacity)

    def _choose_pairs(self, n_versions: int) -> None:
        categories = self._vocabulary.categories
        sizes = [len(categories.get(name, ())) for name in self._vocabulary.kinds]
        is_small = np.array(
            [n_versions > 1, *(sizes[c] <= MAX_PAIRED_VALUES for c in self.axes["column"][1:])]
        )
        first, second = self.groups["first"], self.groups["second"]
        self.groups["is_on"] = (second < 0) | (is_small[first] & is_small[second])

    def _stale_codes(self, axis: int, code_of_cell: Ints) -> Ints:
        """Recut a number, or free a full category's rarest values. Returns the codes that lapse."""
        ledger, column = self._ledger, self.axes["column"][axis]
        if n_bins := int(self.axes["n_bins"][axis]):
            values = ledger.context[ledger.sample(_SAMPLE), column]
            edges = _recut(values, n_bins, self.edges_of(axis), self.axes["n_edges"][axis] >= 0)
            if edges is None:
                return np.empty(0, np.int64)
            self.axes["n_edges"][axis], self.axes["edges"][axis, : edges.size] = edges.size, edges
            return np.arange(n_bins + 1)
        name = list(self._vocabulary.kinds)[column]
        if name not in self._vocabulary.full_columns():
            return np.empty(0, np.int64)
        category, has_code = self._vocabulary.categories[name], code_of_cell >= 0
        events = np.zeros(len(category.names))
        np.maximum.at(events, code_of_cell[has_code], self.events[: self.table.end][has_code])
        remembered = ledger.context[ledger.table.start : ledger.table.end, column]
        events[remembered[remembered != NOT_GIVEN].astype(np.int64)] = np.inf
        rarest = events.argsort(kind="stable")[: len(events) // 4]
        stale: Ints = rarest[np.isfinite(events[rarest])]
        self._vocabulary.categories[name] = category.without(stale)
        return stale

    def _reindex(self, capacity: int) -> None:
        self._index = _index_for(self.keys[: self.table.end], capacity)
        # The cells of single axes, as they are found. It is far smaller than the index and keys.
        n_codes = min(capacity, self._vocabulary.max_values + _FINE)
        self._by_code = np.zeros((len(self.axes), n_codes), np.int32)

    def restore(self, state: State) -> None:
        super().restore(state)
        self._reindex(self.table.capacity)
        require_between(self.axes["column"][1:], 0, self._ledger.context.shape[1] - 1, "an axis")
        require_between(self.axes["n_edges"], -1, _FINE - 1, "an axis")
        require_between(self.groups["first"], 0, len(self.axes) - 1, "a group")
        require_between(self.groups["second"], -1, len(self.axes) - 1, "a group")


def _recut(values: Floats, n_bins: int, edges: Floats, is_cut: bool) -> Floats | None:
    """Edges at the quantiles, if they would tell the values apart far better than the present."""
    values = values[np.isfinite(values)]
    if values.size < _FEWEST_TO_CUT:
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
def _count(totals: Floats, cells: CellsOfRows, facts: Records, rows: Ints, events: Floats) -> None:
    for i, row in enumerate(rows):
        if facts[row]["propensity"]:
            for cell in cells[i]:
                if cell != NO_CELL:
                    totals[cell] += events[i]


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
