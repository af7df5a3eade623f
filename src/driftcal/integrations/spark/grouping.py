"""The group-by behind `update`, which counts rows by stratum or by the reason for skipping them."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from driftcal.export.sql import spark_grid
from driftcal.integrations.spark.columns import doubles_of, keys_of
from driftcal.integrations.spark.joining import Tables
from driftcal.live.arguments import LEAST_PROPENSITY
from driftcal.live.ledger.sample import CELLS_PER_BAND
from driftcal.live.times import MAX_SECONDS
from driftcal.tables.columns import Columns

MAX_GROUPS = 2_000_000


class Skip(IntEnum):
    """Why a row is not learned. It replaces the score's band in the column `cell`."""

    EARLIER = -1  # A forecast that was read only to tell whether a later one repeats it.
    REPEATED = -2
    UNTIMED = -3  # This and the rest are outcomes.
    UNMATCHED = -4
    DUPLICATE = -5
    CONTRADICTING = -6


@dataclass(frozen=True)
class Groups:
    """Sums by stratum or skip reason, and by whether the outcome came after each checkpoint."""

    table: pa.Table

    def __getitem__(self, name: str) -> Any:
        """A column, with NaN for NULL."""
        return self.table[name].cast(pa.float64()).to_numpy()

    def where(self, keep: Any) -> "Groups":
        """Some of the groups."""
        return Groups(self.table.filter(keep))

    def of(self, *reasons: Skip) -> "Groups":
        """The groups skipped for these reasons; by default, those that are learned."""
        return self.where(np.isin(self["cell"], reasons) if reasons else self["cell"] >= 0)

    def count(self, name: str = "rows") -> int:
        """The total of one of the counts."""
        return int(self[name].sum())


def strata_of(columns: Columns) -> list[str]:
    """The columns that name a row's stratum of the sample."""
    optional = [name for name in ("model", "observed") if getattr(columns, name)]
    return ["period", "cell", "kind", *optional]


def classified(tables: Tables, since: float, start: float, end: float, period: int) -> DataFrame:
    """The joined rows with their strata and weights. Forecasts from `start` on are learned.

    `period` is in microseconds.
    """
    c, (kept, rules) = tables.columns, _columns_and_rules(tables)
    rows = tables.joined(since, end, end, *(column.alias(name) for name, column in kept.items()))
    faults = dict(enumerate(rules, min(Skip) - len(rules)))
    cell = f"""CASE
        {" ".join(f"WHEN ({rules[advice]}) IS NOT TRUE THEN {k}" for k, advice in faults.items())}
        WHEN is_repeat THEN {Skip.REPEATED}
        WHEN t < '{start}'::DOUBLE THEN {Skip.EARLIER}
        WHEN p IS NOT NULL THEN CAST(({spark_grid.cell_of("p")}) div {CELLS_PER_BAND} AS INT)
        WHEN reported IS NULL THEN {Skip.UNTIMED}
        WHEN previous_y IS NULL THEN {Skip.UNMATCHED}
        WHEN previous_y = y THEN {Skip.DUPLICATE}
        ELSE {Skip.CONTRADICTING} END"""
    micros = "try_cast(round(t * 1e6) AS LONG)"
    weight = "sampling_weight" if c.sampling_weight else "1D"
    described = {
        "period": f"({micros} - pmod({micros}, {period}L)) div {period}L",
        "cell": cell,
        "kind": "y >= 0.5",
        "w": f"try_divide({weight}, propensity)" if c.propensity else weight,
    }
    return rows.withColumns({name: F.expr(sql) for name, sql in described.items()})


def groups_of(rows: DataFrame, tables: Tables, before: float, cuts: tuple[float, float]) -> Groups:
    """Count classified rows, or refuse invalid ones. Rows from `before` on are counted as new."""
    keys = {name: name for name in strata_of(tables.columns)}
    keys |= {f"after{k}": f"reported >= '{cut}'::DOUBLE" for k, cut in enumerate(cuts)}
    sums = {
        "rows": "count(*)",
        "w": "sum(w)",
        "y": "max(y)",
        **{f"min_{time}": f"min({time})" for time in ("t", "reported")},
        "min_previous": "min(previous)",
        "new": f"count_if(t >= '{before}'::DOUBLE)",
        "newly_reported": f"count_if(reported >= '{before}'::DOUBLE)",
        "early": f"count_if(reported < t AND t >= '{before}'::DOUBLE)",
    }
    grouped = rows.groupBy(*(F.expr(sql).alias(name) for name, sql in keys.items()))
    summed = grouped.agg(*(F.expr(sql).alias(name) for name, sql in sums.items()))
    table = summed.limit(MAX_GROUPS + 1).toArrow()
    groups = Groups(table)
    rules = _columns_and_rules(tables)[1]
    for code, advice in enumerate(rules, min(Skip) - len(rules)):
        if broken := groups.where(groups["cell"] == code).count():
            raise ValueError(f"nothing was learned: {advice} (invalid rows: {broken:,})")
    if len(table) > MAX_GROUPS:
        raise ValueError(
            f"the rows make over {MAX_GROUPS:,} groups: take a long history in steps, "
            "with an earlier as_of first"
        )
    return groups


def _columns_and_rules(tables: Tables) -> tuple[dict[str, Column], dict[str, str]]:
    """The forecasts' optional columns, and a validity test in SQL for each error message."""
    c, df = tables.columns, tables.forecasts
    kept = {f"context{k}": keys_of(df, name, "context") for k, name in enumerate(c.context)}
    kept |= {f"number{k}": doubles_of(df, name, "number") for k, name in enumerate(c.number)}
    if c.segment:
        kept["segment"] = keys_of(df, c.segment, "segment")
    for role in ("observed", "sampling_weight", "propensity"):
        if name := getattr(c, role):
            kept[role] = doubles_of(df, name, role)
    of_forecasts = {
        f"score {c.score[0]!r} must be from 0 to 1": "p >= 0 AND p <= 1",
        "a forecast needs an id and a time": "id IS NOT NULL AND t IS NOT NULL",
        f"time {c.time!r} must be a timestamp, or seconds and not milliseconds": (
            f"t < {MAX_SECONDS}D"
        ),
    }
    if c.observed:
        of_forecasts["observed must be true or false"] = "observed IN (0, 1)"
    if c.sampling_weight:
        of_forecasts["sampling_weight must be 1 or more"] = "sampling_weight BETWEEN 1 AND 1e12"
    if c.propensity:
        if c.observed:  # An unobserved row's propensity is not used.
            kept["propensity"] = F.when(kept["observed"] == 0, 1.0).otherwise(kept["propensity"])
        advice = f"propensity must be from {LEAST_PROPENSITY:g} to 1"
        of_forecasts[advice] = f"propensity BETWEEN {LEAST_PROPENSITY}D AND 1"
    return kept, {advice: f"p IS NULL OR {test}" for advice, test in of_forecasts.items()} | {
        "an outcome must be from 0 to 1": "y IS NULL OR y * (y - 1) <= 0",
        f"outcome_time {c.outcome_time!r} must be a timestamp, or seconds and not milliseconds": (
            f"reported IS NULL OR reported < {MAX_SECONDS}D"
        ),
    }
