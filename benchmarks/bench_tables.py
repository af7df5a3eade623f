"""A two-table replay beside DuckDB's own join and sort, and a night's update beside its history."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench_cli import MEASURE
from benchmarks.harness import Result, costs, race
from driftcal import tables

ROWS, DAYS = 50_000_000, 50
NIGHT_ROWS, SHORT_HISTORY, LONG_HISTORY = 50_000, 12, 120
START, DAY = 1_699_920_000, 86_400
COLUMNS = {"id": "id", "score": "p", "time": "at", "outcome": "y", "outcome_time": "reported"}


def write_days(folder: Path, days: int, per_day: int) -> None:
    """Every forecast has an outcome within two days. Neither table is sorted within its day."""
    rng, waiting = np.random.default_rng(0), []
    for day in range(days):
        ids = (day * per_day + np.arange(per_day)) * 2_654_435_761 % 2**40
        p, at = rng.beta(2, 5, per_day), START + (day + rng.random(per_day)) * DAY
        reported = at + rng.uniform(0, 2 * DAY, per_day)
        outcomes = pa.table({"id": ids, "y": rng.random(per_day) < p**0.8, "reported": reported})
        waiting = [*waiting[-2:], outcomes]
        recent = pa.concat_tables(waiting)
        landed = recent.filter((recent["reported"].to_numpy() - START) // DAY == day)
        forecasts = pa.table({"id": ids, "p": p, "at": at})
        for name, rows in (("forecasts", forecasts), ("outcomes", landed)):
            (partition := folder / name / f"day={day:03}").mkdir(parents=True)
            pq.write_table(rows, partition / "part-0.parquet")


def join_and_sort(folder: Path) -> None:
    """With all the memory that DuckDB wants."""
    query = f"""
        SELECT id, p, "at", y, reported FROM '{folder}/forecasts/*/*.parquet'
        LEFT JOIN '{folder}/outcomes/*/*.parquet' USING (id) ORDER BY "at" """
    with duckdb.connect(config={"temp_directory": str(folder / "spill")}) as connection:
        connection.execute("SET enable_progress_bar = false")
        for _ in connection.sql(query).to_arrow_reader():
            pass


def replay_command(folder: Path) -> int:
    """Returns its peak memory."""
    flags = [f"--{name.replace('_', '-')}={column}" for name, column in COLUMNS.items()]
    command = ["-m", "driftcal.cli", "replay", folder / "forecasts", *flags, "--window", "2d"]
    command += ["--outcomes", folder / "outcomes", "--save", folder / "state"]
    return int(subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command]))


def replay(folder: Path, rows: int) -> Iterator[Result]:
    write_days(folder / "small", 8, 2000)
    replay_command(folder / "small")  # Compiles the kernels.
    write_days(folder, DAYS, rows // DAYS)
    started = time.perf_counter()
    join_and_sort(folder)
    joined = time.perf_counter()
    peak = replay_command(folder)
    ours, work = time.perf_counter() - joined, f"`driftcal replay --outcomes`, {rows:,} forecasts"
    yield costs(work, ours, joined - started, "DuckDB's join and sort", 5)
    yield Result(f"{work}, peak memory", peak / 1e6, " MB", at_most=2000)


def update(folder: Path, per_day: int) -> Result:
    def night_after(days: int):
        own = folder / str(days)
        write_days(own, days + 1, per_day)
        both, last = (own / "forecasts", own / "outcomes"), START + days * DAY
        tables.replay(
            *both, **COLUMNS, window="2d", batch_size=1000, as_of=last, save=own / "before"
        )

        def night() -> None:
            shutil.copy(own / "before", own / "state")
            tables.update(own / "state", *both, as_of=last + DAY)

        return night

    long, short = race(night_after(LONG_HISTORY), night_after(SHORT_HISTORY), rounds=3)
    work = f"`update`, a night of {per_day:,} forecasts after {LONG_HISTORY} days"
    return costs(work, long, short, f"one after {SHORT_HISTORY} days", 1.25)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        yield update(Path(folder), NIGHT_ROWS)
        yield from replay(Path(folder), ROWS)
