"""A correction for each segment, from one group-by and empirical Bayes."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, types

from driftcal.core.types import Floats
from driftcal.integrations.spark.columns import ColumnOrName, keys_of
from driftcal.integrations.spark.shrinkage import COUNT, EXPECTED, RESIDUAL, VARIANCE, odds_from
from driftcal.integrations.spark.sums import CheckedRows

MAX_SEGMENTS = 250_000
_TERMS = {COUNT: "1", EXPECTED: "p", VARIANCE: "p * (1 - p)", RESIDUAL: "y - p"}


def segment_corrections(
    df: DataFrame,
    *,
    outcome: ColumnOrName,
    segment: str,
    score: ColumnOrName = "calibrated",
    weight: ColumnOrName | None = None,
) -> DataFrame:
    """For each value of `segment`, the `odds` by which its forecasts should be multiplied.

    Each factor is shrunk toward 1 by empirical Bayes, the more so the fewer outcomes it has.

    Args:
        df: Calibrated forecasts, as `replay` returns them, with their outcomes.
        outcome: 0 to 1, or a boolean. NULL is pending, and is not learned.
        segment: The name of a column with at most 250,000 values. NULL is no segment.
        score: The forecasts to be corrected.
        weight: Each row counts as this many repeats of itself.
    """
    if not isinstance(segment, str):
        raise TypeError(f"segment is {segment!r}: it must be a name, for `calibrate` to join by")
    log = CheckedRows(df, keys_of(df, segment, "segment"), score, outcome, weight, pending=True)
    table = log.sums(list(_TERMS.values()), "0", MAX_SEGMENTS)
    if len(table) > MAX_SEGMENTS:
        raise ValueError(f"segment {segment!r} has over {MAX_SEGMENTS:,} values")
    sums = np.column_stack([table[_TERMS[column]] for column in sorted(_TERMS)])
    _remove_shared_error(sums)
    is_named = table["key"].is_valid()
    odds = odds_from(sums[is_named.to_numpy()])
    return df.sparkSession.createDataFrame(
        pa.table([table["key"].filter(is_named), odds], names=[segment, "odds"]),
        types.StructType().add(segment, log.key_type).add("odds", "double"),
    )


def _remove_shared_error(sums: Floats) -> None:
    """Remove the error common to all segments, which the calibrator itself corrects."""
    whole = sums.sum(axis=0)
    if whole[VARIANCE] > 0:
        shared = sums[:, VARIANCE] / whole[VARIANCE] * whole[RESIDUAL]
        sums[:, EXPECTED] += shared
        sums[:, RESIDUAL] -= shared
