"""The service under test: in this process on a clock set by hand, or as the real command."""

import io
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from driftcal import FrozenMap
from driftcal.core.state.saveable import restore, state_of
from driftcal.core.state.storage import read_state, write_state
from driftcal.serve.app import create_app
from driftcal.serve.service import Service
from driftcal.serve.store import open_store
from driftcal.serve.store.schema import TABLES
from driftcal.serve.store.sqlite import FILE_NAME

START = 1_800_000_000.0

_POSTGRES = pytest.param("postgres", marks=pytest.mark.system)
on_both_databases = pytest.mark.parametrize("database", ["sqlite", _POSTGRES])
on_postgres = pytest.mark.parametrize("database", [_POSTGRES])


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def forecasts(ids, p=0.5, **fields):
    return [{"id": each, "p": p, **fields} for each in ids]


def outcomes(ids, y=1, **fields):
    return [{"id": each, "y": y, **fields} for each in ids]


def as_bytes(live):
    write_state(state_of(live), file := io.BytesIO())
    return file.getvalue()


class Api:
    """Shorthand for requests that should succeed. The stream is "s" unless it is named."""

    def create(self, name="s", **settings):
        reply = self.http.put(f"/v1/streams/{name}", json={"window": 100, **settings})
        assert reply.status_code == 201, reply.text

    def post(self, kind, events, name="s"):
        return self.http.post(f"/v1/streams/{name}/{kind}", json={"events": events})

    def issue(self, events, name="s"):
        return self.post("forecasts", events, name).raise_for_status().json()["calibrated"]

    def resolve(self, events, name="s"):
        return self.post("outcomes", events, name).raise_for_status().json()

    def status(self, name="s"):
        return self.http.get(f"/v1/streams/{name}").raise_for_status().json()

    def live(self, name="s"):
        file = self.http.get(f"/v1/streams/{name}/state").raise_for_status().content
        return restore(read_state(io.BytesIO(file)))

    def sql(self, statement, *values):
        if "://" in str(self.folder):
            import psycopg

            with psycopg.connect(self.folder, options="-c search_path=driftcal") as db:
                return db.execute(statement.replace("?", "%s"), values).fetchall()
        with closing(sqlite3.connect(self.folder / FILE_NAME, 30, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def back_up(self, folder):
        """What a crash would leave, in another folder."""
        if "://" in str(self.folder):
            return self._copy_tables(folder)
        folder.mkdir()
        self.sql("VACUUM INTO ?", str(folder / FILE_NAME))
        return folder

    def _copy_tables(self, folder):
        with (
            closing(open_store(self.folder)) as source,
            closing(open_store(folder)) as copy,
            source.transaction(),
        ):
            source.run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            for table in TABLES:
                for row in source.run(f"SELECT * FROM {table}"):
                    copy.insert(table, *row)
        return folder

    def map(self, which="current", name="s"):
        """A numbered map's id, and the map."""
        reply = self.http.get(f"/v1/streams/{name}/maps/{which}").raise_for_status()
        return int(reply.headers["Driftcal-Map"]), FrozenMap.from_json(reply.content)

    def send_biased(self, prefix, n=2000, name="s", **fields):
        """Forecasts that are twice too high, and their outcomes."""
        random = np.random.default_rng(list(prefix.encode()))
        p = random.uniform(0.05, 0.9, n)
        y = (random.random(n) < p / 2).tolist()
        events = [{"id": f"{prefix}{row}", "p": p[row], **fields} for row in range(n)]
        issued = self.issue(events, name)
        self.resolve([{"id": f"{prefix}{row}", "y": y[row]} for row in range(n)], name)
        return events, issued


class InProcess(Api):
    def __init__(self, folder, now=START, token=None, waits=True, **options):
        self.folder, self.now, self._readings = folder, now, 0
        with ExitStack() as stack:
            self.store = stack.enter_context(closing(open_store(folder)))
            self.service = Service(self.store, lambda: self.now, **options)
            self.service._writer._wall_clock = self._read_clock
            self.app = create_app(self.service, token)
            self.http = stack.enter_context(TestClient(self.app, base_url="http://127.0.0.1"))
            self.stop = stack.pop_all().close
        if waits:
            self.wait(0)

    def _is_loaded(self):
        return all(each.stream for each in list(self.service._writer.held.values()))

    def _read_clock(self):
        self._readings += 1
        return self.now

    def wait(self, seconds):
        """Move the clock, and let the writer act on it."""
        eventually(self._is_loaded)
        self.now += seconds
        readings = self._readings
        eventually(lambda: self._readings > readings + 2)


class Process(Api):
    def __init__(self, folder, token="", port=0):
        self.folder = folder
        with tempfile.NamedTemporaryFile("w", suffix=".log", delete=False) as log:
            self.log = Path(log.name)
            self.process = subprocess.Popen(
                [sys.executable, "-m", "driftcal.cli", "serve", "--data", folder, f"--port={port}"],
                stdout=log,
                stderr=log,
                env={**os.environ, "DRIFTCAL_TOKEN": token},
            )
        try:
            self.url = eventually(self._address, 600)[0]
        except BaseException:
            self.process.kill()
            raise
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300, trust_env=False)

    def _address(self):
        assert self.process.poll() is None, self.log.read_text()
        return re.search(r"http://127.0.0.1:\d+(?= )", self.log.read_text())

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.http.close()
        self.log.unlink(missing_ok=True)
