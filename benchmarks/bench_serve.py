"""The service against a bare endpoint that only parses each request and commits it.

The bare endpoint has the same server, settings and schemas, and commits with the same fsync. It
keeps a whole request as one row, which is the least that it could write. It has none of the
service's tuning: SQLite's page size, Python's garbage collector, and checking events by column.
Both run as processes on loopback, and take turns under the same load. Windows close and teach
during the run.
"""

import asyncio
import itertools
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, duration
from benchmarks.servers import Server, bodies, drive, started
from tests.postgres import running_postgres

ROUNDS, SECONDS = 5, 1.0
BARE = ("benchmarks.bench_serve",)
# Events a request, connections, and the share of the bare throughput to reach.
ON_SQLITE = [(1, 32, 0.6), (1000, 8, 0.8)]
ON_POSTGRES = [(1, 32, 0.6), (1000, 8, 0.6)]
RELAYED = [(1000, 8, None)]


def sqlite_inserter(folder: str) -> tuple[ThreadPoolExecutor, Callable[[bytes], object]]:
    db = sqlite3.connect(Path(folder, "bare.db"), isolation_level=None, check_same_thread=False)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "CREATE TABLE requests (body BLOB)"
    )
    return ThreadPoolExecutor(1), lambda body: db.execute("INSERT INTO requests VALUES (?)", [body])


def postgres_inserter(url: str) -> tuple[ThreadPoolExecutor, Callable[[bytes], object]]:
    """Four connections, so that the database can commit several requests with one fsync."""
    import psycopg

    with psycopg.connect(url) as db:
        db.execute("CREATE TABLE requests (body BYTEA)")
        db.execute("ALTER TABLE requests ALTER body SET STORAGE EXTERNAL")
    own = threading.local()

    def connect() -> None:
        own.db = psycopg.connect(url, autocommit=True)

    threads = ThreadPoolExecutor(4, initializer=connect)
    return threads, lambda body: own.db.execute("INSERT INTO requests VALUES (%b)", [body])


def serve_bare(data: str, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from pydantic import TypeAdapter

    from driftcal.serve.app import SERVER_SETTINGS
    from driftcal.serve.schemas import Forecasts, Outcomes, Probability

    threads, insert = postgres_inserter(data) if "://" in data else sqlite_inserter(data)
    schemas = {
        "forecasts": TypeAdapter(Forecasts[Probability]),
        "outcomes": TypeAdapter(Outcomes),
    }
    app = FastAPI()

    @app.post("/v1/streams/bench/{kind}")
    async def take(kind: str, request: Request) -> Response:
        body = await request.body()
        schemas[kind].validate_json(body)
        await asyncio.get_running_loop().run_in_executor(threads, insert, body)
        return Response(b"{}", media_type="application/json")

    uvicorn.run(app, host="127.0.0.1", port=port, **SERVER_SETTINGS)


def compare(
    setting: str, ours: Server, bare: Server, loads: list[tuple[int, int, float | None]]
) -> Iterator[Result]:
    ours.create("bench", "3s")
    for size, connections, target in loads:
        rates, latencies = {ours: [], bare: []}, {ours: [], bare: []}
        for _, server in itertools.product(range(ROUNDS), (ours, bare)):
            rate, times = asyncio.run(drive(server.port, bodies(size), connections, SECONDS))
            rates[server].append(size * rate)
            latencies[server] += times
        our_rate, bare_rate = (np.mean(each) for each in rates.values())
        our_p99, bare_p99 = (duration(np.quantile(each, 0.99)) for each in latencies.values())
        yield Result(
            f"{setting}: requests of {size:,}, {connections} at a time",
            our_rate / bare_rate,
            "× the throughput of a bare endpoint",
            at_least=target,
            detail=f"{our_rate:,.0f} against {bare_rate:,.0f} events/s; "
            f"p99 {our_p99} against {bare_p99}",
        )


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as data, started(data) as ours, started(data, BARE) as bare:
        yield from compare("SQLite", ours, bare, ON_SQLITE)
    with running_postgres() as database:
        url = database.new_database()
        with started(url) as holder, started(url, BARE) as bare:
            yield from compare("PostgreSQL", holder, bare, ON_POSTGRES)
            with started(url) as other:
                yield from compare("PostgreSQL, by way of a second server", other, bare, RELAYED)


if __name__ == "__main__":  # The bare server, given --data ADDRESS --port N.
    serve_bare(sys.argv[2], int(sys.argv[4]))
