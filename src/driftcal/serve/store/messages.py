"""A message queue between servers, through the PostgreSQL database that they share.

A message is a row of the unlogged table `mail`, announced by NOTIFY. It uses threads, since
psycopg's asynchronous connections do not work with the default event loop on Windows.
"""

import asyncio
import json
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from driftcal.serve.store.base import Receiver, StoreError
from driftcal.serve.store.pool import Pool

_RECONNECT_SECONDS = 0.25
_MAX_BATCH = 64
_SEND = """
WITH sent AS (
    INSERT INTO driftcal.mail SELECT recipient, now(), head, body
    FROM unnest(%b::bigint[], %b::text[], %b) AS new (recipient, head, body)
    RETURNING recipient
)
SELECT pg_notify('driftcal_' || recipient, ''), set_config('synchronous_commit', 'off', true)
FROM sent
"""
_RECEIVE = """
DELETE FROM driftcal.mail WHERE recipient = %s
RETURNING extract(epoch FROM now() - sent)::float, head, body
"""

_log = logging.getLogger(__name__)


class PostgresMessageQueue:
    """One server's end of the queue. It keeps one of the pool's connections for LISTEN."""

    def __init__(
        self, pool: Pool, server: int, receive: Receiver, on_loss: Callable[[], None]
    ) -> None:
        self._pool, self._server = pool, server
        self._receive, self._on_loss = receive, on_loss
        self._outgoing: asyncio.Queue[tuple[int, str, bytes]] = asyncio.Queue()
        self._failing: set[str] = set()
        self._is_stopped = threading.Event()

    def send(self, server: int, head: dict[str, Any], body: bytes) -> None:
        self._outgoing.put_nowait((server, json.dumps(head), body))

    async def run(self) -> None:
        loop, sender = asyncio.get_running_loop(), ThreadPoolExecutor(1, "message sender")
        threading.Thread(target=self._listen, args=[loop], name="listener", daemon=True).start()
        try:
            while True:
                messages = [await self._outgoing.get()]
                while len(messages) < _MAX_BATCH and not self._outgoing.empty():
                    messages.append(self._outgoing.get_nowait())
                try:
                    await loop.run_in_executor(sender, self._insert, messages)
                except StoreError as error:
                    while not self._outgoing.empty():
                        self._outgoing.get_nowait()
                    self._log_failure("send to", error)
        finally:
            self._is_stopped.set()
            sender.shutdown(wait=False)

    def _insert(self, messages: list[tuple[int, str, bytes]]) -> None:
        with self._pool.connection() as db:
            db.execute(_SEND, list(map(list, zip(*messages, strict=True))))
        self._failing.discard("send to")

    def _listen(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            while not self._is_stopped.is_set():
                try:
                    self._deliver(loop)
                except StoreError as error:
                    loop.call_soon_threadsafe(self._log_failure, "receive from", error)
                    self._is_stopped.wait(_RECONNECT_SECONDS)

    def _deliver(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._pool.connection() as db, closing(db):  # So that its settings are not reused.
            db.execute(f"SET synchronous_commit = off; LISTEN driftcal_{self._server}")
            while not self._is_stopped.is_set():
                for age, head, body in db.execute(_RECEIVE, [self._server], binary=True):
                    loop.call_soon_threadsafe(self._receive, age, json.loads(head), body)
                self._failing.discard("receive from")
                for _ in db.notifies(timeout=1, stop_after=1):
                    pass

    def _log_failure(self, action: str, error: StoreError) -> None:
        if action not in self._failing:
            _log.error("cannot %s other servers: %s", action, error)
        self._failing.add(action)
        self._on_loss()
