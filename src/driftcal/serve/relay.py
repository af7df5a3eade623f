"""Any server takes any request: one for a stream that is held elsewhere goes to its holder."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Message

from driftcal.serve.guard import RELAYED
from driftcal.serve.limits import Refusal
from driftcal.serve.service import Service

MISDIRECTED = 421
PATIENCE = 10.0
"""Seconds that a request waits for its stream to have a holder, and for the holder's reply."""

_POLL = 0.05

_log = logging.getLogger(__name__)


class Letter(NamedTuple):
    """A request or a reply. Its head has all but the body, as JSON values."""

    head: dict[str, Any]
    body: bytes = b""


class Relay:
    """Carries requests between servers. One whose holder dies is sent again to the next."""

    def __init__(self, service: Service, app: ASGIApp) -> None:
        self._leases, self._store, self._app = service.leases, service.store, app
        self._mailbox = self._store.mailbox(self._receive, self._give_up)
        self._awaited: dict[int, asyncio.Future[Letter | None]] = {}
        self._serials = itertools.count()
        self._answering: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Send and receive."""
        mail = asyncio.create_task(self._mailbox.run() if self._mailbox else asyncio.sleep(0))
        try:
            yield
        finally:
            if self._answering:
                await asyncio.wait(self._answering, timeout=1)
            mail.cancel()
            await asyncio.wait([mail])

    async def to_holder(self, name: str, request: Letter) -> Letter:
        """The reply of whichever server holds a stream."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if self._leases.trouble:
                raise Refusal(503, self._leases.trouble)
            if name not in self._leases.holders:
                if not await asyncio.to_thread(self._store.has, name):
                    raise no_stream(name)
                await self._leases.renew()
            if holder := self._leases.holders.get(name):
                reply = await self.to_server(holder, request, name, deadline)
                if reply and reply.head["status"] != MISDIRECTED:
                    return reply
            await asyncio.sleep(_POLL)
        _log.warning("no server has answered for stream %r in %g s", name, PATIENCE)
        raise Refusal(503, f"no server has answered for stream {name!r}: retry")

    async def to_server(
        self, server: int, request: Letter, name: str, deadline: float
    ) -> Letter | None:
        """A server's reply, or None if it loses the named stream or takes too long."""
        if server == self._store.server or not self._mailbox:
            return await self._answer(request)
        serial = next(self._serials)
        reply: asyncio.Future[Letter | None] = asyncio.get_running_loop().create_future()
        self._awaited[serial] = reply
        self._mailbox.send(
            server, {**request.head, "from": [self._store.server, serial]}, request.body
        )
        try:
            while self._leases.holders.get(name) == server and time.monotonic() < deadline:
                if (await asyncio.wait([reply], timeout=_POLL))[0]:
                    return reply.result()
            return None
        finally:
            del self._awaited[serial]

    def _receive(self, age: float, head: dict[str, Any], body: bytes) -> None:
        if "to" in head:
            with suppress(KeyError, asyncio.InvalidStateError):  # The asker has stopped waiting.
                self._awaited[head["to"]].set_result(Letter(head, body))
        elif age < PATIENCE:
            task = asyncio.create_task(self._reply_to(Letter(head, body)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    def _give_up(self) -> None:
        for reply in self._awaited.values():
            if not reply.done():
                reply.set_result(None)

    async def _reply_to(self, request: Letter) -> None:
        assert self._mailbox
        (server, serial), reply = request.head["from"], await self._answer(request)
        self._mailbox.send(server, {**reply.head, "to": serial}, reply.body)

    async def _answer(self, request: Letter) -> Letter:
        head, sent = request.head, []
        scope = {
            "type": "http",
            "method": head["method"],
            "scheme": head.get("scheme", "http"),
            "path": head["path"],
            "root_path": head.get("root_path", ""),
            "query_string": head.get("query", "").encode("latin-1"),
            "headers": [
                tuple(text.encode("latin-1") for text in h) for h in head.get("headers", [])
            ],
            RELAYED: True,
        }

        async def receive() -> Message:
            return {"type": "http.request", "body": request.body}

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(scope, receive, send)
        except Exception:  # The app has already sent its 500.
            _log.exception("a relayed request failed")
        headers = [[text.decode("latin-1") for text in header] for header in sent[0]["headers"]]
        body = b"".join(message.get("body", b"") for message in sent[1:])
        return Letter({"status": sent[0]["status"], "headers": headers}, body)


def no_stream(name: str) -> Refusal:
    """The refusal of a request for a stream that no server has."""
    return Refusal(404, f"there is no stream {name!r}: create it with PUT")
