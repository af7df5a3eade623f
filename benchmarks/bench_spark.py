"""Learning and applying in Spark, beside the least that Spark could do with the same file."""

import os
import shutil
import tempfile
import tracemalloc
from collections.abc import Iterator

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import driftcal
from benchmarks.harness import Result, costs, race
from driftcal.core.grid import N_CELLS
from driftcal.integrations import spark

ROWS = 10_000_000
STEPS = 96
COLUMNS = {"score": "p", "outcome": "y", "step": "step"}


def run() -> Iterator[Result]:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
    }
    builder = SparkSession.builder.master("local[2]").config(map=settings)
    with builder.getOrCreate() as session, tempfile.TemporaryDirectory() as folder:
        session.sparkContext.setLogLevel("ERROR")
        log = write_log(session, ROWS, f"{folder}/large")
        yield from speed(log)
        yield nightly(session, ROWS, folder)
        small, large = (
            driver_peak(write_log(session, ROWS // 10, f"{folder}/small")),
            driver_peak(log),
        )
        yield Result(
            "`spark.learn`, peak Python memory on the driver",
            large / small,
            "× that for a tenth of the rows",
            at_most=1.25,
            detail=f"{large / 1e6:.2f} MB against {small / 1e6:.2f} MB",
        )


def write_log(session: SparkSession, rows: int, path: str) -> DataFrame:
    """Scores spread over the whole grid, so that no branch of the look-up can be predicted."""
    step = (F.col("id") * STEPS / rows).cast("int")
    scores = session.range(rows, numPartitions=4).select(
        step.alias("step"), (1 / (1 + F.exp(2 - 6 * F.randn(0)))).alias("p")
    )
    scores.withColumn("y", (F.rand(1) < F.col("p") * 0.8).cast("int")).write.parquet(path)
    return session.read.parquet(path)


def speed(log: DataFrame) -> Iterator[Result]:
    calibrator = driftcal.AutoCalibrator()
    spark.learn(calibrator, log, **COLUMNS)
    frozen = calibrator.freeze()

    def bare_group_by() -> object:
        groups = log.groupBy("step", (F.col("p") * N_CELLS).cast("int"))
        return groups.agg(F.count("*"), F.sum("y"), F.sum("p")).toArrow()

    learning, grouping = race(
        lambda: spark.learn(driftcal.AutoCalibrator(), log, **COLUMNS), bare_group_by, rounds=9
    )
    work = f"{ROWS:,} rows"
    yield costs(
        f"`spark.learn`, {work}, {STEPS} steps", learning, grouping, "a bare group-by", 1.25
    )
    applying, scanning = race(
        lambda: spark.calibrate(log, frozen, score="p").agg(F.sum("calibrated")).collect(),
        lambda: log.agg(F.sum("p")).collect(),
        rounds=5,
    )
    yield costs(f"`spark.calibrate`, {work}", applying, scanning, "a bare scan", 3)


def nightly(session: SparkSession, rows: int, folder: str) -> Result:
    """Four days of forecasts, with a window of three. A tenth are reported as positives."""
    start, day = 1_699_920_000, 86_400
    log = session.range(rows, numPartitions=4).select(
        F.xxhash64("id").alias("id"),
        (start + F.col("id") * 4 * day / rows).alias("at"),
        (1 / (1 + F.exp(2.5 - F.randn(0)))).alias("p"),
    )
    log.write.parquet(f"{folder}/forecasts")
    forecasts = session.read.parquet(f"{folder}/forecasts")
    reported = (F.col("at") + F.rand(2) * 2 * day).alias("reported")
    forecasts.where(F.rand(1) < F.col("p")).select("id", reported).write.parquet(
        f"{folder}/outcomes"
    )
    outcomes = session.read.parquet(f"{folder}/outcomes")
    columns = {"id": "id", "score": "p", "time": "at", "outcome_time": "reported"}
    settings = {"window": "3d", "unreported": "negative", "as_of": start + 3 * day}
    spark.update(f"{folder}/before", forecasts, outcomes, **columns, **settings)

    def night() -> None:
        shutil.copy(f"{folder}/before", f"{folder}/state")
        spark.update(f"{folder}/state", forecasts, outcomes, as_of=start + 4 * day)

    def bare() -> object:
        periods = (F.floor(F.col(name) / (day / 16)) for name in ("at", "reported"))
        groups = forecasts.join(outcomes, "id", "left").groupBy(*periods, F.floor(F.col("p") * 50))
        return groups.agg(F.count("*"), F.sum("p")).toArrow()

    ours, theirs = race(night, bare, rounds=3)
    return costs(
        f"`spark.update`, {rows:,} forecasts", ours, theirs, "a bare join and group-by", 1.5
    )


def driver_peak(log: DataFrame) -> int:
    """All that the executors return passes through here."""
    tracemalloc.start()
    spark.learn(driftcal.AutoCalibrator(), log, **COLUMNS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
