"""PostgreSQL as it is really run: with replicas, publications, limits and old encodings."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from driftcal.serve import leases
from driftcal.serve.store import open_store
from driftcal.serve.store.base import LeaseLost, StoreError
from driftcal.serve.store.schema import FORMAT, Call
from tests.postgres import replicated_postgres
from tests.serve.servers import as_bytes, eventually, forecasts, outcomes

pytestmark = pytest.mark.system


@pytest.fixture
def database():
    return "postgres"


@pytest.fixture(scope="module")
def cluster():
    with replicated_postgres("-c fsync=off") as cluster:
        yield cluster


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


def accepted(server, kind, **request):
    """The reply, once it is not a request to retry."""

    def attempt():
        reply = server.http.post(f"/v1/streams/s/{kind}", json=request)
        return reply.status_code != 503 and reply.raise_for_status().json()

    return eventually(attempt)


def test_a_failover_loses_only_what_the_replica_lacks(cluster, start):
    url = cluster.new_database()
    holder, other = start(url), start(url)
    holder.create()
    holder.issue(forecasts("ab"))
    numbered = {"sender": "x", "sequence": 1, "events": outcomes("a")}
    cluster.stop_replication()
    holder.issue(forecasts(["lost"]))
    accepted(holder, "outcomes", **numbered)
    holder.http.put("/v1/streams/s/pin", json={}).raise_for_status()
    cluster.fail_over()

    assert accepted(holder, "outcomes", **numbered)["accepted"] == 1
    accepted(other, "forecasts", events=forecasts("c"))
    status = holder.status()
    assert (status["issued"], status["resolved"], status["in_force"]["pinned"]) == (3, 1, False)
    assert as_bytes(other.live()) == as_bytes(holder.live())  # One is rebuilt from the database.
    eventually(lambda: holder.http.get("/healthz").status_code == 200)


def test_a_snapshot_that_a_failover_interrupts_is_not_adopted(cluster):
    class Interrupted(io.BytesIO):
        def read(self, size):
            if self.tell() == 1:
                cluster.fail_over()
            return super().read(1)

    with closing(open_store(cluster.new_database())) as store:
        lease = store.create("s")
        cluster.stop_replication()
        with pytest.raises(LeaseLost):
            store.write_snapshot(lease, 5, Interrupted(b"abc"))
        assert store.head("s")[0] == 0


def test_a_standby_is_never_used_while_the_primary_restarts(cluster):
    with closing(open_store(cluster.new_database())) as store:
        cluster.wait_for_replica()
        cluster.crash()
        with pytest.raises(StoreError):
            store.names()
        cluster.start()
        store.renew()
        assert store.run("SELECT pg_is_in_recovery()") == [(False,)]


def test_a_log_never_gets_a_gap(api):
    api.issue(forecasts("a"))
    api.issue(forecasts("b"))
    api.sql("DELETE FROM calls WHERE number = 2 RETURNING 1")
    api.issue(forecasts("c"))
    assert api.sql("SELECT number FROM calls ORDER BY 1") == [(1,), (2,)]
    assert api.status()["issued"] == 2


def test_a_stream_that_cannot_be_loaded_is_shown_and_can_be_mended(
    api, start, new_address, monkeypatch
):
    monkeypatch.setattr(leases, "_RETRY_CORRUPT", 0.1)
    api.create("sound")
    for each in "abcd":
        api.issue(forecasts(each))
    copy = api.back_up(new_address())
    execute(copy, "DELETE FROM driftcal.calls WHERE number IN (2, 3)")
    execute(copy, "UPDATE driftcal.streams SET holder = 0")
    server = start(copy, waits=False)
    eventually(lambda: server.http.get("/healthz").status_code == 503)
    assert server.http.get("/healthz").json() == {"detail": "a stream cannot be loaded: s"}
    assert "call 2 is missing" in server.post("forecasts", forecasts("e")).text
    assert server.issue(forecasts("e"), "sound") == [0.5]
    metrics = server.http.get("/metrics").text
    for line in ('unloadable{stream="s"} 1', 'unloadable{stream="sound"} 0', 'up{stream="s"} 0'):
        assert f"driftcal_{line}" in metrics

    manual = (Path(__file__).parents[2] / "docs/fleet.md").read_text("utf-8")
    execute(copy, re.search(r"```sql\n(.*?)```", manual, re.DOTALL)[1])
    eventually(lambda: server.http.get("/healthz").status_code == 200)
    assert server.status()["issued"] == 2


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_a_published_database_recovers_from_a_failed_write(
    address, start, monkeypatch, is_upgraded
):
    def fail(_):
        raise StoreError("the connection is lost")

    execute(address, "CREATE PUBLICATION everything FOR ALL TABLES")
    api = start()
    api.create()
    if is_upgraded:
        api.stop()
        execute(
            address,
            "SET search_path = driftcal; UPDATE format SET number = 2;"
            "DROP TABLE deleted, arrivals; ALTER TABLE probe REPLICA IDENTITY DEFAULT;"
            "ALTER TABLE format REPLICA IDENTITY DEFAULT",
        )
        api = start()
    with monkeypatch.context() as patch:
        patch.setattr(api.store, "append", fail)
        assert api.post("forecasts", forecasts("a")).status_code == 503
    assert accepted(api, "forecasts", events=forecasts("a")) == {"calibrated": [0.5]}
    assert api.http.delete("/v1/streams/s").status_code == 204
    assert api.sql("SELECT number FROM format") == [(FORMAT,)]


def test_connections_outlast_an_idle_timeout_and_are_replaced_if_ended(address, start):
    execute(address, f"ALTER DATABASE {address.rpartition('/')[2]} SET idle_session_timeout = 500")
    holder, other = start(), start()
    holder.create()
    assert other.issue(forecasts("a")) == [0.5]
    assert holder.store.run("SHOW idle_session_timeout") == [("0",)]
    with closing(open_store(address)) as store:
        lease = store.create("t")
        own = f"application_name = 'driftcal {store.server}'"
        execute(
            address, f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE {own}"
        )
        store.append([(lease, Call(1, "advance", 0.0, b"", b""))])
        store.delete(lease)


def test_threads_share_the_few_connections_that_a_role_may_have(address, start, caplog):
    name = address.rpartition("/")[2]
    execute(address, f"CREATE ROLE {name} LOGIN CONNECTION LIMIT 2")
    execute(address, f"ALTER DATABASE {name} OWNER TO {name}")
    holder, other = start(address.replace("test@", f"{name}@")), start()
    holder.create()
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: (other.issue(forecasts([n])), holder.map()[0]), range(40))
        assert list(replies) == [([0.5], 1)] * 40

    execute(address, f"ALTER ROLE {name} CONNECTION LIMIT 0")
    execute(
        address, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{name}'"
    )
    eventually(lambda: "too many connections" in holder.http.get("/healthz").text)
    eventually(lambda: re.search("cannot receive from other servers", caplog.text))


def test_a_database_with_no_encoding(postgres, start):
    url = postgres.new_database("ENCODING 'SQL_ASCII' TEMPLATE template0")
    first = start(url)
    first.create()
    first.issue(forecasts("é", segment="é"))
    second = start(url)
    assert second.http.get("/v1/streams").json() == {"streams": ["s"]}
    first.stop()
    assert second.resolve(outcomes("é"))["accepted"] == 1
