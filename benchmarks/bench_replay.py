"""The time and memory of replaying a large log, and a night's update beside its history."""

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

from benchmarks.harness import Result, costs, duration, race
from driftcal import tables

ROWS, DAYS = 20_000_000, 20
NIGHT_ROWS, SHORT_HISTORY, LONG_HISTORY = 50_000, 12, 120
START, DAY = 1_699_920_000, 86_400
COLUMNS = {"id": "id", "score": "p", "time": "at", "outcome": "y", "outcome_time": "reported"}

# A process inherits its parent's peak memory, so a small one stands between us and the command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def peak_memory(*arguments: str | Path) -> int:
    """Of a `driftcal` command, in bytes."""
    command = [sys.executable, "-m", "driftcal.cli", *arguments]
    return int(subprocess.check_output([sys.executable, "-c", MEASURE, *command]))


def one_table(folder: Path, rows: int) -> Result:
    rng = np.random.default_rng(0)
    p, at = rng.beta(2, 5, rows), rng.uniform(START, START + 365 * DAY, rows)
    pq.write_table(
        pa.table({"p": p, "y": rng.random(rows) < p**0.8, "at": at}), folder / "log.parquet"
    )
    flags = "--score", "p", "--outcome", "y", "--time", "at", "--out", folder / "out.parquet"
    started = time.perf_counter()
    peak = peak_memory("replay", folder / "log.parquet", *flags)
    work = f"`driftcal replay --time --out`, {rows:,} unsorted rows, peak memory"
    detail = f"in {duration(time.perf_counter() - started)}"
    return Result(work, peak / 1e6, " MB", at_most=1000, detail=detail)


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
    flags += ["--window", "2d", "--outcomes", folder / "outcomes", "--save", folder / "state"]
    return peak_memory("replay", folder / "forecasts", *flags)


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
        yield one_table(Path(folder), ROWS)
        yield from replay(Path(folder), ROWS)
