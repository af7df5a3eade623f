"""Several servers on one database."""

import signal
import time

import pytest

from driftcal.cli import main
from driftcal.serve.store.postgres import PostgresStore
from tests.serve.servers import as_bytes, eventually, forecasts, on_postgres, outcomes

pytestmark = on_postgres


@pytest.fixture(autouse=True)
def quick_leases(monkeypatch):
    monkeypatch.setattr(PostgresStore, "lease_seconds", 2.0)


def test_any_server_takes_any_request(start):
    holder, other = start(token="sesame"), start(token="sesame")
    for server in (holder, other):
        server.http.headers["Authorization"] = "Bearer sesame"
    holder.create()
    other.create("t")
    assert other.issue(forecasts("ab", 0.3)) == holder.issue(forecasts("ab", 0.9))
    assert (
        other.resolve(outcomes("a"))["accepted"] == holder.resolve(outcomes("a"))["duplicate"] == 1
    )
    assert other.post("outcomes", outcomes("a", 2)).json()["event"] == 0
    assert other.status() == holder.status()
    assert as_bytes(other.live()) == as_bytes(holder.live())
    for path in (
        "/v1/streams",
        "/v1/streams/s/maps",
        "/v1/streams/s/map?model=v",
        "/streams/s",
        "/",
    ):
        assert other.http.get(path).raise_for_status().text == holder.http.get(path).text
    assert 'driftcal_issued_total{stream="s"} 2.0' in other.http.get("/metrics").text
    assert other.http.put("/v1/streams/s", json={"window": 100}).status_code == 200
    assert other.http.put("/v1/streams/s", json={"window": 5}).status_code == 409
    assert other.http.put("/v1/streams/s/pin", json={}).json() == holder.status()["in_force"]
    assert (holder.service.names(), other.service.names()) == (["s"], ["t"])
    assert other.http.get("/held/seed_and_status/t").status_code == 404

    assert other.http.delete("/v1/streams/s").status_code == 204
    assert [each.post("outcomes", []).status_code for each in (holder, other)] == [404, 404]
    other.create(window=7)
    assert holder.status()["settings"]["window"] == 7


def test_the_streams_of_a_server_that_stops_are_shared_out(start):
    first = start()
    for name in "abcd":
        first.create(name)
        first.issue(forecasts("x"), name)
    others = [start(), start()]
    first.stop()
    assert [others[0].status(name)["issued"] for name in "abcd"] == [1] * 4
    assert sorted(name for each in others for name in each.service.names()) == list("abcd")


def test_a_stream_moves_from_under_running_servers(api, start, tmp_path):
    api.issue(forecasts("ab"))
    assert main(["move", "s", "--from", api.folder, "--to", str(tmp_path / "new")]) == 0
    assert api.post("forecasts", forecasts("c")).status_code == 404
    assert start(tmp_path / "new").status()["issued"] == 2


def test_a_paused_server_is_replaced_and_cannot_write_over_its_successor(launch):
    paused, successor = launch(), launch()
    paused.create(window="1h")
    paused.issue(forecasts("a"))
    paused.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    successor.issue(forecasts("b"))
    assert time.monotonic() - began < 10
    paused.process.send_signal(signal.SIGCONT)
    assert paused.status()["issued"] == 2
    paused.issue(forecasts("c"))
    assert successor.resolve(outcomes("abc"))["accepted"] == 3
    eventually(lambda: "no longer held here" in paused.log.read_text())
    successor.process.terminate()
    assert successor.process.wait(60) == 0
    assert paused.status()["resolved"] == 3
    assert "Traceback" not in paused.log.read_text() + successor.log.read_text()
