"""Applying a frozen map as a native Spark expression."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.functions import broadcast, coalesce, col, expr, lit

from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.export.pieces import Renames, check_frozen, is_numeric, sources_of, unscaled
from driftcal.export.sql.dialects import DIALECTS
from driftcal.export.sql.forecast import Forecast
from driftcal.integrations.spark.columns import ColumnOrName, doubles_of, keys_of


def calibrate(
    df: DataFrame,
    frozen: FrozenMap,
    *,
    score: ColumnOrName,
    corrections: DataFrame | None = None,
    columns: Renames | None = None,
) -> DataFrame:
    """`df` with a `calibrated` column, NULL where the score is NULL, NaN or outside [0, 1].

    Args:
        df: A batch or a stream.
        frozen: What any binary calibrator's `freeze()` returned.
        score: The model's raw probability.
        corrections: What `segment_corrections` returned. A segment that it lacks is not corrected.
        columns: A map with context reads each of its columns by name, and the version from
            "model". Give another name for any of them here, or None if `df` lacks it.
    """
    check_frozen(frozen)
    p, sources = "_driftcal_score", {}
    added = {p: doubles_of(df, score, "score")}
    for place, (name, source) in enumerate(sources_of(frozen, columns).items()):
        read = doubles_of if is_numeric(frozen, name) else keys_of
        sources[name] = f"_driftcal_column_{place}"
        added[sources[name]] = read(df, source, f"columns[{name!r}]")
    may_join = isinstance(unscaled(frozen), ContextMap)
    forecast = Forecast(DIALECTS["spark"], frozen, p, sources, may_join)
    df = df.withColumns(added)
    for alias, key, keys, numbers in forecast.joins:
        table = df.sparkSession.createDataFrame(pa.table({"entry": keys, **numbers}))
        packed = table.selectExpr(f"struct(*) AS {alias}")  # So that no name of df's is repeated.
        df = df.join(broadcast(packed), expr(f"{alias}.entry = {key}"), "left")
    df = df.withColumn("calibrated", expr(forecast.expression))
    df = df.drop(*added, *(join.alias for join in forecast.joins))
    return df if corrections is None else _corrected(df, corrections)


def _corrected(df: DataFrame, corrections: DataFrame) -> DataFrame:
    if corrections.columns[1:] != ["odds"]:
        raise ValueError(
            f"corrections has the columns {corrections.columns}, not a segment and then 'odds'"
        )
    segment = keys_of(df, corrections.columns[0], "the segment of corrections")
    key, odds, q = "_driftcal_segment", "_driftcal_odds", col("calibrated")
    scaled = coalesce(odds, lit(1.0)) * q
    return (
        df.join(broadcast(corrections.toDF(key, odds)), segment == col(key), "left")
        .withColumn("calibrated", scaled / (1 - q + scaled))
        .drop(key, odds)
    )
