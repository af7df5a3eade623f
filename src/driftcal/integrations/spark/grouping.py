"""The group-by behind `update`: every row is counted, by its stratum or by its fate."""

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


class Fate(IntEnum):
    """Why a row teaches nothing. It stands in place of the band of its score."""

    EARLIER = -1  # A forecast that was read only to tell whether a later one repeats it.
    REPEATED = -2
    UNTIMED = -3  # This and the rest are outcomes.
    UNMATCHED = -4
    DUPLICATE = -5
    CONTRADICTING = -6


@dataclass(frozen=True)
class Groups:
    """Sums by stratum or fate, and by which side of two checkpoints the outcome came."""

    table: pa.Table

    def __getitem__(self, name: str) -> Any:
        """A column, with NaN for NULL."""
        return self.table[name].cast(pa.float64()).to_numpy()

    def where(self, keep: Any) -> "Groups":
        """Some of the groups."""
        return Groups(self.table.filter(keep))

    def of(self, *fates: Fate) -> "Groups":
        """The groups with these fates; by default, those that are learned."""
        return self.where(np.isin(self["cell"], fates) if fates else self["cell"] >= 0)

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
    c, (kept, rules) = tables.columns, _described(tables)
    rows = tables.joined(since, end, end, *(column.alias(name) for name, column in kept.items()))
    faults = dict(enumerate(rules, min(Fate) - len(rules)))
    cell = f"""CASE
        {" ".join(f"WHEN ({rules[advice]}) IS NOT TRUE THEN {k}" for k, advice in faults.items())}
        WHEN is_repeat THEN {Fate.REPEATED}
        WHEN t < '{start}'::DOUBLE THEN {Fate.EARLIER}
        WHEN p IS NOT NULL THEN CAST(({spark_grid.cell_of("p")}) div {CELLS_PER_BAND} AS INT)
        WHEN heard IS NULL THEN {Fate.UNTIMED}
        WHEN previous_y IS NULL THEN {Fate.UNMATCHED}
        WHEN previous_y = y THEN {Fate.DUPLICATE}
        ELSE {Fate.CONTRADICTING} END"""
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
    keys |= {f"after{k}": f"heard >= '{cut}'::DOUBLE" for k, cut in enumerate(cuts)}
    sums = {
        "rows": "count(*)",
        "w": "sum(w)",
        "y": "max(y)",
        **{f"min_{time}": f"min({time})" for time in ("t", "heard")},
        "min_previous": "min(previous)",
        "new": f"count_if(t >= '{before}'::DOUBLE)",
        "newly_heard": f"count_if(heard >= '{before}'::DOUBLE)",
        "early": f"count_if(heard < t AND t >= '{before}'::DOUBLE)",
    }
    grouped = rows.groupBy(*(F.expr(sql).alias(name) for name, sql in keys.items()))
    summed = grouped.agg(*(F.expr(sql).alias(name) for name, sql in sums.items()))
    table = summed.limit(MAX_GROUPS + 1).toArrow()
    groups = Groups(table)
    rules = _described(tables)[1]
    for code, advice in enumerate(rules, min(Fate) - len(rules)):
        if broken := groups.where(groups["cell"] == code).count():
            raise ValueError(f"nothing was learned: {advice} (invalid rows: {broken:,})")
    if len(table) > MAX_GROUPS:
        raise ValueError(
            f"the rows make over {MAX_GROUPS:,} groups: take a long history in steps, "
            "with an earlier as_of first"
        )
    return groups


def _described(tables: Tables) -> tuple[dict[str, Column], dict[str, str]]:
    """The forecasts' optional columns, and the test behind each piece of advice."""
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
        if c.observed:  # That of a row which was not let through does not count.
            kept["propensity"] = F.when(kept["observed"] == 0, 1.0).otherwise(kept["propensity"])
        advice = f"propensity must be from {LEAST_PROPENSITY:g} to 1"
        of_forecasts[advice] = f"propensity BETWEEN {LEAST_PROPENSITY}D AND 1"
    return kept, {advice: f"p IS NULL OR {test}" for advice, test in of_forecasts.items()} | {
        "an outcome must be from 0 to 1": "y IS NULL OR y * (y - 1) <= 0",
        f"outcome_time {c.outcome_time!r} must be a timestamp, or seconds and not milliseconds": (
            f"heard IS NULL OR heard < {MAX_SECONDS}D"
        ),
    }
