"""A correction for each segment, from one group-by and empirical Bayes."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

from driftcal.core.types import Floats
from driftcal.integrations.spark.columns import ColumnOrName, keys_of
from driftcal.integrations.spark.shrinkage import EVENTS, EXPECTED, SURPRISE, VARIANCE, odds_from
from driftcal.integrations.spark.sums import Log

MAX_SEGMENTS = 250_000
_POOL_TERMS = {EVENTS: "1", EXPECTED: "p", VARIANCE: "p * (1 - p)", SURPRISE: "y - p"}


def segment_corrections(
    df: DataFrame,
    *,
    outcome: ColumnOrName,
    segment: str,
    score: ColumnOrName = "calibrated",
    weight: ColumnOrName | None = None,
) -> DataFrame:
    """For each value of `segment`, the `odds` by which its forecasts should be multiplied.

    Each is shrunk toward 1 by as much as its evidence, and the spread among all segments, call for.

    Args:
        df: Forecasts for the whole, as `replay` returns them, with their outcomes.
        outcome: 0 to 1, or a boolean. NULL is pending, and teaches nothing.
        segment: The name of a column with at most 250,000 values. NULL is no segment.
        score: The forecasts to be corrected.
        weight: Each row counts as this many repeats of itself.
    """
    if not isinstance(segment, str):
        raise TypeError(f"segment is {segment!r}: it must be a name, for `calibrate` to join by")
    log = Log(df, keys_of(df, segment, "segment"), score, outcome, weight, pending=True)
    table = log.sums(list(_POOL_TERMS.values()), "0", MAX_SEGMENTS)
    if len(table) > MAX_SEGMENTS:
        raise ValueError(f"segment {segment!r} has over {MAX_SEGMENTS:,} values")
    pools = np.column_stack([table[_POOL_TERMS[column]] for column in sorted(_POOL_TERMS)])
    _remove_shared_error(pools)
    is_named = table["key"].is_valid()
    odds = odds_from(pools[is_named.to_numpy()])
    return df.sparkSession.createDataFrame(
        pa.table([table["key"].filter(is_named), odds], names=[segment, "odds"]),
        types.StructType().add(segment, log.key_type).add("odds", "double"),
    )


def _remove_shared_error(pools: Floats) -> None:
    """An error that every segment has is the calibrator's to learn, and must not count twice."""
    whole = pools.sum(axis=0)
    if whole[VARIANCE] > 0:
        shared = pools[:, VARIANCE] / whole[VARIANCE] * whole[SURPRISE]
        pools[:, EXPECTED] += shared
        pools[:, SURPRISE] -= shared
