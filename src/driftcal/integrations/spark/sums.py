"""The group-by that checks and sums a log's rows in one pass."""

from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import Column, DataFrame, types
from pyspark.sql.functions import expr, lit

from driftcal.core.checks import MAX_WEIGHT
from driftcal.integrations.spark.columns import ColumnOrName, doubles_of


class _Rule(NamedTuple):
    column: str
    test: str
    advice: str


class CheckedRows:
    """A DataFrame's rows under fixed names: `key`, score `p`, outcome `y` and weight `w`.

    With `pending`, a NULL outcome is one that has not come yet. Otherwise it is invalid.
    """

    def __init__(
        self,
        df: DataFrame,
        key: Column,
        score: ColumnOrName,
        outcome: ColumnOrName,
        weight: ColumnOrName | None,
        *,
        pending: bool,
    ) -> None:
        if df.isStreaming:
            raise ValueError("df is a stream: learn from it with foreachBatch(sink(...))")
        self._rows = df.select(
            key.alias("key"),
            doubles_of(df, score, "score").alias("p"),
            doubles_of(df, outcome, "outcome").alias("y"),
            (lit(1.0) if weight is None else doubles_of(df, weight, "weight")).alias("w"),
        )
        self.key_type = self._rows.schema["key"].dataType
        self._is_weighted, self._pending = weight is not None, pending
        self._rules: list[_Rule] = []
        # Spark sorts NaN above every number, so each upper bound refuses it.
        self._require("p", "p >= 0 AND p <= 1", f"score {score!r} must be from 0 to 1")
        # As a product, this test takes the same branch for 0 and for 1.
        self._require(
            "y", "y * (y - 1) <= 0 OR y IS NULL", f"outcome {outcome!r} must be from 0 to 1"
        )
        if not pending:
            self._require(
                "y", "y IS NOT NULL", f"outcome {outcome!r} is NULL: filter pending rows out"
            )
        if weight is not None:
            advice = f"weight {weight!r} must be from 0 to {MAX_WEIGHT:g}"
            self._require("w", f"w >= 0 AND w <= {MAX_WEIGHT}D", advice)

    def require_keys(self, advice: str) -> None:
        """Make a key of NULL or NaN invalid too."""
        is_float = isinstance(self.key_type, types.FloatType | types.DoubleType)
        self._require("key", "key IS NOT NULL" + " AND NOT isnan(key)" * is_float, advice)

    def sums(self, terms: list[str], part: str, max_groups: int) -> pa.Table:
        """For each `key` and `part`, the `rows` that have an outcome, and Σ w·term over them.

        It stops at one group more than `max_groups`, which spares the driver's memory.
        """
        is_valid = " AND ".join(f"({rule.test})" for rule in self._rules)
        groups = self._rows.groupBy("key", expr(f"CASE WHEN {is_valid} THEN {part} END AS part"))
        totals = [expr(self._total(term)).alias(term) for term in terms]
        table = groups.agg(expr("count(y) AS rows"), *totals).limit(max_groups + 1).toArrow()
        if table["part"].null_count:
            raise ValueError(f"nothing was learned: {self._faults()}")
        return table

    def _total(self, term: str) -> str:
        if term == "1" and not self._is_weighted:
            return "double(count(y))"  # Spark counts once, which saves it a sum.
        weighted = f"w * ({term})"
        return f"sum(if(y IS NULL, 0, {weighted}))" if self._pending else f"sum({weighted})"

    def _require(self, column: str, test: str, advice: str) -> None:
        self._rules.append(_Rule(column, test, advice))

    def _faults(self) -> str:
        """Reads the rows again, to count those that break each rule and to quote one."""
        faults = []
        for column, test, _ in self._rules:
            broken = f"({test}) IS NOT TRUE"
            example = f"coalesce(string(max(if({broken}, {column}, NULL))), 'NULL')"
            faults.append(f"struct(count_if({broken}), {example})")
        (found,) = self._rows.selectExpr(*faults).collect()
        return "; ".join(
            f"{rule.advice} (invalid rows: {count:,}, such as {example})"
            for rule, (count, example) in zip(self._rules, found, strict=True)
            if count
        )
