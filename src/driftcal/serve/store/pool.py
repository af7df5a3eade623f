"""One server's connections to PostgreSQL, which all of its threads share."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, LifoQueue

import psycopg

from driftcal.serve.store.base import Row, StoreError

Connection = psycopg.Connection[Row]

_MOST_CONNECTIONS = 10
_PATIENCE, _POLL = 3.0, 0.05


class Pool:
    """Opens connections as they are needed. If the database allows no more, threads take turns."""

    def __init__(self, connect: Callable[[], Connection]) -> None:
        self._connect = connect
        self._idle: LifoQueue[Connection] = LifoQueue()
        self._open: set[Connection] = set()
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self._thread = threading.local()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """The one that this thread is using, or else an idle or a new one."""
        db = outer = getattr(self._thread, "db", None)
        try:
            db = self._thread.db = outer or self._take()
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

    def _take(self) -> Connection:
        deadline, refusal = time.monotonic() + _PATIENCE, None
        while time.monotonic() < deadline:
            if not refusal and self._idle.empty() and self._room.acquire(blocking=False):
                try:
                    self._open.add(db := self._connect())
                    return db
                except psycopg.Error as error:
                    self._room.release()
                    refusal = error
            if refusal and not self._open:
                break
            with suppress(Empty):
                if _is_alive(db := self._idle.get(timeout=_POLL)):
                    return db
                self._discard(db)
        raise refusal or StoreError(f"all {_MOST_CONNECTIONS} connections are busy")

    def _discard(self, db: Connection) -> None:
        db.close()
        self._open.remove(db)
        self._room.release()


def _is_alive(db: Connection) -> bool:
    """Whether the other end has not hung up. Finding out takes no round trip."""
    try:
        db.pgconn.consume_input()  # Its last message, if any,
        db.pgconn.consume_input()  # and then the end of the stream.
    except psycopg.OperationalError:
        return False
    return True
