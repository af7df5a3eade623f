"""Learning from tallies that the executors compute, in time order on the driver."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, types
from pyspark.sql.functions import broadcast, col, expr, lit

from driftcal.calibrators.auto.binary import AutoCalibrator
from driftcal.core import checks
from driftcal.core.grid import N_CELLS
from driftcal.core.tally import Tally
from driftcal.export.sql import spark_grid
from driftcal.integrations.spark.columns import ColumnOrName, doubles_of, keys_of
from driftcal.integrations.spark.sums import CheckedRows

MAX_STEPS = 25_000
_TALLY_TERMS = ["1", "y", "p"]


def learn(
    calibrator: AutoCalibrator,
    df: DataFrame,
    *,
    score: ColumnOrName,
    outcome: ColumnOrName,
    step: ColumnOrName | None = None,
    weight: ColumnOrName | None = None,
) -> None:
    """Learn one tally for each value of `step`, in ascending order. An error changes nothing.

    Args:
        calibrator: One that has `learn_tally`. It is changed in place.
        df: The log, in any order and any partitions.
        score: The model's raw probability.
        outcome: 0 to 1, or a boolean. NULL is refused.
        step: Such as the hour, with at most 25,000 values. Without it, the log is one step.
        weight: Each row counts as this many repeats of itself.

    Raises:
        ValueError: Some rows are invalid. The message counts them, and quotes a value.
    """
    check_learns_tallies(calibrator)
    for tally in _Steps(df, score, outcome, step, weight, pending=False):
        calibrator.learn_tally(tally)


def replay(
    calibrator: AutoCalibrator,
    df: DataFrame,
    *,
    score: ColumnOrName,
    outcome: ColumnOrName,
    step: ColumnOrName,
    weight: ColumnOrName | None = None,
    delay: int = 0,
) -> DataFrame:
    """As `learn`, and return `df` with a `calibrated` column that uses only earlier steps.

    A row whose outcome is NULL is pending: it gets a forecast, but is not learned. With `delay`,
    each step's outcomes are withheld while that many more steps are forecast.
    """
    check_learns_tallies(calibrator)
    checks.check_count(delay, "delay", 0)
    own_key, key, intercepts, slopes, p = (
        f"_driftcal_{name}" for name in ("own_step", "step", "intercepts", "slopes", "score")
    )
    # As a column, since a join's condition cannot hold every expression; and before any learning.
    rows = df.withColumn(own_key, keys_of(df, step, "step"))
    rows = rows.withColumn(p, doubles_of(df, score, "score"))
    steps = _Steps(df, score, outcome, step, weight, pending=True)
    lines = np.empty((2, len(steps.values), N_CELLS))
    waiting: deque[tuple[Tally, int]] = deque()
    for position, tally in enumerate(steps):
        lines[:, position] = spark_grid.lines_on_grid(calibrator.freeze())
        waiting.append((tally, calibrator.n_seen))
        if len(waiting) > delay:
            calibrator.learn_tally(*waiting.popleft())
    for tally, as_of in waiting:
        calibrator.learn_tally(tally, as_of)

    doubles = types.ArrayType(types.DoubleType(), containsNull=False)
    offsets = np.arange(0, lines[0].size + 1, N_CELLS)
    columns = [steps.values, *(pa.ListArray.from_arrays(offsets, part.ravel()) for part in lines)]
    maps = df.sparkSession.createDataFrame(
        pa.table(columns, names=[key, intercepts, slopes]),
        types.StructType().add(key, steps.type).add(intercepts, doubles).add(slopes, doubles),
    )
    return (
        rows.join(broadcast(maps), col(own_key) == col(key), "left")
        .withColumn("calibrated", expr(spark_grid.interpolate(p, intercepts, slopes)))
        .drop(own_key, key, intercepts, slopes, p)
    )


def check_learns_tallies(calibrator: object) -> None:
    """Refuse a calibrator that needs the rows themselves."""
    if not hasattr(calibrator, "learn_tally"):
        raise TypeError(
            f"a {type(calibrator).__name__} has no learn_tally, and Spark learns from tallies: "
            "use driftcal.AutoCalibrator"
        )


class _Steps:
    """A log's steps: their `values` in rising order, and on iteration a tally for each."""

    def __init__(
        self,
        df: DataFrame,
        score: ColumnOrName,
        outcome: ColumnOrName,
        step: ColumnOrName | None,
        weight: ColumnOrName | None,
        *,
        pending: bool,
    ) -> None:
        key = lit(0) if step is None else keys_of(df, step, "step")
        log = CheckedRows(df, key, score, outcome, weight, pending=pending)
        log.require_keys(f"step {step!r} must have a value")
        table = log.sums(_TALLY_TERMS, spark_grid.cell_of("p"), MAX_STEPS * N_CELLS)
        self._table = table.sort_by("key")
        runs = pc.value_counts(self._table["key"])
        self.type, self.values = log.key_type, runs.field("values")
        self._ends = np.cumsum(runs.field("counts"))
        if len(self.values) > MAX_STEPS:
            raise ValueError(
                f"step {step!r} has over {MAX_STEPS:,} values: make it coarser, as with "
                "date_trunc('hour', time), or pass the log in parts"
            )

    def __iter__(self) -> Iterator[Tally]:
        cells, rows = self._table["part"].to_numpy(), self._table["rows"].to_numpy()
        terms = np.stack([self._table[term].to_numpy() for term in _TALLY_TERMS])
        for start, end in pairwise([0, *self._ends]):
            sums = np.zeros((len(terms), N_CELLS))
            sums[:, cells[start:end]] = terms[:, start:end]
            weight, positives, score_sum = sums
            yield Tally(weight, positives, score_sum, rows[start:end].sum())
