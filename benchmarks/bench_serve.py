"""The service against a bare endpoint that only parses each request and commits it.

The bare endpoint has the same server, settings and parser, and commits with the same fsync. It
keeps a whole request as one row, which is the least that it could write. Both run as processes on
loopback, and take turns under the same load.
"""

import asyncio
import itertools
import json
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, duration

ROUNDS, SECONDS = 6, 1.0
LOADS = [  # Events a request, connections, and the share of the bare throughput to reach.
    (1, 32, 0.6),
    (1000, 8, 0.6),
    (1, 1, None),
    (1000, 1, None),
]


def serve_bare(folder: str, port: int) -> None:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from pydantic import TypeAdapter

    from driftcal.serve.app import SERVER_SETTINGS
    from driftcal.serve.schemas import Batch, Forecast, Outcome, Probability

    db = sqlite3.connect(Path(folder, "bare.db"), isolation_level=None, check_same_thread=False)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "CREATE TABLE requests (body BLOB)"
    )
    schemas = {
        "forecasts": TypeAdapter(Batch[Forecast[Probability]]),
        "outcomes": TypeAdapter(Batch[Outcome]),
    }
    app, disk = FastAPI(), ThreadPoolExecutor(1)

    @app.post("/v1/streams/bench/{kind}")
    async def take(kind: str, request: Request) -> Response:
        body = await request.body()
        schemas[kind].validate_json(body)
        insert = "INSERT INTO requests VALUES (?)"
        await asyncio.get_running_loop().run_in_executor(disk, db.execute, insert, [body])
        return Response(b"{}", media_type="application/json")

    uvicorn.run(app, host="127.0.0.1", port=port, **SERVER_SETTINGS)


@contextmanager
def started(*command: str) -> Iterator[int]:
    """Run a server, with a stream whose windows close and teach during the run. Yields its port."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-m", *command, "--data", folder, "--port", str(port)]
        with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as server:
            try:
                while not _created(port):
                    if server.poll() is not None:
                        raise RuntimeError(f"{' '.join(arguments)} did not start")
                    time.sleep(0.1)
                yield port
            finally:
                server.kill()


def _created(port: int) -> bool:
    client = HTTPConnection("127.0.0.1", port)
    try:
        client.request("PUT", "/v1/streams/bench", '{"window": "3s"}')
    except ConnectionRefusedError:
        return False
    client.getresponse().read()
    client.close()
    return True


async def drive(port: int, size: int, connections: int) -> tuple[float, list[float]]:
    """Send new forecasts, then their outcomes. Returns requests a second, and each one's time."""
    random = np.random.default_rng(0)
    scores = random.beta(1, 9, size)
    columns = {
        "forecasts": ("p", scores.round(6).tolist()),
        "outcomes": ("y", (random.random(size) < 1.5 * scores).astype(int).tolist()),
    }
    bodies = {
        kind: json.dumps(
            {"events": [{"id": f"@-{row}", field: value} for row, value in enumerate(values)]}
        ).encode()
        for kind, (field, values) in columns.items()
    }
    serials, latencies = itertools.count(time.time_ns()), []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while time.perf_counter() < start + SECONDS:
            prefix = b"%x" % next(serials)
            for kind, template in bodies.items():
                body = template.replace(b"@", prefix)
                head = f"POST /v1/streams/bench/{kind} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
                sent = time.perf_counter()
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                reply = await reader.readuntil(b"\r\n\r\n")
                if not reply.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"a request failed: {reply!r}")
                await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
                latencies.append(time.perf_counter() - sent)
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(connections)))
    return len(latencies) / (time.perf_counter() - start), latencies


def run() -> Iterator[Result]:
    with started("driftcal.cli", "serve") as ours, started("benchmarks.bench_serve") as bare:
        for size, connections, target in LOADS:
            rates, latencies = {ours: [], bare: []}, {ours: [], bare: []}
            for _, port in itertools.product(range(ROUNDS), (ours, bare)):
                rate, times = asyncio.run(drive(port, size, connections))
                rates[port].append(size * rate)
                latencies[port] += times
            our_rate, bare_rate = (np.mean(each) for each in rates.values())
            our_p99, bare_p99 = (duration(np.quantile(each, 0.99)) for each in latencies.values())
            yield Result(
                f"Requests of {size:,}, {connections} at a time",
                our_rate / bare_rate,
                "× the throughput of a bare endpoint",
                at_least=target,
                detail=f"{our_rate:,.0f} against {bare_rate:,.0f} events/s; "
                f"p99 {our_p99} against {bare_p99}",
            )


if __name__ == "__main__":  # The bare server, given --data FOLDER --port N.
    serve_bare(sys.argv[2], int(sys.argv[4]))
