"""The rows that a live calibrator would keep in its sample, chosen on the executors.

The rule is that of `live.ledger.sample`. The driver's calibrator samples these rows again, which
changes nothing, so it learns what it would have learned from them all.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from driftcal.evaluate.replaying.log import Events, Names
from driftcal.integrations.spark.grouping import Groups, strata_of
from driftcal.live.ids import as_keys
from driftcal.live.ledger.sample import PER_STRATUM
from driftcal.tables.columns import Columns
from driftcal.tables.values.cells import Cells, plain
from driftcal.tables.values.ids import INTEGERS, as_live_ids
from driftcal.tables.values.names import NameReader, as_names

MAX_ROWS = 20_000_000


def sampled_events(rows: DataFrame, groups: Groups, columns: Columns, id_kind: str) -> Events:
    """The sample of the rows that some groups count, in time order."""
    strata = strata_of(columns)
    # Spark cannot hash text as the ledger does, so with such ids it draws another sample.
    whole = F.expr("try_cast(id AS LONG)") if id_kind == INTEGERS else F.lit(None).cast("long")
    draw = F.when(whole.isNotNull(), F.xxhash64(whole)).otherwise(F.xxhash64("id"))
    rank = F.row_number().over(Window.partitionBy(*strata).orderBy(draw, "t"))
    kept = rows.where("cell >= 0").withColumn("rank", rank).where(f"rank <= {PER_STRATUM}")
    table = kept.limit(MAX_ROWS + 1).toArrow()
    if len(table) > MAX_ROWS:
        raise ValueError(
            f"the sample has over {MAX_ROWS:,} rows: take a long history in steps, "
            "with an earlier as_of first"
        )
    table = table.sort_by([(name, "ascending") for name in ("t", "rank", *strata)])

    def numbers(name: str) -> Any:
        return table[name].cast(pa.float64()).to_numpy() if name in table.column_names else None

    def names(key: str, column: str | None) -> Names | None:
        return _names(table[key].combine_chunks(), column) if column else None

    context: dict[str, Any] = {n: names(f"context{k}", n) for k, n in enumerate(columns.context)}
    context |= {name: numbers(f"number{k}") for k, name in enumerate(columns.number)}
    given = numbers("sampling_weight")
    seen = numbers("observed") == 1 if columns.observed else None
    return Events(
        rows=np.arange(len(table)),
        scores=numbers("p"),
        outcomes=numbers("y"),
        times=numbers("t"),
        outcome_times=np.where(True if seen is None else seen, numbers("reported"), np.nan),
        # Half of a key is id enough here, and can be stored as an integer.
        ids=as_keys(as_live_ids(table["id"].combine_chunks(), id_kind))[0][:, 0].copy(),
        segments=names("segment", columns.segment),
        models=names("model", columns.model),
        sampling_weights=_factors(table, groups.of().table, strata)
        * (1 if given is None else given),
        observed=seen,
        propensities=numbers("propensity"),
        context=context or None,
    )


def _factors(kept: pa.Table, groups: pa.Table, strata: list[str]) -> Any:
    """Each sampled row's expansion weight: its stratum's total weight over the sampled weight."""
    both = pa.concat_tables(
        [each.select([*strata, "w"]) for each in (kept, groups)], promote_options="permissive"
    )
    codes = [
        both[name].combine_chunks().dictionary_encode("encode").indices.to_numpy()
        for name in strata
    ]
    own = np.unique(np.column_stack(codes), axis=0, return_inverse=True)[1].reshape(-1)
    weights = both["w"].to_numpy()
    totals = np.bincount(own[len(kept) :], weights[len(kept) :], own.size)
    sums = np.bincount(own[: len(kept)], weights[: len(kept)], own.size)
    is_crowded = np.bincount(own[len(kept) :], groups["rows"].to_numpy(), own.size) > PER_STRATUM
    return np.where(is_crowded, totals / np.maximum(sums, 1e-300), 1.0).clip(1)[own[: len(kept)]]


def _names(values: pa.Array, column: str) -> Names:
    """Names normalised as a single-machine replay would normalise them."""
    cells = Cells(column, plain(values), np.arange(len(values)), lambda _: "a forecast", True)
    return as_names(NameReader().read(cells))
