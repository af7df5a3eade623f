import asyncio
import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import httpx
import numpy as np
import pytest

import driftcal
from driftcal.client import buffer, spool, transport
from tests.serve.servers import as_bytes, eventually


def counts(server, name):
    """Forecasts, outcomes, and events that were repeated or lost their way."""
    status = server.status(name)
    unmatched = status["reissued"] + status["duplicates"] + status["unknown"]
    return status["issued"], status["resolved"], unmatched


def send(stream, ids):
    for each in ids:
        stream.issue(each, 0.5)
        stream.resolve(each, 1)


def test_lost_replies_and_refusals_count_nothing_twice(server, proxy, connect, name):
    html = httpx.Response(200, text="<html>")
    proxy.faults = ["lose the reply", httpx.Response(502), html, None, "lose the reply"]
    with connect() as client:
        send(client.stream(name), range(5))
    assert (proxy.faults, counts(server, name)) == ([], (5, 5, 0))


@pytest.mark.parametrize("status", [200, 202, 304, 400, 404, 409, 413, 422, 429])
def test_only_the_service_settles_a_batch(server, proxy, connect, name, status):
    body = {"detail": "no", "event": "blocked", "accepted": True}
    proxy.faults = [httpx.Response(status), httpx.Response(status, json=body)]
    stream = connect().stream(name)
    send(stream, "a")
    stream.flush(60)
    assert (counts(server, name), stream.status().dropped) == ((1, 1, 0), 0)


def test_a_gateway_with_no_route_is_an_outage(proxy, connect, name, monkeypatch):
    monkeypatch.setattr(proxy.upstream.http, "send", lambda _: httpx.Response(404, text="no route"))
    stream = connect().stream(name, fallback=driftcal.AutoCalibrator().freeze())
    assert stream.calibrate(0.5, with_map=True) == (0.5, None)
    eventually(lambda: "no route" in (stream.status().error or ""))


def test_it_goes_through_the_environments_proxy(server, proxy, connect, name, monkeypatch):
    for variable in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(variable, f"http://me:p%40ss@127.0.0.1:{proxy.server_port}/")
    monkeypatch.setenv("no_proxy", "inside.test")
    with connect("http://driftcal.test/prefix") as client:
        send(client.stream(name), "a")
    target, headers = proxy.last_request
    assert target.startswith("http://driftcal.test/prefix/v1/")
    assert (headers["Proxy-Authorization"], counts(server, name)) == (
        "Basic bWU6cEBzcw==",
        (1, 1, 0),
    )
    for direct in ("http://inside.test", "http://localhost:8000", "https://[::1]"):
        assert transport._proxy_for(transport.parse_address(direct)) is None
    with pytest.raises(
        ConnectionError, match=r"by way of 127.0.0.1.*Tunnel connection failed: 501"
    ):
        connect("https://driftcal.test", timeout=0.5).stream(name)


def test_a_date_with_no_zone_is_in_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        seconds = transport._retry_after(time.asctime(time.gmtime(time.time() + 100)))
    time.tzset()
    assert seconds == pytest.approx(100, abs=20)


def test_outcomes_and_decisions_that_have_no_effect_are_counted(server, connect, name):
    stream = connect().stream(name)
    stream.issue(["a", "b"], [0.5] * 2, window=["1h", "2s"])
    stream.flush(60)
    eventually(lambda: server.status(name)["unreported"])
    stream.resolve("b", 1)
    stream.decide("never issued", observed=False)
    stream.flush(60)
    assert stream.status().dropped == 2


def test_it_fails_over(server, proxy, new_proxy, connect, name):
    spare = new_proxy()
    stream = connect([proxy.url, spare.url]).stream(name)
    send(stream, "a")
    stream.flush()
    proxy.is_down = True
    send(stream, "b")
    stream.flush()
    assert (len(proxy.posts), len(spare.posts), counts(server, name)) == (2, 2, (2, 2, 0))


def test_it_waits_as_long_as_it_is_asked(proxy, connect, name):
    proxy.faults = [httpx.Response(429, headers={"Retry-After": "1"})]
    with connect() as client:
        client.stream(name).issue("a", 0.5)
    [(first, _), (second, _)] = proxy.posts
    assert second - first >= 1
    assert transport._retry_after(formatdate(time.time() + 30, usegmt=True)) == pytest.approx(
        30, abs=2
    )
    assert [transport._retry_after(text) for text in ("soon", "-5", "9" * 400)] == [0, 0, 600]


def test_with_no_server_it_answers_and_says_how_old_its_map_is(
    server, proxy, connect, name, caplog, monkeypatch
):
    monkeypatch.setattr(buffer, "_SECONDS_BETWEEN_WARNINGS", 0.5)
    stream = connect(max_buffered=100).stream(name)
    proxy.is_down = True
    eventually(lambda: stream.status().map_age > 0.3)
    assert stream.issue(range(95), np.full(95, 0.5)) == pytest.approx([0.5] * 95)
    stream.resolve(range(12), np.ones(12))
    with pytest.raises(TimeoutError, match="100 events"):
        stream.flush(0.05)
    status = stream.status()
    assert (status.map_id, status.buffered, status.dropped) == (1, 100, 7)
    assert "127.0.0.1" in status.error
    assert "dropped 5 events" in caplog.text
    eventually(lambda: "dropped 2 events (7 so far)" in caplog.text, 20)
    assert "keeps answering from map 1" in caplog.text
    proxy.is_down = False
    stream.flush()
    assert counts(server, name) == (90, 10, 0)
    eventually(lambda: stream.status().map_age < 0.3 and not stream.status().error)


def test_an_event_that_is_refused_or_too_late_costs_no_other(server, connect, name, caplog):
    server.create(name := f"{name}-classes", inputs="logits")
    stream = connect().stream(name)
    stream.issue(["a", "b", "c"], np.zeros((3, 2)), time=time.time() - np.array([0, 0, 4000]))
    stream.resolve(["a", "b"], [2, 1])
    stream.flush()
    assert (counts(server, name), stream.status().dropped) == ((2, 1, 0), 2)
    assert "dropped" in caplog.text


def test_closing_with_events_that_nobody_took_is_an_error(proxy, connect, name):
    client = connect(close_timeout=0.05)
    stream = client.stream(name)
    proxy.is_down = True
    send(stream, "ab")
    with pytest.raises(TimeoutError, match="4 events are lost"):
        client.close()
    assert stream.status().dropped == 4


def test_a_first_start_with_no_server_needs_a_fallback(proxy, connect, name):
    proxy.is_down = True
    with pytest.raises(ConnectionError, match="no map"):
        connect(timeout=0.1).stream(name)
    stream = connect().stream(name, fallback=driftcal.AutoCalibrator().freeze())
    assert stream.issue("a", 0.5, with_map=True) == (0.5, None)
    assert stream.status().map_age == float("inf")
    proxy.is_down = False
    eventually(lambda: stream.status().map_id)


def test_a_spool_outlives_a_killed_process_and_may_be_shared(
    server, proxy, connect, name, tmp_path
):
    connect(spool=tmp_path).stream(name)
    proxy.is_down = True
    program = f"""
import os, time
from driftcal.client import Client

stream = Client({proxy.url!r}, spool={str(tmp_path)!r}).stream({name!r})
for event in range(3):
    assert stream.issue(event, 0.5, with_map=True) == (0.5, 1)
    stream.resolve(event, 1)
    stream._worker.buffer.pack()
stream.issue("last", 0.5)
while len([name for name in os.listdir({str(tmp_path / name)!r}) if name.endswith("batch")]) < 7:
    time.sleep(0.01)
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=100).returncode == -9
    heirs = [connect(spool=tmp_path).stream(name) for _ in range(2)]
    assert [each.status().buffered for each in heirs] == [7, 7]
    proxy.is_down = False
    for each in heirs:
        each.flush()
    assert counts(server, name) == (4, 3, 0)
    assert not list(tmp_path.glob("*/*.batch"))


def test_a_full_disk_loses_nothing(server, proxy, connect, name, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    stream = connect(spool=tmp_path).stream(name)
    proxy.is_down = True
    with monkeypatch.context() as patch:
        patch.setattr(spool.Spool, "write", fail)
        stream.issue("in memory", 0.5)
        stream._worker.buffer.pack()
    stream.issue("on disk", 0.5)
    stream._worker.buffer.pack()
    connect(server.url, spool=tmp_path).stream(name).flush()
    proxy.is_down = False
    stream.flush()
    assert counts(server, name) == (2, 0, 0)


def test_large_calls_are_cut_to_the_servers_limits(server, connect, name):
    with connect() as client:
        client.stream(name).issue(
            [f"{row}".ljust(1024, "é") for row in range(1500)], np.zeros(1500)
        )
        client.stream(name).issue(range(11_000), np.zeros(11_000))
    assert counts(server, name) == (12_500, 0, 0)


def test_threads_and_asyncio(server, connect, name):
    async def serve():
        async with connect() as client:
            stream = client.stream(name)
            with ThreadPoolExecutor(4) as pool:
                parts = [range(start, 2000, 4) for start in range(4)]
                await asyncio.gather(
                    *(asyncio.wrap_future(pool.submit(send, stream, p)) for p in parts)
                )

    asyncio.run(serve())
    assert counts(server, name) == (2000, 2000, 0)


def test_forked_workers_send_their_own_events_once(server, name):
    program = f"""
import os, threading
from driftcal.client import Client

with Client({server.url!r}, token="sesame") as client:
    stream = client.stream({name!r})
    busy = threading.Thread(target=lambda: [stream.issue(row, 0.5) for row in range(5000)])
    busy.start()
    for worker in range(4):
        if not os.fork():
            stream.issue(f"worker {{worker}}", 0.5)
            stream.flush(60)
            os._exit(0)
    assert [os.wait()[1] for _ in range(4)] == [0] * 4
    busy.join()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert counts(server, name) == (5004, 0, 0)


@pytest.mark.parametrize("made", ["before", "after"])
def test_a_multiprocessing_worker_flushes_as_it_ends(server, name, made):
    program = f"""
import multiprocessing

def connect():
    from driftcal.client import Client
    return Client({server.url!r}, token="sesame").stream({name!r})

stream = connect() if {made!r} == "before" else None
multiprocessing.set_start_method("fork")
multiprocessing.Process(target=lambda: (stream or connect()).issue("a", 0.5)).start()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)
    assert counts(server, name) == (1, 0, 0)


def test_a_full_stream_still_gets_its_outcomes(server, connect, name):
    small = as_bytes(driftcal.LiveCalibrator("1h", unreported="negative", max_pending=3))
    server.http.put(f"/v1/streams/{name}-full/state", content=small).raise_for_status()
    stream = connect(close_timeout=1).stream(name := f"{name}-full")
    stream.issue(["a", "b", "c"], [0.5] * 3)
    stream.flush()
    stream.issue("d", 0.5)
    stream.resolve("a", 1)
    stream.flush(20)
    assert (counts(server, name), stream.status().dropped) == ((3, 1, 0), 1)


def test_closing_ends_other_threads_calls(proxy, connect, name):
    client = connect(close_timeout=0.2)
    stream = client.stream(name)
    proxy.is_down = True
    stream.issue("a", 0.5)

    class ClosingMidway(list):
        def __iter__(self):
            with pytest.raises(TimeoutError, match="1 events are lost"):
                client.close()
            return super().__iter__()

    with ThreadPoolExecutor() as pool:
        flushing = pool.submit(stream.flush, 100)
        eventually(lambda: not stream._worker.buffer.n_unbatched and flushing.running())
        with pytest.raises(RuntimeError, match="closed"):
            stream.resolve(ClosingMidway("a"), [1])
        assert isinstance(flushing.exception(20), TimeoutError)


def test_a_mistake_is_named_though_another_server_is_down(proxy, new_proxy, connect, name):
    (down := new_proxy()).is_down = True
    fallback = driftcal.AutoCalibrator().freeze()
    with pytest.raises(LookupError, match="no stream"):
        connect([proxy.url, down.url]).stream("misspelt", fallback=fallback)


def test_a_spool_of_the_last_release_is_delivered(server, connect, tmp_path):
    server.create(name := "fraud", window="20000d")  # The spool keeps its own times.
    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures" / "formats-2.zip").extractall(tmp_path)
    stream = connect(spool=tmp_path / "spool").stream(name)
    stream.flush(20)
    status = server.status(name)
    assert (status["issued"], status["resolved"], status["blocked"]) == (3, 2, 1)
    assert stream.status().dropped == 0


def test_a_damaged_spool_is_reported_and_stops_nothing(
    server, proxy, connect, name, tmp_path, caplog
):
    (folder := tmp_path / name).mkdir()
    (folder / "map.json").write_text('{"id": 1, "ma')
    (folder / "0a.0.served.2.batch").write_bytes(b"")
    (folder / "0a.1.outcomes.3.batch").write_bytes(b'{"sender": "0a"}')
    proxy.is_down = True
    stream = connect(spool=tmp_path).stream(name, fallback=driftcal.AutoCalibrator().freeze())
    assert "the map in the spool is unusable" in caplog.text
    proxy.is_down = False
    send(stream, "a")
    stream.flush(20)
    assert (counts(server, name), stream.status().dropped) == ((1, 1, 0), 5)


def test_a_spooled_map_that_could_not_be_replaced_shows_its_age(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    kept = spool.Spool(tmp_path)
    kept.write_map(1, "{}")
    os.utime(tmp_path / "map.json", (5, 5))
    monkeypatch.setattr(spool, "replacing", fail)
    with pytest.raises(OSError, match="no space"):
        kept.write_map(2, "{}")
    kept.confirm_map()
    assert kept.read_map() == (1, "{}", 5)
