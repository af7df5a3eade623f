"""The group-by behind `update`: forecasts that are alike become one row, and the rest a count."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from driftcal.core.types import Floats
from driftcal.evaluate.replaying.plan import DAY
from driftcal.integrations.spark.columns import doubles_of, keys_of
from driftcal.integrations.spark.joining import Tables
from driftcal.integrations.sql import spark_grid
from driftcal.live.arguments import LEAST_PROPENSITY
from driftcal.live.times import MAX_SECONDS

MAX_GROUPS = 2_000_000
_PERIODS_PER_WINDOW = 32
_QUANTILES, _QUANTILES_PER_BAND = 256, 8


class Fate(IntEnum):
    """Why a row teaches nothing. It stands in place of the cell of its score."""

    EARLIER = -1  # A forecast that was read only to tell whether a later one repeats it.
    REPEATED = -2
    UNTIMED = -3  # This and the rest are outcomes.
    UNMATCHED = -4
    DUPLICATE = -5
    CONTRADICTING = -6


def period_of(window: float) -> float:
    """How finely times are kept: a day, or a half, a quarter and so on."""
    return math.ldexp(DAY, -max(0, math.ceil(math.log2(DAY * _PERIODS_PER_WINDOW / window))))


@dataclass(frozen=True)
class Groups:
    """Sums by period of issue, cell of the score, context, outcome and period of arrival.

    Attributes:
        quantiles: Of each number, in rising order. A group has a band of them.
    """

    table: pa.Table
    quantiles: list[Floats]

    def __getitem__(self, name: str) -> Any:
        """A column, with NaN for NULL."""
        return self.table[name].cast(pa.float64()).to_numpy()

    def where(self, keep: Any) -> "Groups":
        """Some of the groups."""
        return Groups(self.table.filter(keep), self.quantiles)

    def of(self, *fates: Fate) -> "Groups":
        """The groups with these fates; by default, those that are learned."""
        return self.where(np.isin(self["cell"], fates) if fates else self["cell"] >= 0)

    def count(self, name: str = "rows") -> int:
        """The total of one of the counts."""
        return int(self[name].sum())


def groups_of(tables: Tables, since: float, start: float, before: float, end: float) -> Groups:
    """Of the forecasts from `start` to `end`. Rows from `before` on are counted as new."""
    c, period = tables.columns, period_of(tables.window)
    quantiles = _quantiles(tables, start, end)
    kept, rules = _described(tables, quantiles)
    rows = tables.joined(since, end, end, *(column.alias(name) for name, column in kept.items()))
    faults = dict(enumerate(rules, min(Fate) - len(rules)))
    cell = f"""CASE
        {" ".join(f"WHEN ({rules[advice]}) IS NOT TRUE THEN {k}" for k, advice in faults.items())}
        WHEN is_repeat THEN {Fate.REPEATED}
        WHEN t < '{start}'::DOUBLE THEN {Fate.EARLIER}
        WHEN p IS NOT NULL THEN {spark_grid.cell_of("p")}
        WHEN heard IS NULL THEN {Fate.UNTIMED}
        WHEN previous_y IS NULL THEN {Fate.UNMATCHED}
        WHEN previous_y = y THEN {Fate.DUPLICATE}
        ELSE {Fate.CONTRADICTING} END"""
    keys = {"period": f"floor(t / {period!r}D)", "cell": cell, "y": "y"}
    keys |= {"arrival": f"floor(heard / {period!r}D)"} | ({"model": "model"} if c.model else {})
    keys |= {name: name for name in kept if name not in ("sampling_weight", "propensity")}
    sums = {
        "rows": "count(*)",
        "p": "avg(p)",
        **{f"{f}_{time}": f"{f}({time})" for time in ("t", "heard") for f in ("min", "max")},
        "min_previous": "min(previous)",
        "new": f"count_if(t >= '{before}'::DOUBLE)",
        "newly_heard": f"count_if(heard >= '{before}'::DOUBLE)",
        "early": f"count_if(heard < t AND t >= '{before}'::DOUBLE)",
    }
    if c.sampling_weight or c.propensity:
        weight = "sampling_weight" if c.sampling_weight else "1D"
        weight = f"try_divide({weight}, propensity)" if c.propensity else weight
        keys["scale"] = f"floor(log2({weight}))"
        sums |= {"w": f"avg({weight})", "p": f"try_divide(sum(p * {weight}), sum({weight}))"}
    grouped = rows.groupBy(*(F.expr(sql).alias(name) for name, sql in keys.items()))
    summed = grouped.agg(*(F.expr(sql).alias(name) for name, sql in sums.items()))
    table = summed.limit(MAX_GROUPS + 1).toArrow()
    groups = Groups(table.sort_by([(name, "ascending") for name in keys]), quantiles)
    for code, advice in faults.items():
        if broken := groups.where(groups["cell"] == code).count():
            raise ValueError(f"nothing was learned: {advice} (invalid rows: {broken:,})")
    if len(table) > MAX_GROUPS:
        raise ValueError(
            f"the rows make over {MAX_GROUPS:,} groups: name fewer or coarser columns of "
            "context, or take a long history in steps, with an earlier as_of first"
        )
    return groups


def _described(tables: Tables, quantiles: list[Floats]) -> tuple[dict[str, Column], dict[str, str]]:
    """The forecasts' optional columns, and the test behind each piece of advice."""
    c, df = tables.columns, tables.forecasts
    kept = {f"context{k}": keys_of(df, name, "context") for k, name in enumerate(c.context)}
    for k, (name, own) in enumerate(zip(c.number, quantiles, strict=True)):
        kept[f"number{k}"] = _band_of(_number(tables, name), own)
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


def _number(tables: Tables, name: str) -> Column:
    number = doubles_of(tables.forecasts, name, "number")
    return F.when(F.abs(number) < math.inf, number)


def _quantiles(tables: Tables, start: float, end: float) -> list[Floats]:
    """The live calibrator cuts numbers at their quantiles, whatever their scale and offset."""
    if not tables.columns.number:
        return []
    levels = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES).tolist()
    (found,) = (
        tables.forecasts.where(tables.time.within(start, end))
        .agg(*(F.percentile_approx(_number(tables, n), levels) for n in tables.columns.number))
        .collect()
    )
    return [np.array(own or [np.nan]) for own in found]


def edges_of(quantiles: Floats) -> Floats:
    """Where each band but the first begins. A common value has a band to itself."""
    cuts = quantiles[::_QUANTILES_PER_BAND]
    after_common = quantiles.searchsorted(cuts[1:][cuts[1:] == cuts[:-1]], "right")
    return np.union1d(cuts, quantiles[after_common[after_common < quantiles.size]])[1:]


def _band_of(number: Column, quantiles: Floats) -> Column:
    passed = ((number >= edge).cast("int") for edge in edges_of(quantiles).tolist())
    return sum(passed, F.when(number.isNotNull(), 0))
