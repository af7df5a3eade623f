"""A frozen map as a native expression."""

from pyspark.sql import DataFrame
from pyspark.sql.functions import broadcast, coalesce, col, expr, lit

from driftcal.core.frozen import FrozenMap
from driftcal.integrations.spark.columns import ColumnOrName, doubles_of, keys_of
from driftcal.integrations.sql import to_sql


def calibrate(
    df: DataFrame, frozen: FrozenMap, *, score: ColumnOrName, corrections: DataFrame | None = None
) -> DataFrame:
    """`df` with a `calibrated` column, NULL where the score is NULL, NaN or outside [0, 1].

    Args:
        df: A batch or a stream.
        frozen: What any binary calibrator's `freeze()` returned.
        score: The model's raw probability.
        corrections: What `segment_corrections` returned. A segment that it lacks is not corrected.
    """
    p = "_driftcal_score"
    forecasts = expr(to_sql(frozen, p, "spark"))
    df = (
        df.withColumn(p, doubles_of(df, score, "score")).withColumn("calibrated", forecasts).drop(p)
    )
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
