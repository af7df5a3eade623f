"""Joining outcomes to their forecasts on the executors, by the rules of `tables.joining`."""

import math
from datetime import UTC, datetime

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window, types
from pyspark.sql import functions as F

from driftcal.integrations.spark.columns import column_of, doubles_of, keys_of, type_of
from driftcal.live.times import MAX_SECONDS
from driftcal.tables.columns import Columns
from driftcal.tables.values.ids import INTEGERS, TEXT


class Tables:
    """The DataFrames of forecasts and outcomes, with the roles of their columns."""

    def __init__(
        self, forecasts: DataFrame, outcomes: DataFrame, columns: Columns, window: float
    ) -> None:
        for name, df in (("forecasts", forecasts), ("outcomes", outcomes)):
            if not isinstance(df, DataFrame) or df.isStreaming:
                raise TypeError(f"{name} must be a Spark DataFrame, and not a stream")
        self.forecasts, self._outcomes = forecasts, outcomes
        self.columns, self.window = columns, window
        self.time = _Time(forecasts, columns.time or "", "time")
        self._reported = _Time(outcomes, columns.outcome_time or "", "outcome_time")
        sides = (forecasts, columns.id or ""), (outcomes, columns.outcome_id or columns.id or "")
        kinds = [type_of(df, name, "id") for df, name in sides]
        if any(isinstance(kind, types.FloatType | types.DoubleType) for kind in kinds):
            raise TypeError("an id of floats may have lost digits: cast it to a long or a string")
        self.id_kind = INTEGERS if isinstance(kinds[0], types.IntegralType) else TEXT
        are_whole = all(isinstance(kind, types.IntegralType) for kind in kinds)
        self._ids = [
            ids.cast("long") if are_whole else _as_text(ids, kind)
            for ids, kind in zip((keys_of(df, n, "id") for df, n in sides), kinds, strict=True)
        ]

    def latest(self, before: float) -> float:
        """The latest time in either table that is earlier than `before`."""
        found = (
            df.where(time.within(-math.inf, before)).agg(F.max(time.seconds)).collect()[0][0]
            for df, time in ((self.forecasts, self.time), (self._outcomes, self._reported))
        )
        return max((each for each in found if each is not None), default=-math.inf)

    def joined(self, since: float, stop: float, end: float, *more: Column) -> DataFrame:
        """Forecasts from `since` to `stop`, each with its first on-time outcome before `end`.

        A forecast has `id`, `t`, `p`, `model`, `previous` (when its id last opened a window) and
        `is_repeat`. An outcome has `y`, `reported` and `previous_y`; an unmatched one has its own
        row. Spark sorts by id in order to join, so finding repeats costs no further shuffle.
        """
        forecasts, outcomes = self._forecasts(since, stop, more), self._reports(since, end)
        # An id that is used again takes no outcome from before that use.
        opened = f"if(previous IS NULL, {-MAX_SECONDS}D, t)"
        return forecasts.join(
            outcomes,
            F.expr(f"""
                id = outcome_id AND NOT is_repeat
                AND reported BETWEEN {opened} AND t + {self.window}D
                AND (previous_reported IS NULL OR previous_reported < {opened})"""),
            "full",
        )

    def open_outcomes(self, issued_before: float, start: float, end: float) -> pa.Table:
        """Row by row, the outcomes of forecasts that a replay on one machine left open."""
        rows = self.joined(issued_before - self.window, issued_before, end)
        rows = rows.where(F.col("t").isNotNull() & (F.col("reported") >= start))
        return rows.select("id", "t", "y", "reported").orderBy("reported", "id", "t").toArrow()

    def _forecasts(self, since: float, stop: float, more: tuple[Column, ...]) -> DataFrame:
        df, c = self.forecasts, self.columns
        rows = df.where(self.time.within(since, stop) | self.time.is_unusable).select(
            self._ids[0].alias("id"),
            self.time.seconds.alias("t"),
            doubles_of(df, c.score[0], "score").alias("p"),
            *([keys_of(df, c.model, "model").alias("model")] if c.model else []),
            *more,
        )
        rows = rows.where("p IS NOT NULL")
        # Rows have no order, so the score settles a tie in time.
        uses = Window.partitionBy("id").orderBy("t", "p")
        if c.model:
            rows, uses = rows.repartition("id"), uses.partitionBy("id", "model")
        earlier = F.collect_list("t").over(uses.rowsBetween(Window.unboundedPreceding, -1))
        # A retry opens no window.
        opening = f"(opened, u) -> if(u <= opened + {self.window}D, opened, u)"
        rows = rows.withColumn("previous", earlier)
        rows = rows.withColumn("previous", F.expr(f"aggregate(previous, NULL::DOUBLE, {opening})"))
        return rows.withColumn("is_repeat", F.expr(f"(t <= previous + {self.window}D) IS TRUE"))

    def _reports(self, since: float, end: float) -> DataFrame:
        """The outcomes, from one window before `since`: one may be timed before its forecast."""
        df, names, reported = self._outcomes, self.columns.outcome, self._reported
        y = doubles_of(df, names[0], "outcome") if names else F.lit(1.0)
        rows = df.where(reported.within(since - self.window, end) | reported.is_unusable).select(
            self._ids[1].alias("outcome_id"), y.alias("y"), reported.seconds.alias("reported")
        )
        reports = Window.partitionBy("outcome_id").orderBy(F.asc_nulls_last("reported"), "y")
        return rows.where("y IS NOT NULL AND NOT isnan(y)").withColumns(
            {f"previous_{name}": F.lag(name).over(reports) for name in ("y", "reported")}
        )


def _as_text(ids: Column, kind: types.DataType) -> Column:
    """Ids as text, so that 17, 17.00 and " 17" all match. A blank is NULL."""
    text = ids.cast("string")
    if isinstance(kind, types.DecimalType):
        text = F.regexp_replace(text, r"\.0+$", "")
    return F.nullif(F.trim(text), F.lit(""))


class _Time:
    """A column of times, as seconds since 1970. One with no zone is UTC."""

    def __init__(self, df: DataFrame, name: str, argument: str) -> None:
        self._column, self._type = column_of(name), type_of(df, name, argument)
        self.has_dates = not isinstance(self._type, types.NumericType)
        if isinstance(self._type, types.TimestampType):
            self.seconds = F.unix_micros(self._column) / 1e6
        elif isinstance(self._type, types.TimestampNTZType | types.DateType):
            epoch, local = F.expr("timestamp_ntz'1970-01-01'"), self._column.cast("timestamp_ntz")
            self.seconds = F.timestamp_diff("MICROSECOND", epoch, local) / 1e6
        elif isinstance(self._type, types.NumericType):
            self.seconds = self._column.cast("double")
        else:
            raise TypeError(
                f"{argument} is {name!r}, of type {self._type.simpleString()}: "
                "cast it to a timestamp, or to seconds"
            )

    def within(self, start: float, end: float) -> Column:
        """A filter on the stored column, so that Spark can skip files."""
        first, last = map(self._literal, (max(start, -MAX_SECONDS), end))
        return (self._column >= first) & (self._column < last)

    @property
    def is_unusable(self) -> Column:
        """A filter for NULL, NaN and milliseconds, which must not be hidden as future times."""
        if not self.has_dates:
            return self._column.isNull() | (self._column >= MAX_SECONDS)
        return self._column.isNull()

    def _literal(self, seconds: float) -> Column:
        if not self.has_dates:
            return F.lit(seconds)
        micros = math.ceil(seconds * 1e6 - 0.1)
        if isinstance(self._type, types.TimestampType):
            return F.timestamp_micros(F.lit(micros))
        moment = datetime.fromtimestamp(micros / 1e6, UTC).replace(tzinfo=None)
        return F.lit(moment.isoformat()).cast("timestamp_ntz")
