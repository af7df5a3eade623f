import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

from driftcal import LiveCalibrator
from driftcal.cli import main
from driftcal.live.stream import Stream
from driftcal.serve import service, snapshots, stream, writer
from driftcal.serve.limits import MAX_STATE_BYTES
from driftcal.serve.store import base
from driftcal.serve.store.base import StoreError
from driftcal.serve.store.sqlite import FILE_NAME
from tests.serve.servers import as_bytes, eventually, forecasts, on_both_databases, outcomes

FIXTURES = Path(__file__).with_name("fixtures")


@on_both_databases
def test_a_backup_of_a_running_service_restores_it_exactly(api, start, tmp_path):
    for prefix in "abc":
        api.send_biased(prefix, segment=prefix)
        api.wait(60)
    restored = start(api.back_up(tmp_path / "copy"), now=api.now)
    assert as_bytes(restored.live()) == as_bytes(api.live())
    assert restored.status()["models"] == {"": 4000}


@on_both_databases
def test_a_clean_stop_leaves_nothing_to_replay(api, start):
    api.send_biased("a")
    before = as_bytes(api.live())
    api.stop()
    assert api.sql("SELECT count(*) FROM calls") == [(0,)]
    assert as_bytes(start().live()) == before


def test_other_mathematics_return_the_acknowledged_forecasts(api, start, tmp_path, monkeypatch):
    issued = api.issue(events := forecasts("abc", 0.3))
    monkeypatch.setattr(Stream, "forecast", lambda _, version, scores, *rest: scores / 2)
    later = start(api.back_up(tmp_path / "copy"))
    assert later.issue(events + forecasts("z")) == [*issued, 0.25]


def test_the_store_is_bounded_by_the_window(api):
    def settled_size():
        eventually(lambda: not api.service.leases.held("s").stream.needs_snapshot)
        return (api.folder / FILE_NAME).stat().st_size

    sizes = []
    for step in range(24):
        api.issue(forecasts([f"{step}-{row}".ljust(200) for row in range(5000)]))
        api.wait(60)
        sizes.append(settled_size())
    assert sizes[-1] < 1.5 * sizes[11] < 24 * 5000 * 200


@on_both_databases
def test_a_stream_with_time_to_spare_keeps_its_log_short(api, monkeypatch):
    def send_log_of_half_a_snapshot():
        [(size,)] = api.sql("SELECT sum(length(content)) FROM pieces")
        api.http.post("/v1/streams/s/outcomes", content=b'{"events": []}'.ljust(size // 2))

    monkeypatch.setattr(stream, "_MIN_LOG_BYTES", 0)
    send_log_of_half_a_snapshot()
    eventually(lambda: not api.sql("SELECT 1 FROM calls"))
    send_log_of_half_a_snapshot()
    api.wait(0)
    assert api.sql("SELECT snapshot FROM streams") == [(1,)]
    api.wait(60)
    api.resolve([])
    eventually(lambda: api.sql("SELECT snapshot FROM streams") == [(3,)])


def test_requests_go_on_during_a_snapshot(api, start, tmp_path, monkeypatch):
    is_writing, may_finish, write = threading.Event(), threading.Event(), snapshots.write_state

    def slow_write(state, file):
        is_writing.set()
        may_finish.wait(60)
        write(state, file)

    monkeypatch.setattr(snapshots, "write_state", slow_write)
    monkeypatch.setattr(base, "CHUNK_BYTES", 50_000)
    api.issue(forecasts([f"{row}".ljust(300) for row in range(10_000)]))
    assert is_writing.wait(60)
    api.issue(forecasts("a"))
    may_finish.set()
    eventually(lambda: api.sql("SELECT number FROM calls") == [(2,)])
    assert as_bytes(start(api.back_up(tmp_path / "copy")).live()) == as_bytes(api.live())


@pytest.mark.parametrize("cause", ["snapshot", "download"])
def test_copying_one_stream_holds_up_no_other(api, monkeypatch, cause):
    is_copying, may_finish, copy = threading.Event(), threading.Event(), stream.state_of

    def slow_copy(live):
        is_copying.set()
        may_finish.wait(60)
        return copy(live)

    api.create("small", unreported="negative")
    monkeypatch.setattr(stream, "state_of", slow_copy)
    with ThreadPoolExecutor() as pool:
        if cause == "download":
            pool.submit(api.live)
        else:
            api.issue(forecasts([f"{row}".ljust(300) for row in range(10_000)]))
        assert is_copying.wait(60)
        own = pool.submit(api.issue, forecasts("a"))
        for step in range(3):
            api.issue(forecasts([step]), "small")
            api.wait(150)
        status = api.status("small")
        assert (status["unreported"], status["skipped"], own.done()) == (3, 0, False)
        may_finish.set()
    assert own.result() == [0.5]


@pytest.mark.parametrize("call", ["issue", "advance"])
def test_a_slow_call_on_a_large_stream_holds_up_no_other(api, start, tmp_path, monkeypatch, call):
    is_working, may_finish = threading.Event(), threading.Event()
    work = getattr(LiveCalibrator, call)

    def slow_work(live, *arguments, **options):
        if live.remembered >= 10:
            is_working.set()
            assert may_finish.wait(20)
        return work(live, *arguments, **options)

    monkeypatch.setattr(writer, "_LARGE_STREAM", 10)
    api.create("small", unreported="negative")
    api.issue(forecasts(range(10)))
    monkeypatch.setattr(LiveCalibrator, call, slow_work)
    with ThreadPoolExecutor() as pool:
        if call == "advance":
            api.wait(50)
            assert is_working.wait(60)
        own = pool.submit(api.issue, forecasts("a"))
        assert is_working.wait(60)
        seen = pool.submit(api.status)
        for step in range(3):
            api.issue(forecasts([step]), "small")
            api.wait(150)
        status = api.status("small")
        assert (status["unreported"], status["skipped"]) == (3, 0)
        assert not own.done()
        assert not seen.done()
        may_finish.set()
    assert own.result() == [0.5]
    api.wait(0)
    copy = start(api.back_up(tmp_path / "copy"), now=api.now)
    assert copy.status()["issued"] == api.status()["issued"] == 11


@pytest.mark.parametrize("large", [1, 100])
def test_a_stream_that_is_deleted_under_a_request_acknowledges_nothing(api, monkeypatch, large):
    is_saving, may_finish, save = threading.Event(), threading.Event(), writer.Writer._save

    def slow_save(self, changed):
        if any(each.unsaved for each in changed.values()):
            is_saving.set()
            may_finish.wait(60)
        save(self, changed)

    monkeypatch.setattr(writer, "_LARGE_STREAM", large)
    api.issue(forecasts("a"))
    monkeypatch.setattr(writer.Writer, "_save", slow_save)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.post, "forecasts", forecasts("b"))
        assert is_saving.wait(60)
        assert api.http.delete("/v1/streams/s").status_code == 204
        may_finish.set()
    assert reply.result().status_code == 404


def test_a_stop_leaves_the_logs_that_it_has_no_time_for(api, start, monkeypatch):
    monkeypatch.setattr(service, "_SECONDS_TO_STOP", 0)
    api.send_biased("a")
    before = as_bytes(api.live())
    api.stop()
    assert api.sql("SELECT count(*) FROM calls") == [(2,)]
    assert as_bytes(start().live()) == before


def test_any_state_that_is_given_out_can_seed_a_stream(api, monkeypatch):
    monkeypatch.setattr(snapshots, "_MAX_BYTES_IN_MEMORY", 1000)
    api.issue(forecasts(range(10_000)))
    file = api.http.get("/v1/streams/s/state").content
    assert api.http.put("/v1/streams/t/state", content=file).status_code == 201
    api.issue(forecasts(range(10_000, 20_000)))
    per_forecast = (len(api.http.get("/v1/streams/s/state").content) - len(file)) / 10_000
    assert 2 * per_forecast * api.live().max_pending < MAX_STATE_BYTES


@on_both_databases
def test_a_numbered_request_is_taken_once_even_across_restarts(api, start, tmp_path):
    def send(server, sequence, ids, sender="a"):
        request = {"sender": sender, "sequence": sequence, "events": outcomes(ids)}
        return server.http.post("/v1/streams/s/outcomes", json=request)

    api.issue(forecasts("xyz"))
    send(api, 4, "x")
    first = send(api, 5, "y").json()
    crashed = start(api.back_up(tmp_path / "copy"))
    api.stop()
    for server in (crashed, start()):
        assert send(server, 5, "y").json() == first
        assert send(server, 4, "x").status_code == 409
        assert send(server, 0, "z", sender="b").json()["accepted"] == 1
        assert (server.status()["resolved"], server.status()["duplicates"]) == (3, 0)


@on_both_databases
def test_a_commit_whose_reply_was_lost_is_kept(api, monkeypatch):
    append = api.store.append

    def append_then_fail(calls):
        append(calls)
        raise StoreError("the connection is lost")

    with monkeypatch.context() as patch:
        patch.setattr(api.store, "append", append_then_fail)
        assert api.post("forecasts", forecasts("a")).status_code == 503
    api.issue(forecasts("ab"))
    assert (api.status()["issued"], api.status()["reissued"]) == (2, 1)


@on_both_databases
def test_a_snapshot_that_fails_fails_no_request(api, start, tmp_path, monkeypatch):
    attempts, run = [], api.store.run

    def all_but_adopt(statement, **values):
        if statement.startswith("UPDATE streams SET snapshot"):
            attempts.append(1)
            raise StoreError("database or disk is full")
        return run(statement, **values)

    monkeypatch.setattr(api.store, "run", all_but_adopt)
    monkeypatch.setattr(stream, "_MIN_LOG_BYTES", 0)
    api.issue(forecasts([f"{row}".ljust(300) for row in range(10_000)]))
    eventually(lambda: attempts and api.sql("SELECT max(snapshot) FROM pieces") == [(0,)])
    api.issue(forecasts("a"))
    assert start(api.back_up(tmp_path / "copy")).status()["issued"] == 10_001
    assert len(attempts) == 1


def test_a_full_disk_changes_nothing_and_recovers(api, start, tmp_path):
    def limit_pages(pages):
        api.store.run(f"PRAGMA max_page_count = {pages}")

    api.send_biased("a")
    before = as_bytes(api.live())
    limit_pages(1)
    for _ in range(2):
        reply = api.post("forecasts", forecasts(range(5000), segment="new"))
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        assert "disk is full" in reply.json()["detail"]
    assert api.http.put("/v1/streams/t", json={"window": 5}).status_code == 503
    assert api.http.get("/healthz").status_code == api.http.head("/healthz").status_code == 503
    assert "being refused" in api.http.get("/").text
    assert as_bytes(api.live()) == before
    limit_pages(10**6)
    eventually(lambda: api.http.get("/healthz").status_code == 200)
    api.issue(forecasts(range(5000)))
    api.create("t")
    assert as_bytes(start(api.back_up(tmp_path / "copy")).live()) == as_bytes(api.live())


@on_both_databases
def test_nobody_sees_a_request_that_is_then_lost(api, monkeypatch):
    is_committing, may_fail = threading.Event(), threading.Event()

    def append(*_):
        is_committing.set()
        may_fail.wait(60)
        raise StoreError("disk I/O error")

    monkeypatch.setattr(api.store, "append", append)
    with ThreadPoolExecutor() as pool:
        write = pool.submit(api.post, "forecasts", forecasts("a"))
        assert is_committing.wait(60)
        read = pool.submit(api.status)
        assert not wait([write, read], 0.2).done
        may_fail.set()
    assert (write.result().status_code, read.result()["issued"]) == (503, 0)


@on_both_databases
def test_a_request_that_breaks_half_way_is_undone(api, monkeypatch):
    def log(*_):
        raise MemoryError

    api.issue(forecasts("a"))
    with monkeypatch.context() as patch:
        patch.setattr(stream.Stream, "_log", log)
        assert api.post("outcomes", outcomes("a")).status_code == 503
    assert api.resolve(outcomes("a"))["accepted"] == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("PRAGMA user_version = 99", "format 99, which is newer"),
        ("PRAGMA application_id = 0", "not driftcal's"),
        ("UPDATE pieces SET content = substr(content, 1, 999)", "stream 's' .* damaged"),
        ("DELETE FROM calls WHERE number = 1", "call 1 is missing"),
        ("DROP TABLE calls", "no such table"),
    ],
)
def test_a_store_that_cannot_be_trusted_is_refused(api, start, tmp_path, damage, cause):
    api.send_biased("a", 10)
    api.folder = api.back_up(tmp_path / "copy")
    api.sql(damage)
    with pytest.raises((ValueError, OSError), match=cause):
        start(api.folder)


def test_a_file_that_is_no_database_is_left_alone(start, tmp_path):
    (tmp_path / FILE_NAME).write_text("notes" * 100)
    with pytest.raises(OSError, match="not a database"):
        start(tmp_path)
    assert (tmp_path / FILE_NAME).read_text() == "notes" * 100


@on_both_databases
@pytest.mark.parametrize("version", sorted(path.stem[6:] for path in FIXTURES.glob("*.json")))
def test_a_store_of_any_format_opens_whole(start, tmp_path, address, version):
    fixture = FIXTURES / f"store-{version}"
    (tmp_path / FILE_NAME).write_bytes(gzip.decompress(fixture.with_suffix(".db.gz").read_bytes()))
    expected = json.loads(fixture.with_suffix(".json").read_text())
    if "://" in str(address):
        assert main(["move", "--from", str(tmp_path), "--to", address]) == 0
    api = start(address if "://" in str(address) else tmp_path, now=expected["now"])
    for name, kept in expected["streams"].items():
        assert {field: api.status(name)[field] for field in kept["status"]} == kept["status"]
        learned = np.ravel(api.live(name).calibrate(kept["open"][0]["p"]))
        # The log since the snapshot spans windows, and this release learns it in its own way.
        assert learned == pytest.approx(kept["learned"], abs=0.15)
        assert api.issue(kept["open"], name) == kept["calibrated"]
        assert api.status(name)["issued"] == kept["status"]["issued"]
        assert api.map(name=name)[1].inputs == kept["status"]["settings"]["inputs"]
