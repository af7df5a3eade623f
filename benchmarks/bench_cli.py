"""The command line's memory on a 50-million-row log, and a replay's cost beyond its calibrator."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import driftcal
from benchmarks.harness import Result, duration, race

ROWS = 50_000_000
ROW_GROUP = 1_000_000
STREAMING = ["auto", "mwu", "sgd", "ema", "online-platt", "streaming-isotonic"]

# A process inherits its parent's peak memory, so a small one stands between us and the command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
unit = 1 if sys.platform == "darwin" else 1024
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit)
"""


def stream(rows: int, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    p = rng.beta(2, 5, rows)
    return {"p": p, "y": rng.random(rows) < p**0.8, "time": rng.uniform(1.70e9, 1.73e9, rows)}


def write_log(path: Path, rows: int) -> None:
    with pq.ParquetWriter(path, pa.table(stream(1, 0)).schema) as writer:
        for seed in range(rows // ROW_GROUP):
            writer.write_table(pa.table(stream(ROW_GROUP, seed)))


def peak_memory(work: str, log: Path, *flags: str | Path) -> Result:
    command = ["-m", "driftcal.cli", "replay", log, "--score", "p", "--outcome", "y", *flags]
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command])
    elapsed = duration(time.perf_counter() - start)
    return Result(work, int(peak) / 1e6, " MB", at_most=1000, detail=f"in {elapsed}")


def overhead(batch_size: int) -> Result:
    log = stream(2000 * batch_size, 0)
    p, y = log["p"], log["y"].astype(float)

    def by_hand() -> None:
        calibrator = driftcal.AutoCalibrator()
        for start in range(0, p.size, batch_size):
            rows = slice(start, start + batch_size)
            calibrator.update(p[rows], y[rows])

    ours, theirs = race(lambda: driftcal.replay(p, y, batch_size=batch_size), by_hand, rounds=5)
    work = f"`replay` with its scoring, `auto`, batches of {batch_size}"
    detail = f"{duration(ours / 2000)} a batch"
    return Result(work, ours / theirs, "× the time of a bare loop of `update`", detail=detail)


def run() -> Iterator[Result]:
    yield from map(overhead, (1, 100))
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "log.parquet"), Path(folder, "out.parquet")
        write_log(log, ROWS)
        methods = [flag for name in STREAMING for flag in ("--method", name)]
        yield peak_memory(
            "`driftcal replay`, 50 million rows, six streaming methods", log, *methods
        )
        yield peak_memory(
            "`driftcal replay --time --out`, 50 million unsorted rows, `auto`",
            log,
            *("--time", "time", "--out", out),
        )
