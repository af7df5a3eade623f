"""The service under test: in this process on a clock set by hand, or as the real command."""

import io
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import httpx
import numpy as np
from fastapi.testclient import TestClient

from driftcal.core.state import restore, state_of
from driftcal.core.storage import read_state, write_state
from driftcal.serve.app import create_app
from driftcal.serve.service import Service
from driftcal.serve.store import FILE_NAME, Store

START = 1_800_000_000.0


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
        with closing(sqlite3.connect(self.folder / FILE_NAME, 30, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def back_up(self, folder):
        """What a crash would leave, in another folder."""
        folder.mkdir()
        self.sql("VACUUM INTO ?", str(folder / FILE_NAME))
        return folder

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
    def __init__(self, folder, now=START, token=None):
        self.folder, self.now, self._readings = folder, now, 0
        with ExitStack() as stack:
            self.store = stack.enter_context(closing(Store(folder)))
            self.app = create_app(Service(self.store, self._read_clock), token)
            self.http = stack.enter_context(TestClient(self.app, base_url="http://127.0.0.1"))
            self.stop = stack.pop_all().close
        self.wait(0)

    def _read_clock(self):
        self._readings += 1
        return self.now

    def wait(self, seconds):
        """Move the clock, and let the writer act on it."""
        self.now += seconds
        readings = self._readings
        eventually(lambda: self._readings > readings + 2)


class Process(Api):
    def __init__(self, folder, token=""):
        self.folder, self.log = folder, folder.with_name(f"{folder.name}-{time.time_ns()}.log")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "driftcal.cli", "serve", "--data", folder, "--port", "0"],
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
