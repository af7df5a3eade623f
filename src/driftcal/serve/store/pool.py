"""A pool of PostgreSQL connections, shared by one server's threads."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, LifoQueue

import psycopg

from driftcal.serve.store.base import Row, StoreError

Connection = psycopg.Connection[Row]

_MAX_CONNECTIONS = 10
_TIMEOUT, _POLL = 3.0, 0.05


class Pool:
    """Opens connections on demand. If the database allows no more, threads wait for an idle one."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._idle: LifoQueue[Connection] = LifoQueue()
        self._open: set[Connection] = set()
        self._slots = threading.Semaphore(_MAX_CONNECTIONS)
        self._thread = threading.local()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """The connection that this thread is already using, or else an idle or a new one."""
        db = outer = getattr(self._thread, "db", None)
        try:
            db = self._thread.db = outer or self._acquire()
            yield db
        except psycopg.Error as error:
            if db and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                db.close()  # Another host may be the primary now.
            raise StoreError(str(error).partition("\n")[0]) from error
        finally:
            if db and not outer:
                self._thread.db = None
                self._idle.put(db)
                if db.closed:
                    self.close_idle()  # What broke this one has probably broken them all.

    def close_idle(self) -> None:
        """Close the connections that no thread is using."""
        with suppress(Empty):
            while True:
                self._discard(self._idle.get_nowait())

    def _acquire(self) -> Connection:
        deadline, connect_error = time.monotonic() + _TIMEOUT, None
        while time.monotonic() < deadline:
            if not connect_error and self._idle.empty() and self._slots.acquire(blocking=False):
                try:
                    self._open.add(db := self._connect())
                    return db
                except psycopg.Error as error:
                    self._slots.release()
                    connect_error = error
            if connect_error and not self._open:
                break
            with suppress(Empty):
                if _is_alive(db := self._idle.get(timeout=_POLL)):
                    return db
                self._discard(db)
        raise connect_error or StoreError(f"all {_MAX_CONNECTIONS} connections are busy")

    def _discard(self, db: Connection) -> None:
        db.close()
        self._open.remove(db)
        self._slots.release()


def _is_alive(db: Connection) -> bool:
    """Whether the database has not closed the connection. The check needs no round trip."""
    try:
        db.pgconn.consume_input()  # Its last message, if any,
        db.pgconn.consume_input()  # and then the end of the stream.
    except psycopg.OperationalError:
        return False
    return True
