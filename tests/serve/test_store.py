"""The store's contract, on both databases."""

import io
import itertools
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from driftcal.cli import main
from driftcal.serve.clock import Outage
from driftcal.serve.store import base, moving, open_store
from driftcal.serve.store.base import LeaseLost, StoreError
from driftcal.serve.store.maps import MapArchive
from driftcal.serve.store.schema import Call
from tests.serve.servers import as_bytes, eventually, forecasts, on_both_databases, on_postgres

TABLES = ("pieces", "calls", "maps", "terms")


@pytest.fixture
def connect(address):
    with ExitStack() as stack:
        yield lambda where=address: stack.enter_context(closing(open_store(where)))


@pytest.fixture
def store(connect):
    return connect()


def call(number, body=b"{}"):
    return Call(number, "forecasts", 1_800_000_000.123456 + number, body, b"\x00\xff")


def filled(store, name="s"):
    lease = store.create(name)
    store.write_snapshot(lease, 0, io.BytesIO(b"first"))
    store.append([(lease, call(number)) for number in (1, 2, 3)])
    MapArchive(store, name).publish(lease, b"map", 5.0)
    return lease


def contents(store):
    return [store.run(f"SELECT * FROM {table}") for table in TABLES]


@on_both_databases
def test_what_is_written_is_read_back_after_reopening(connect, monkeypatch):
    monkeypatch.setattr(base, "CHUNK_BYTES", 7)
    monkeypatch.setattr(base, "_BATCH_BYTES", 10)
    store = connect()
    lease, calls = store.create("s"), [call(n, bytes(range(n))) for n in range(1, 30)]
    store.append([(lease, each) for each in calls])
    store.write_snapshot(lease, 9, io.BytesIO(bytes(range(256))))
    store.save_outages({lease: Outage(1.5, 2.5, 1.0)})
    store.close()
    store = connect()
    assert store.head("s") == (9, Outage(1.5, 2.5, 1.0))
    assert b"".join(store.snapshot_chunks("s", 9)) == bytes(range(256))
    assert list(store.calls("s", 9)) == calls[9:]
    assert store.ownerships()["s"].holder is None
    assert store.create("s") is None


@on_both_databases
def test_a_replaced_lease_writes_nothing(store):
    old, other = filled(store), filled(store, "other")
    [new] = store.take_over([old])
    before, archive = contents(store), MapArchive(store, "s")
    for write in (
        lambda: store.append([(other, call(4)), (old, call(4))]),
        lambda: store.write_snapshot(old, 3, io.BytesIO(b"stale")),
        lambda: archive.publish(old, b"stale", 9.0),
        lambda: archive.pin(old, 1, 9.0),
        lambda: store.delete(old),
    ):
        with pytest.raises(LeaseLost):
            write()
    store.save_outages({old: Outage(1, 2, 3)})
    assert (store.take_over([old]), store.head("s"), contents(store)) == ([], (0, Outage()), before)
    store.append([(new, call(4))])


@on_both_databases
def test_a_number_is_logged_once(store):
    lease = filled(store)
    with pytest.raises(StoreError):
        store.append([(lease, call(4)), (lease, call(3))])
    assert len(list(store.calls("s", 0))) == 3


@on_both_databases
def test_purging_drops_only_what_is_replaced(store):
    lease = filled(store)
    filled(store, "other")
    store.append([(lease, call(number)) for number in range(4, 101)])
    store.write_snapshot(lease, 99, io.BytesIO(b"second"))
    assert store.unpurged() == ["s"]
    store.purge("s")
    assert [len(rows) for rows in contents(store)] == [2, 4, 2, 2]
    store.delete(lease)
    assert (store.unpurged(), MapArchive(store, "s").activation_at()) == (["s"], None)
    store.purge("s")
    assert ([len(rows) for rows in contents(store)], store.unpurged()) == ([1, 3, 1, 1], [])


@on_both_databases
def test_a_purge_takes_short_steps_even_where_rows_grow(store, monkeypatch):
    lease, run, left = store.create("uneven"), store.run, []
    sizes = [1] * 600 + [2**20] * 20
    store.append(
        [(lease, Call(n, "outcomes", 0, bytes(size), b"")) for n, size in enumerate(sizes)]
    )
    store.delete(lease)

    def watched(statement, **values):
        left.append(run("SELECT sum(length(body)) FROM calls WHERE stream = 'uneven'")[0][0] or 0)
        return run(statement, **values)

    monkeypatch.setattr(store, "run", watched)
    store.purge("uneven")
    assert (left[0], left[-1]) == (sum(sizes), 0)
    assert max(before - after for before, after in itertools.pairwise(left)) <= 2**22


def test_a_name_that_is_used_again_starts_clean(store):
    store.delete(old := filled(store))
    assert store.create("s") != old
    assert contents(store) == [[]] * 4


def test_a_large_group_fits_the_oldest_sqlite(store):
    store._db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    lease = store.create("s")
    group = [(lease, call(number)) for number in range(1, 1001)]
    with pytest.raises(LeaseLost):
        store.append([*group, (lease._replace(fence=0), call(1001))])
    store.append(group)
    assert len(list(store.calls("s", 0))) == 1000


@on_postgres
def test_of_servers_that_start_and_race_together_one_wins_each_lease(connect):
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: connect(), range(4)))
        leases = [stores[0].create(f"s{number}") for number in range(20)]
        won = [lease for each in pool.map(lambda s: s.take_over(leases), stores) for lease in each]
    assert sorted(won) == sorted(each.lease for each in stores[0].ownerships().values())


@on_postgres
def test_a_server_that_is_stuck_in_a_transaction_loses_its_streams(connect):
    stuck, successor = connect(), connect()
    is_inside, may_go_on = threading.Event(), threading.Event()
    lease, stuck.lease_seconds = filled(stuck), 0.2

    def write_slowly():
        with stuck.fenced(lease):
            stuck.insert("calls", "s", *call(4, b"stale"))
            is_inside.set()
            may_go_on.wait(60)

    stuck.renew()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(write_slowly)
        assert is_inside.wait(60)
        eventually(lambda: successor.ownerships()["s"].holder is None)
        start = time.monotonic()
        successor.append([(*successor.take_over([lease]), call(4))])
        assert time.monotonic() - start < successor.lease_seconds
        may_go_on.set()
    assert isinstance(write.exception(), StoreError)
    assert list(successor.calls("s", 3)) == [call(4)]


@on_postgres
def test_a_newer_database_is_refused(store, connect):
    store.run("UPDATE format SET number = 99")
    with pytest.raises(ValueError, match="format 99, which is newer"):
        connect()


@pytest.mark.system
@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("postgresql://me:sesame@/d?host=FOLDER", "cannot open"),
        ("postgresql://me:sesame%40%2F@/d?host=FOLDER&user=me@home", "cannot open"),
        ("postgresql://me:sesame%zz@127.0.0.1/d", "malformed"),
        ("postgresql://me:sesame%ff@127.0.0.1/d", "malformed"),
        ("postgresql://me:open@sesame@127.0.0.1/d", "malformed"),
        ("postgresql://me:o?pen@sesame@127.0.0.1/d", "malformed"),
        ("postgresql://me:12/sesame@127.0.0.1/d", "malformed"),
        ("postgresql://me:sesame/d", "malformed"),
        ("postgresql://127.0.0.1?password=open@sesame", "malformed"),
        ("mysql://me:sesame@127.0.0.1/d", "not a mysql:// URL"),
        ("host=127.0.0.1 password=sesame", "connection string"),
        ("password = sesame://", "connection string"),
        ("Server=127.0.0.1;Pwd=sesame", "connection string"),
        ("me:sesame@127.0.0.1/d", "connection string"),
        ("postgresql:/me:sesame@127.0.0.1/d", "connection string"),
        ("jdbc:postgresql://127.0.0.1/d?password=sesame", "connection string"),
    ],
)
def test_no_message_or_folder_shows_a_password(capsys, tmp_path, monkeypatch, address, cause):
    monkeypatch.chdir(tmp_path)
    if "FOLDER" not in address:
        monkeypatch.setattr("psycopg.connect", lambda **_: pytest.fail("it was not refused"))
    address = address.replace("FOLDER", str(tmp_path))
    for command in (["serve", "--data", address], ["move", "--from", address, "--to", "new"]):
        assert main(command) == 1
        error = capsys.readouterr().err
        assert (cause in error, "sesame" in error) == (True, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["env=prod/streams", "me@work", "./user=me", "at 12:00"])
def test_an_odd_folder_is_still_a_folder(connect, tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    connect(folder)
    assert (tmp_path / folder / "driftcal.db").exists()


@on_both_databases
def test_a_stream_moves_there_and_back_whole(start, new_address, tmp_path, capsys):
    def seen(server):
        listing = server.http.get("/v1/streams/s/maps").json()
        listing["maps"] = listing["maps"][-2:]  # Another may be published at any moment.
        return as_bytes(server.live()), listing, server.map(1)[1].to_json()

    api = start(tmp_path / "home")
    api.create()
    api.create("stays")
    api.send_biased("a")
    api.wait(101)
    eventually(lambda: api.map()[0] == 2)
    api.http.put("/v1/streams/s/pin", json={"map": 1}).raise_for_status()
    api.issue(forecasts("xy"))
    before, crashed, away = seen(api), str(api.back_up(tmp_path / "copy")), str(new_address())

    assert main(["move", "stays", "misspelt", "--from", crashed, "--to", away]) == 1
    assert main(["move", "s", "--from", crashed, "--to", away]) == 0
    assert main(["move", "--from", away, "--to", str(tmp_path / "back"), "--keep"]) == 0
    assert main(["move", "--from", away, "--to", str(tmp_path / "back")]) == 1
    assert main(["move", "s", "--from", crashed, "--to", str(tmp_path / "other")]) == 1
    printed = capsys.readouterr()
    assert printed.out == "moved s\ncopied s\n"
    assert "already has a stream 's'" in printed.err
    assert "has no stream 's'" in printed.err
    assert start(crashed).http.get("/v1/streams").json() == {"streams": ["stays"]}
    for place in (away, tmp_path / "back"):
        assert seen(start(place, now=api.now)) == before


@on_both_databases
def test_a_move_that_fails_leaves_the_original_and_no_copy(store, connect, tmp_path, monkeypatch):
    filled(store)
    before, target = contents(store), connect(tmp_path / "target")
    insert = target.insert
    monkeypatch.setattr(target, "insert", lambda *row: row[0] == "maps" or insert(*row))
    with pytest.raises(OSError, match="differs from the original"):
        moving.move("s", store, target)
    assert (contents(store), target.names(), contents(target)) == (before, [], [[]] * 4)


@on_both_databases
@pytest.mark.parametrize("grown", [None, "copy", "original"])
def test_a_move_that_was_killed_before_its_delete_can_be_finished(
    connect, address, tmp_path, monkeypatch, capsys, grown
):
    def die(*_):
        raise KeyboardInterrupt

    stores = {"original": connect(tmp_path / "home"), "copy": connect()}
    filled(stores["original"])
    with monkeypatch.context() as patch:
        patch.setattr(stores["original"], "delete", die)
        with pytest.raises(KeyboardInterrupt):
            moving.move("s", *stores.values())
    if grown:
        stores[grown].append([(stores[grown].ownerships()["s"].lease, call(4))])
    for store in stores.values():
        store.close()
    command = ["move", "s", "--from", str(tmp_path / "home"), "--to", str(address)]
    if grown == "original":
        assert main(command) == 1
        assert "--replace" in capsys.readouterr().err
        command.append("--replace")
    assert main(command) == main(command) == 0
    assert connect(tmp_path / "home").names() == []
    assert len(list(connect().calls("s", 0))) == (4 if grown else 3)


@on_postgres
def test_a_stream_does_not_replace_itself(store, address, capsys):
    filled(store)
    before = contents(store)
    assert main(["move", "--from", address, "--to", address, "--replace"]) == 1
    assert "the same store" in capsys.readouterr().err
    assert (store.names(), contents(store)) == (["s"], before)
