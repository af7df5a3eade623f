"""Forwarding a request to the server that holds its stream, so that any server can take it."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from fastapi import Request, Response
from starlette.types import ASGIApp

from driftcal.serve.errors import RequestError, unknown_stream
from driftcal.serve.middleware import FORWARDED
from driftcal.serve.service import Service

BODY = "driftcal.body"
"""The key in the ASGI scope of a body that has been read."""

_MISDIRECTED = 421
_TIMEOUT = 10.0  # For the stream to have a holder, and for the holder's response.
_POLL = 0.05
_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie")

_log = logging.getLogger(__name__)


class Message(NamedTuple):
    """An HTTP request or response. `head` has everything but the body, as JSON values."""

    head: dict[str, Any]
    body: bytes = b""


class Forwarder:
    """Sends requests through the store's message queue, and retries if their holder fails."""

    def __init__(self, service: Service, app: ASGIApp) -> None:
        self._leases, self._store, self._app = service.leases, service.store, app
        self._queue = self._store.message_queue(self._receive, self._fail_pending)
        self._pending: dict[int, asyncio.Future[Message | None]] = {}
        self._serials = itertools.count()
        self._handlers: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Send and receive messages. On exit, briefly wait for requests that are being handled."""
        task = asyncio.create_task(self._queue.run() if self._queue else asyncio.sleep(0))
        try:
            yield
        finally:
            if self._handlers:
                await asyncio.wait(self._handlers, timeout=1)
            task.cancel()
            await asyncio.wait([task])

    async def forward(self, request: Request, name: str) -> Response:
        """Forward a request, without its credentials, since it passes through the database."""
        scope = request.scope
        if FORWARDED in scope:  # The first server will look for the holder again.
            return Response(status_code=_MISDIRECTED)
        head = {key: scope[key] for key in ("method", "scheme", "path", "root_path")}
        head["query"] = scope["query_string"].decode("latin-1")
        head["headers"] = [h for h in request.headers.items() if h[0] not in _SECRET_HEADERS]
        reply = await self.to_holder(name, Message(head, scope.get(BODY, b"")))
        return Response(reply.body, reply.head["status"], dict(reply.head["headers"]))

    async def to_holder(self, name: str, request: Message) -> Message:
        """The response of whichever server holds a stream."""
        deadline = time.monotonic() + _TIMEOUT
        while time.monotonic() < deadline:
            if self._leases.write_error:
                raise RequestError(503, self._leases.write_error)
            if name not in self._leases.holders:
                if not await asyncio.to_thread(self._store.has, name):
                    raise unknown_stream(name)
                await self._leases.renew()
            if holder := self._leases.holders.get(name):
                reply = await self.to_server(holder, request, name, deadline - time.monotonic())
                if reply and reply.head["status"] != _MISDIRECTED:
                    return reply
            await asyncio.sleep(_POLL)
        _log.warning("no server has answered for stream %r in %g s", name, _TIMEOUT)
        raise RequestError(503, f"no server has answered for stream {name!r}: retry")

    async def to_server(
        self, server: int, request: Message, name: str, timeout: float
    ) -> Message | None:
        """One server's response, or None if it loses the named stream or times out."""
        if server == self._store.server or not self._queue:
            return await self._call_app(request)
        serial, deadline = next(self._serials), time.monotonic() + timeout
        reply: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
        self._pending[serial] = reply
        self._queue.send(
            server, {**request.head, "from": [self._store.server, serial]}, request.body
        )
        try:
            while self._leases.holders.get(name) == server and time.monotonic() < deadline:
                if (await asyncio.wait([reply], timeout=_POLL))[0]:
                    return reply.result()
            return None
        finally:
            del self._pending[serial]

    def _receive(self, age: float, head: dict[str, Any], body: bytes) -> None:
        if "to" in head:
            with suppress(KeyError, asyncio.InvalidStateError):  # The request has timed out.
                self._pending[head["to"]].set_result(Message(head, body))
        elif age < _TIMEOUT:
            task = asyncio.create_task(self._handle(Message(head, body)))
            self._handlers.add(task)
            task.add_done_callback(self._handlers.discard)

    def _fail_pending(self) -> None:
        for reply in self._pending.values():
            if not reply.done():
                reply.set_result(None)

    async def _handle(self, request: Message) -> None:
        assert self._queue
        (server, serial), reply = request.head["from"], await self._call_app(request)
        self._queue.send(server, {**reply.head, "to": serial}, reply.body)

    async def _call_app(self, request: Message) -> Message:
        """Handle a request in this process, through the ASGI interface."""
        head, sent = request.head, []
        query = head.get("query", "").encode("latin-1")
        raw = [tuple(text.encode("latin-1") for text in h) for h in head.get("headers", [])]
        scope = {**head, "type": "http", "query_string": query, "headers": raw, FORWARDED: True}

        async def receive() -> dict[str, Any]:
            return {"type": "http.request", "body": request.body}

        async def send(message: Any) -> None:
            sent.append(message)

        try:
            await self._app(scope, receive, send)
        except Exception:  # The app has already sent its 500.
            _log.exception("a forwarded request failed")
        headers = [[text.decode("latin-1") for text in header] for header in sent[0]["headers"]]
        body = b"".join(message.get("body", b"") for message in sent[1:])
        return Message({"status": sent[0]["status"], "headers": headers}, body)
