"""The routes by which one server reads streams that another holds, and the calls to them.

They answer only forwarded requests. A public route about a single stream needs none of this,
since the whole request is forwarded to the holder.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import from_json

from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.forwarding import Message
from driftcal.serve.middleware import FORWARDED
from driftcal.serve.overview import Overviews, overview
from driftcal.serve.routes.common import json_response, service_of
from driftcal.serve.stream import Stream

_READERS: dict[str, Callable[[Stream], Any]] = {
    "overview": overview,
    "seed_and_status": lambda stream: (stream.seed, stream.status().to_dict()),
}
_CONCURRENCY = 4
_TIMEOUT = 5.0

router = APIRouter(prefix="/held", include_in_schema=False)


async def read_seed_and_status(request: Request, name: str) -> Any:
    """The digest of the state that a stream was created from, and its status."""
    message = Message({"method": "GET", "path": f"/held/seed_and_status/{name}"})
    reply = await request.app.state.forwarder.to_holder(name, message)
    if reply.head["status"] != 200:
        raise RequestError(503, f"stream {name!r} cannot be read: {reply.body.decode()}")
    return from_json(reply.body)


async def read_overviews(request: Request) -> Overviews:
    """Every stream's overview, in order of name. It is None if no server answers for it."""
    leases, to_server = service_of(request).leases, request.app.state.forwarder.to_server
    await leases.renew()
    overviews: Overviews = dict.fromkeys(sorted(leases.holders))
    servers = {server: name for name, server in leases.holders.items() if server}
    message = Message({"method": "GET", "path": "/held/overview"})
    calls = (to_server(server, message, name, _TIMEOUT) for server, name in servers.items())
    for reply in await asyncio.gather(*calls):
        if reply and reply.head["status"] == 200:
            overviews |= from_json(reply.body)
    return overviews


@router.get("/{function}/{name}")
async def read_held(function: str, name: str, request: Request) -> Response:
    return json_response(await _read(request, name, function))


@router.get("/{function}")
async def read_all_held(function: str, request: Request) -> Response:
    names, results = service_of(request).names(), {}

    async def work() -> None:
        while names:
            name = names.pop()
            with suppress(StreamNotHeld, RequestError):
                results[name] = await _read(request, name, function)

    await asyncio.gather(*(work() for _ in range(_CONCURRENCY)))
    return json_response(results)


async def _read(request: Request, name: str, function: str) -> Any:
    if FORWARDED not in request.scope or function not in _READERS:
        raise RequestError(404, "Not Found")
    async with service_of(request).reading(name) as stream:
        return await asyncio.to_thread(_READERS[function], stream)
