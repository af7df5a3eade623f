"""The places that are watched: the whole, its halves, each version, and each cell of context.

Each gathers sums until it has enough for a step of its test.
"""

import numpy as np

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.mathematics import scale_odds
from driftcal.core.sampling import design_effect
from driftcal.core.state import State
from driftcal.core.types import Floats, Ints
from driftcal.live.cells import NO_CELL, VERSION, CellsOfRows
from driftcal.live.ledger.sample import Sample
from driftcal.live.monitor.bands import CENTRES, band_of, pay_halves, shared_odds
from driftcal.live.monitor.evidence import early_evidence
from driftcal.live.monitor.runs import EVENTS, EXPECTED, N_SUMS, OBSERVED, SHARED, TIME
from driftcal.live.monitor.sources import Sources
from driftcal.live.stored import Stored, require
from driftcal.live.table import Records, Table

WHOLE, LOWER, HIGHER, FIRST_VERSION = range(4)
"""Rows in the table of versions: the whole and the halves of its forecasts come first."""

_WORTH_MEMORY = 0.9  # For each step.


class Places(Stored):
    """Each place's sums since its last step.

    Attributes:
        serials: Of the versions, in order, after -1 for each earlier row.
        version_sums: By row of `serials`, class, and scores or forecasts.
        cell_sums: The same by cell.
        pivots: Where the halves part: Σ variance · log-odds, and Σ variance.
        is_paid: By cell, whether its sums may be enough for a step.
        worth: How many independent events one unit of weight has lately been worth.
    """

    _arrays = ("pivots", "worth")
    _parts = ("versions",)

    def __init__(self, sources: Sources) -> None:
        self._sources, shape = sources, (sources.columns, 2)
        self.versions = Table(FIRST_VERSION + 1)
        self.serials: Ints = self.versions.column("serials", np.int64)
        self.version_sums: Floats = self.versions.column("sums", float, *shape, N_SUMS)
        self.serials[:FIRST_VERSION], self.versions.end = -1, FIRST_VERSION
        self.pivots, self.worth = np.zeros((*shape, 2)), 1.0
        self.cell_sums: Floats = sources.cells.table.column("sums", float, *shape, N_SUMS)
        self.is_paid = sources.cells.table.marks("is_paid")

    @property
    def known_serials(self) -> Ints:
        """The part of `serials` that is in use."""
        return self.serials[: self.versions.end]

    def follow_versions(self) -> None:
        """Take on the versions that are new, and drop those that are retired."""
        table, versions = self.versions, self._sources.versions
        if versions.n_made - 1 > self.serials[table.end - 1]:
            new = sorted(s for s in versions.by_serial if s > self.serials[table.end - 1])
            table.keep(np.isin(self.known_serials, [-1, *versions.by_serial]))
            table.resize(table.end + len(new))
            self.serials[table.end :], table.end = new, table.capacity

    def add(self, sample: Sample, outcomes: Floats, weights: Floats, due: Floats) -> None:
        """Add one step's rows, given the share of each class that is due."""
        sources, rows = self._sources, sample.rows
        both = sources.probabilities(sample.scores), sample.served
        evidence = np.array([early_evidence(q, outcomes, due, sources.is_negative) for q in both])
        worth = 1 / design_effect(weights, rows["sampling"], (evidence[1, 1] ** 2).sum(axis=1))
        self.worth = min(worth, _WORTH_MEMORY * self.worth + (1 - _WORTH_MEMORY) * worth)
        evidence *= (self.worth * weights)[:, None]

        serials, forecasts = rows["version"].astype(np.int64), np.array(both)
        cells = sources.cells.find(sample.context, serials, admit=True)
        sources.cells.count(
            cells * ((sources.cells.groups["second"] >= 0) | sources.cells.groups["is_fine"]),
            weights,
        )
        self.is_paid[cells] = True
        distinct, own = np.unique(serials, return_inverse=True)
        bands = np.zeros((1 + distinct.size, *self.pivots.shape[:2], CENTRES.size, 3))
        _add_to_versions(
            self.version_sums, bands, self.known_serials, own, rows, forecasts, evidence
        )
        pay_halves(
            self.version_sums[LOWER:FIRST_VERSION],
            self.pivots,
            bands[-1],
            float(rows["time"].mean()),
        )
        if cells.size:
            odds = np.empty(bands.shape[:3])
            _add_to_cells(
                self.cell_sums,
                odds,
                bands,
                cells,
                sources.cells.groups,
                own,
                rows,
                forecasts,
                evidence,
            )

    def restore(self, state: State) -> None:
        super().restore(state)
        require(self.versions.end >= FIRST_VERSION, "the versions watched are astray")


@formula
def row_of(serials: Ints, serial: int) -> int:
    """A version's row, or `WHOLE` if it has been retired."""
    for row in range(serials.size - 1, FIRST_VERSION - 1, -1):
        if serials[row] == serial:
            return row
    return WHOLE


@formula
def class_of(k: int, columns: int) -> int:
    """The class that a column of forecasts is for."""
    return k + (columns == 1)


@formula
def _add(sums: Floats, events: float, surprise: float, q: float) -> None:
    sums[EVENTS] += events
    sums[OBSERVED] += events * q + surprise
    sums[EXPECTED] += events * q


@formula
def _add_in_full(
    sums: Floats, events: float, surprise: float, q: float, shared: float, time: int
) -> None:
    _add(sums, events, surprise, q)
    sums[SHARED] += events * shared
    sums[TIME] += events * time


@loop_kernel
def _add_to_versions(
    sums: Floats,
    bands: Floats,
    serials: Ints,
    own: Ints,
    rows: Records,
    forecasts: Floats,
    evidence: Floats,
) -> None:
    """`bands` are each version's, then the whole's. A shadow counts for its version alone."""
    for i in range(rows.size):
        version, time = row_of(serials, rows[i]["version"]), rows[i]["time"]
        for k in range(forecasts.shape[2]):
            for about in range(2):
                q, events = forecasts[about, i, k], evidence[about, 0, i, k]
                surprise = evidence[about, 1, i, k]
                _add(bands[own[i], k, about, band_of(q)], events, surprise, q)
                if version != WHOLE:
                    _add_in_full(sums[version, k, about], events, surprise, q, q, time)
                if not rows[i]["is_shadow"]:
                    _add(bands[-1, k, about, band_of(q)], events, surprise, q)
                    _add_in_full(sums[WHOLE, k, about], events, surprise, q, q, time)


@loop_kernel
def _add_to_cells(
    sums: Floats,
    odds: Floats,
    bands: Floats,
    cells: CellsOfRows,
    groups: Records,
    own: Ints,
    rows: Records,
    forecasts: Floats,
    evidence: Floats,
) -> None:
    """First find the error that each version's rows share, which no cell is blamed for."""
    for version, k, about in np.ndindex(odds.shape):
        odds[version, k, about] = shared_odds(bands[version, k, about])
    for i in range(rows.size):
        for k in range(forecasts.shape[2]):
            for about in range(2):
                q, events = forecasts[about, i, k], evidence[about, 0, i, k]
                surprise = evidence[about, 1, i, k]
                shared = scale_odds(q, odds[own[i], k, about])
                for g in range(groups.size if events else 0):
                    cell = cells[i, g]
                    counts = not rows[i]["is_shadow"] or groups[g]["second"] == VERSION
                    if cell != NO_CELL and counts:
                        _add_in_full(
                            sums[cell, k, about], events, surprise, q, shared, rows[i]["time"]
                        )
