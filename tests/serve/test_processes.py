"""The real command, on the real clock."""

import itertools
import json
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import httpx
import numpy as np
import pytest

import driftcal
from driftcal.cli import main
from tests.serve.servers import as_bytes, eventually, forecasts, outcomes

pytestmark = pytest.mark.slow

AUDIT = """
CREATE TRIGGER audited AFTER INSERT ON calls BEGIN
    INSERT INTO audit VALUES (new.stream, new.verb, new.time, new.body);
END
"""


def never_stopped(calls, window):
    """One calibrator that takes every call ever committed, and its first forecast of each id."""
    live, issued = driftcal.LiveCalibrator(window), {}
    for verb, now, body in calls:
        if not body:
            live.advance(now, learn=verb == "advance")
            continue
        events = json.loads(body)["events"]
        ids = [event["id"] for event in events]
        if verb == "outcomes":
            live.resolve(ids, [event["y"] for event in events], time=now)
        else:
            q = live.issue(ids, [event["p"] for event in events], time=now)
            issued.update(zip(ids, q.tolist(), strict=True))
    return live, issued


def test_kills_under_load_lose_nothing_and_repeat_nothing(launch):
    server, windows = launch(), {"long": 3600, "short": 0.5}
    server.sql("CREATE TABLE audit (stream, verb, time, body)")
    server.sql(AUDIT)
    for name, window in windows.items():
        server.create(name, window=window)
    acknowledged, is_done = {name: {} for name in windows}, threading.Event()

    def until_acknowledged(http, path, events):
        while True:
            try:
                return http.post(server.url + path, json={"events": events}).raise_for_status()
            except httpx.TransportError:
                time.sleep(0.05)

    def client(seed):
        random, name = np.random.default_rng(seed), list(windows)[seed % 2]
        with httpx.Client(timeout=60, trust_env=False) as http:
            for step in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
                p = random.random(random.choice([1, 100])).tolist()
                ids = [f"{seed}-{step}-{row}".ljust(150) for row in range(len(p))]
                events = [{"id": i, "p": score} for i, score in zip(ids, p, strict=True)]
                reply = until_acknowledged(http, f"/v1/streams/{name}/forecasts", events)
                acknowledged[name].update(zip(ids, reply.json()["calibrated"], strict=True))
                events = [{"id": e["id"], "y": bool(random.random() < e["p"] / 2)} for e in events]
                until_acknowledged(http, f"/v1/streams/{name}/outcomes", events)

    def has_learned_and_snapshotted():
        snapshots = server.sql("SELECT min(snapshot) FROM streams")
        return snapshots != [(0,)] and server.status("short")["models"].get("")

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, seed) for seed in range(6)]
        try:
            for enough in (9000, 12_000):
                eventually(lambda enough=enough: len(acknowledged["long"]) > enough)
                eventually(has_learned_and_snapshotted)
                server.stop()
                server = launch()
        finally:
            is_done.set()
    assert [each.result() for each in clients] == [None] * 6
    status = server.status("long")
    assert status["issued"] == status["resolved"] == len(acknowledged["long"])
    eventually(lambda: server.status("short")["remembered"] == 0)
    for name, window in windows.items():
        served = server.live(name)
        calls = server.sql("SELECT verb, time, body FROM audit WHERE stream = ?", name)
        reference, issued = never_stopped(
            [call for call in calls if call[1] <= served.status().clock + 1e-6], window
        )
        assert as_bytes(served) == as_bytes(reference)
        assert acknowledged[name] == issued


def test_a_limit_on_file_size_is_survived(launch):
    server = launch()
    server.create(window="1h")
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**20, unlimited))
    for step in range(1000):
        events = forecasts([f"{step}-{row}" for row in range(1000)])
        if (reply := server.post("forecasts", events)).status_code != 200:
            break
    assert (reply.status_code, server.status()["issued"]) == (503, 1000 * step)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    server.issue(events)
    before = server.status()
    server.stop()
    assert launch().status() == before | {"in_force": ANY}
    assert (before["issued"], before["reissued"]) == (1000 * (step + 1), 0)


def test_a_warning_is_logged_even_where_warnings_are_errors(launch, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::UserWarning")
    server = launch()
    server.create(window=0.1)
    server.issue(forecasts(range(1000)))
    eventually(lambda: server.status()["remembered"] == 0)
    assert server.resolve(outcomes(range(1000)))["expired"] == 1000
    assert "came too late" in server.log.read_text()
    assert "Any proxy in front needs a token" in server.log.read_text()


def test_a_process_from_start_to_stop(launch, capsys, monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "2")
    server = launch(token="open-sesame")
    assert main(["serve", "--data", str(server.folder), "--port", "0"]) == 1
    assert "another driftcal serve" in capsys.readouterr().err

    server.create(window=1.5, unreported="negative")
    server.issue(forecasts(range(1000)))
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(2.2)
    server.process.send_signal(signal.SIGCONT)
    assert server.issue(forecasts("a")) == [0.5]
    assert server.status()["skipped"] == 1000

    for path in ("/", "/metrics", "/v1/streams/s", "/v1/streams/s/map", "/v1/streams/s/state"):
        reply = server.http.head(path)
        assert (reply.status_code, reply.content) == (200, b"")
        assert int(reply.headers["Content-Length"]) > 0

    chunks = itertools.repeat(b" " * 2**20, 20)
    assert server.http.post("/v1/streams/s/forecasts", content=chunks).status_code == 413
    assert server.http.get("/", headers={"Authorization": "Bearer open-sesame!"}).status_code == 401

    server.process.terminate()
    assert server.process.wait(60) == 0
    assert server.sql("SELECT count(*) FROM calls") == [(0,)]
    assert "sesame" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
