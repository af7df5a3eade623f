"""The service at its limits, and what a billion forecasts a day would need of it.

`PENDING=1000000 STREAMS=100 python -m benchmarks fleet` is a quick trial.
"""

import asyncio
import json
import math
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, duration, race
from benchmarks.servers import Server, bodies, drive, random_context, started
from driftcal import LiveCalibrator
from driftcal.client import Client
from driftcal.core.state.saveable import restore
from driftcal.core.state.storage import read_state
from driftcal.serve.store.sqlite import FILE_NAME
from driftcal.serve.stream import _IDLE_LOG_PER_SNAPSHOT
from tests.postgres import running_postgres

PENDING = int(os.environ.get("PENDING", 10_000_000))
STREAMS = int(os.environ.get("STREAMS", 1000))
SAMPLE = 200_000

A_DAY, PEAK_OVER_MEAN, WINDOW_DAYS = 1e9, 3, 3


def fill(server: Server) -> None:
    for start in range(0, PENDING, 10_000):
        events = [{"id": row, "p": 0.3} for row in range(start, start + 10_000)]
        server.request("POST", "/v1/streams/large/forecasts", {"events": events})


def copy(server: Server, data: str) -> None:
    """Grow the log until the stream has had a snapshot at full size, then download its state."""

    def snapshot_number() -> int:
        with closing(sqlite3.connect(Path(data, FILE_NAME))) as db:
            return db.execute("SELECT snapshot FROM streams WHERE name = 'large'").fetchone()[0]

    padded = b'{"events": []}'.ljust(2**19)
    while snapshot_number() <= PENDING // 10_000:
        asyncio.run(drive(server.port, {"outcomes": padded}, 1, 0.2, "large"))
        time.sleep(0.2)
    time.sleep(5)  # The old log is being swept.
    server.connection.close()
    server.connection.request("GET", "/v1/streams/large/state")
    download = server.connection.getresponse()
    while download.read(2**20):
        pass


def pauses() -> Iterator[Result]:
    """A small stream with a 5 s window has steady traffic, beside a large one."""
    with (
        tempfile.TemporaryDirectory() as data,
        started(data) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        server.create("large", "1d")
        server.create("small", "5s")
        for what, work in [
            (f"a stream that grows to {PENDING:,} pending", lambda: fill(server)),
            ("its snapshot and download", lambda: copy(server, data)),
        ]:
            working, waits = pool.submit(work), []
            while not working.done():
                waits += asyncio.run(drive(server.port, bodies(1), 1, 0.5, "small"))[1]
            working.result()
            skipped = json.loads(server.request("GET", "/v1/streams/small"))["skipped"]
            detail = f"p99 {duration(np.quantile(waits, 0.99))}; {skipped} windows skipped so far"
            yield Result(
                f"Longest request beside {what}", 1000 * max(waits), " ms", None, 250, detail
            )


def stop() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as data, started(data) as server:
        for number in range(STREAMS):
            server.create(f"s{number}", "1h")
        for number in range(STREAMS):
            server.request(
                "POST", f"/v1/streams/s{number}/forecasts", {"events": [{"id": 1, "p": 0.5}]}
            )
        start = time.perf_counter()
        server.process.terminate()
        if server.process.wait():
            raise RuntimeError("the server did not stop cleanly")
        yield Result(f"A stop with {STREAMS:,} streams", time.perf_counter() - start, " s", None, 3)


def takeover() -> Iterator[Result]:
    with running_postgres() as database, started(url := database.new_database()) as holder:
        holder.create("bench", "1d")
        send_sample(holder, "order")
        with started(url) as successor:
            holder.process.kill()
            start = time.perf_counter()
            successor.request(
                "POST", "/v1/streams/bench/forecasts", {"events": [{"id": 1, "p": 0.5}]}
            )
            work = f"Taking over a killed server's stream of {SAMPLE:,} open windows"
            yield Result(work, time.perf_counter() - start, " s", at_most=10)


def send_sample(server: Server, prefix: str, size: int = SAMPLE) -> None:
    random = np.random.default_rng(0)
    with Client(server.url) as client:
        stream = client.stream("bench")
        for start in range(0, size, 1000):
            ids, p = (
                [f"{prefix}-{row:012}" for row in range(start, start + 1000)],
                random.beta(1, 9, 1000),
            )
            stream.issue(ids, p, context=random_context(random, 1000))
            stream.resolve(ids, random.random(1000) < p)


def a_billion_a_day() -> Iterator[Result]:
    """Measured costs of a forecast with three columns of context and its outcome, multiplied up."""
    import psycopg

    with running_postgres() as database, started(url := database.new_database()) as server:

        def wal_of(prefix: str, size: int = 10_000) -> float:
            with psycopg.connect(url, autocommit=True) as db:
                [start] = db.execute("SELECT pg_current_wal_lsn()").fetchone()
                send_sample(server, prefix, size)
                [wal] = db.execute("SELECT pg_current_wal_lsn() - %s::pg_lsn", [start]).fetchone()
            return float(wal) / size

        def costs() -> np.ndarray:
            seconds = server.metric("process_cpu_seconds_total")
            state = server.request("GET", "/v1/streams/bench/state")
            return np.array([seconds, len(state)])

        server.create("bench", "1d")
        send_sample(server, "first")  # What a stream costs however small it is does not count.
        before = costs()
        send_sample(server, "order")
        seconds, state_bytes = (costs() - before) / SAMPLE
        state = server.request("GET", "/v1/streams/bench/state")
        loading = race(lambda: restore(read_state(BytesIO(state))), rounds=5)[0] / (2 * SAMPLE)
        # The least is the log's alone. Snapshots come too seldom to sample, so add their most.
        log_bytes = min(map(wal_of, ("again", "extra", "final")))
        wal_bytes = log_bytes * (1 + 1 / _IDLE_LOG_PER_SNAPSHOT)

    peak, pending = PEAK_OVER_MEAN * A_DAY / 86_400, WINDOW_DAYS * A_DAY
    most = LiveCalibrator(1).max_pending
    for what, value, unit, detail in [
        ("processor time", peak * seconds, " cores at the peak", f"{duration(seconds)} a forecast"),
        (
            "PostgreSQL's WAL",
            peak * wal_bytes / 1e6,
            " MB/s at the peak",
            f"{log_bytes:.0f} bytes a forecast, and at most {wal_bytes:,.0f} with snapshots",
        ),
        (
            "open windows",
            pending * state_bytes / 1e9,
            " GB of state",
            f"{state_bytes:.0f} bytes a forecast",
        ),
        ("streams", math.ceil(pending / most), " at least", f"{most:,} open windows in each"),
        ("loading a full stream's snapshot", most * loading, " s", f"{duration(loading)} a window"),
    ]:
        yield Result(f"A billion a day: {what}", value, unit, detail=detail)


def run() -> Iterator[Result]:
    yield from pauses()
    yield from stop()
    yield from takeover()
    yield from a_billion_a_day()
