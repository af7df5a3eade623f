"""From groups back to a log, which is like the one that they were summed from.

The live calibrator looks for drift, delays and faults of the feed in the order of its rows. So a
group is cut in pieces, which are spread over the times and the numbers that its rows had.
"""

from typing import Any

import numpy as np

from driftcal.core.types import Floats, Ints
from driftcal.evaluate.replaying.log import Events, Names
from driftcal.integrations.spark.grouping import Groups, edges_of
from driftcal.live.ledger.ledger import GOLDEN_RATIO
from driftcal.tables.columns import Columns
from driftcal.tables.values.cells import Cells
from driftcal.tables.values.names import NameReader, as_names

_PIECES_PER_PERIOD = 4096


def as_events(groups: Groups, columns: Columns) -> Events:
    """Weighted rows in time order. Those of a quiet period stand for one forecast each."""
    rows, rng = groups["rows"], np.random.default_rng(0)
    period = np.unique(groups["period"], return_inverse=True)[1]
    heaviest = np.ceil(np.bincount(period, rows) / _PIECES_PER_PERIOD)[period]
    pieces = np.ceil(rows / heaviest).astype(np.int64)
    own, weights = np.repeat(np.arange(rows.size), pieces), np.repeat(rows / pieces, pieces)
    # Pieces are spread evenly, in a group and between groups, or heavy ones would look like bursts.
    # A group's first and last rows are at its ends, and the others anywhere between.
    turn = np.arange(own.size) - (pieces.cumsum() - pieces)[own]
    rank = (turn + (own * GOLDEN_RATIO + 0.5) % 1) * weights
    place = np.clip((rank - 1) / np.maximum(rows - 2, 1e-9)[own], 0, 1)

    def spread(time: str) -> Floats:
        first, last = groups[f"min_{time}"][own], groups[f"max_{time}"][own]
        return np.asarray(np.minimum(first + place * (last - first), last))

    def names(key: str, column: str | None) -> Names | None:
        return _names(groups, key, column)[own] if column else None

    context: dict[str, Any] = {n: names(f"context{k}", n) for k, n in enumerate(columns.context)}
    for k, name in enumerate(columns.number):
        context[name] = _drawn(groups[f"number{k}"][own], groups.quantiles[k], rng)
    times, observed = spread("t"), groups["observed"][own] == 1 if columns.observed else None
    is_heard = observed is None or observed  # A blocked forecast awaits nothing.
    events = Events(
        rows=own,
        scores=np.clip(groups["p"], 0, 1)[own],
        outcomes=np.where(is_heard, groups["y"][own], np.nan),
        weights=weights,
        times=times,
        outcome_times=np.where(is_heard, spread("heard"), np.nan),
        segments=names("segment", columns.segment),
        models=names("model", columns.model),
        sampling_weights=groups["w"][own] if "w" in groups.table.column_names else None,
        observed=observed,
        context=context or None,
    )
    shuffled: Ints = rng.permutation(own.size)  # Or rows of one instant would be in order of score.
    return events[shuffled[times[shuffled].argsort(kind="stable")]]


def _names(groups: Groups, key: str, column: str) -> Names:
    """Spelled as on one machine."""
    values = groups.table[key].combine_chunks()
    source = {"rows": np.arange(len(values)), "place": lambda _: "a forecast", "is_typed": True}
    return as_names(NameReader().read(Cells.of(column, values, **source)))


def _drawn(bands: Floats, quantiles: Floats, rng: np.random.Generator) -> Floats:
    """A number from each band. A group's own would give its outcome away, as positives are few."""
    starts = np.array([0, *quantiles.searchsorted(edges_of(quantiles)), quantiles.size])
    band = np.nan_to_num(bands).astype(np.int64)
    return np.where(
        np.isnan(bands), np.nan, quantiles[rng.integers(starts[band], starts[band + 1])]
    )
