"""The store as a schema of a PostgreSQL database, for any number of processes."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from driftcal.serve.store.base import (
    LeaseLost,
    MessageQueue,
    Receiver,
    Row,
    Store,
    StoreError,
    random_id,
)
from driftcal.serve.store.messages import PostgresMessageQueue
from driftcal.serve.store.pool import Connection, Pool
from driftcal.serve.store.schema import FORMAT, TABLES, Call, Lease, create_table, require_readable

# An @ may end the user and password, or be in the query. Anywhere else, libpq has taken part of a
# password for a host or a database, and its errors would quote that.
_UNAMBIGUOUS = re.compile(r"\w+://(?![^@/]*\?\w+=[^@/]*@)([^@/]*@)?+[^@?]*(\?.*)?")
# The URL may override these. Without the timeouts, a dead network holds a connection for minutes.
_DEFAULTS = {
    "target_session_attrs": "read-write",
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
}
_SESSION = """
SET search_path = driftcal;
SET default_transaction_isolation = 'read committed';
SET lock_timeout = '5s';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') = 'off';
SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout';
"""
# A table with no key refuses updates and deletes once it is in a publication.
_KEYLESS = [f"ALTER TABLE {table} REPLICA IDENTITY FULL" for table in ("probe", "format")]
_NEW = [
    *(create_table(table, "BYTEA") for table in TABLES),
    # Compressing what is about to be deleted would cost more than all the rest of a request.
    "ALTER TABLE calls ALTER body SET STORAGE EXTERNAL, ALTER forecasts SET STORAGE EXTERNAL",
    *(f"ALTER TABLE {name} ALTER content SET STORAGE EXTERNAL" for name in ("pieces", "maps")),
    "CREATE TABLE servers (id BIGINT PRIMARY KEY, expires TIMESTAMPTZ NOT NULL)",
    "CREATE UNLOGGED TABLE mail (recipient BIGINT, sent TIMESTAMPTZ, head TEXT, body BYTEA)",
    "ALTER TABLE mail ALTER body SET STORAGE EXTERNAL",
    "CREATE INDEX ON mail (recipient)",
    f"CREATE TABLE format AS SELECT {FORMAT} AS number",
    *_KEYLESS,
]
_FROM_FORMAT_2 = [
    *(create_table(table, "BYTEA") for table in ("deleted", "arrivals")),
    *_KEYLESS,
    "UPDATE format SET number = 3",
]
# A server that was paused in a transaction would keep its row locks, and so its streams, for ever.
_END_EXPIRED_TRANSACTIONS = """
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND xact_start IS NOT NULL
AND application_name IN (SELECT 'driftcal ' || id FROM servers WHERE expires <= now())
"""
_SETUP_LOCK = int.from_bytes(b"driftcal") >> 1
# A single statement, so that no lock is held between round trips. If the lease is lost, or the
# preceding call is missing from the log, the name is NULL and violates its constraint.
_APPEND = """
INSERT INTO calls
SELECT (
    SELECT name FROM streams WHERE name = new.name AND fence = new.fence AND (
        snapshot >= new.follows
        OR (SELECT true FROM calls WHERE stream = new.name AND number = new.follows)
    ) FOR SHARE
), number, verb, time, body, forecasts
FROM unnest(%b::bigint[], %b::text[], %b::bigint[], %b::bigint[], %b::text[], %b::float[], %b, %b)
    AS new (follows, name, fence, number, verb, time, body, forecasts)
"""


class PostgresStore(Store):
    """Leases are timed by the database's clock, so the servers' clocks need not agree."""

    lease_seconds = 5.0
    _ROW_LOCK = "FOR SHARE"

    def __init__(self, url: str) -> None:
        given = _parameters_of(url)
        super().__init__(f"postgresql://{given.get('host', '')}/{given.get('dbname', '')}")
        self._parameters: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        self._parameters["application_name"] = f"driftcal {self.server}"
        self._pool = Pool(self._connect)
        self._database_start: list[Row] | None = None
        try:
            self._prepare()
            self.renew()
        except BaseException as error:
            self._pool.close_idle()
            if isinstance(error, StoreError):
                raise OSError(f"cannot open {self.location}: {error}") from None
            raise

    def _prepare(self) -> None:
        with self.transaction():
            self.run("SELECT pg_advisory_xact_lock(:key)", key=_SETUP_LOCK)
            tables = self.run("SELECT tablename FROM pg_tables WHERE schemaname = 'driftcal'")
            if not tables:
                # Even with IF NOT EXISTS, this needs a right that the schema's owner may lack.
                if not self.run("SELECT 1 FROM pg_namespace WHERE nspname = 'driftcal'"):
                    self.run("CREATE SCHEMA driftcal")
                for statement in _NEW:
                    self.run(statement)
            elif ("format",) not in tables:
                raise ValueError(f"{self.location} has a schema named driftcal, but not driftcal's")
            [(version,)] = self.run("SELECT number FROM format")
            require_readable(version, self.location)
            for statement in _FROM_FORMAT_2 if version == 2 else ():
                self.run(statement)
        with self._pool.connection() as db:
            db.execute(
                "DELETE FROM servers WHERE expires < now() - interval '1 day';"
                "DELETE FROM mail WHERE ctid IN (SELECT ctid FROM mail "
                "WHERE sent < now() - interval '1 minute' FOR UPDATE SKIP LOCKED)"
            )

    def run(self, statement: str, **values: Any) -> list[Row]:
        with self._pool.connection() as db:
            cursor = db.execute(_in_psycopg_style(statement), values, binary=True)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._pool.connection() as db, db.transaction():
            yield

    def append(self, calls: Sequence[tuple[Lease, Call]]) -> None:
        follows = {lease: call.number - 1 for lease, call in reversed(calls)}
        columns = zip(*((follows[lease], *lease, *call) for lease, call in calls), strict=True)
        with self._pool.connection() as db:
            try:
                db.execute(_APPEND, list(map(list, columns)))
            except psycopg.errors.NotNullViolation:
                raise LeaseLost from None

    def take_over(self, leases: Iterable[Lease]) -> list[Lease]:
        self.run(_END_EXPIRED_TRANSACTIONS)
        return super().take_over(leases)

    def renew(self) -> None:
        self.run(
            "INSERT INTO servers VALUES (:server, now() + make_interval(secs => :seconds)) "
            "ON CONFLICT (id) DO UPDATE SET expires = excluded.expires",
            server=self.server,
            seconds=self.lease_seconds,
        )

    def servers(self) -> set[int]:
        return {server for (server,) in self.run("SELECT id FROM servers WHERE expires > now()")}

    def message_queue(self, receive: Receiver, on_loss: Callable[[], None]) -> MessageQueue:
        return PostgresMessageQueue(self._pool, self.server, receive, on_loss)

    def close(self) -> None:
        with suppress(StoreError):  # Then the leases expire by themselves.
            self.run("DELETE FROM servers WHERE id = :server", server=self.server)
        self._pool.close_idle()

    def _connect(self) -> Connection:
        db = psycopg.connect(**self._parameters, autocommit=True)
        try:
            db.execute(_SESSION)
            self._invalidate_leases_after_failover(db)
        except psycopg.Error:
            db.close()
            raise
        return db

    def _invalidate_leases_after_failover(self, db: Connection) -> None:
        """A promoted replica or a restored copy may lack commits that this server has in memory.

        Both are detected by a change in the database's start time. New fencing tokens then reject
        any write that builds on the lost commits, and make each stream reload from the database.
        """
        start = db.execute("SELECT pg_postmaster_start_time()", binary=True).fetchall()
        if self._database_start not in (None, start):
            self._pool.close_idle()
            update = "UPDATE streams SET fence = %s WHERE holder = %s"
            db.execute(update, [random_id(), self.server])
        self._database_start = start


def _parameters_of(url: str) -> dict[str, Any]:
    with suppress(psycopg.Error, UnicodeError):  # Their messages may quote the password.
        given = conninfo_to_dict(url)
        if _UNAMBIGUOUS.fullmatch(url) and re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            return given
    raise ValueError(
        "the PostgreSQL URL is malformed: write postgresql://USER:PASSWORD@HOST/DATABASE, with "
        "special characters percent-encoded (%40 for @, %2F for /), or set PGPASSWORD"
    )


@functools.cache
def _in_psycopg_style(statement: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", statement)
