"""The routes that create, describe, copy and delete streams."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import IO, Annotated, Any

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import TypeAdapter

from driftcal.live import LiveCalibrator
from driftcal.live.settings import Unreported
from driftcal.serve import readers, schemas, snapshots, starts
from driftcal.serve.limits import MAX_STATE_BYTES, Refusal
from driftcal.serve.openapi import FILE, body, json_body, refusals, streams_router
from driftcal.serve.parsing import parse
from driftcal.serve.requests import Name, body_of, chunks, json_reply, service_of
from driftcal.serve.store.base import PIECE_BYTES
from driftcal.serve.stream import Stream

_SETTINGS = TypeAdapter(schemas.Settings)
_CREATION: dict[str, Any] = {
    "status_code": 201,
    "response_model": schemas.Status,
    "response_description": "The stream was created.",
    "responses": {
        200: {"model": schemas.Status, "description": "It was already there."},
        **refusals(409, 413, 429),
    },
}

router = streams_router()


@router.put(
    "/{name}",
    openapi_extra=json_body(schemas.Settings, {"window": "72h", "unreported": "negative"}),
    **_CREATION,
)
async def put_stream(name: Name, request: Request) -> Response:
    """Create a stream. Repeating this is harmless."""
    settings = parse(_SETTINGS, await body_of(request))
    return await _create(request, name, lambda: starts.untrained(settings))


@router.get("/{name}", response_model=schemas.Status)
async def get_stream(name: Name, request: Request) -> Response:
    """A stream's settings, counts, scores and alarms, and its map in force."""
    async with service_of(request).reading(name) as stream:
        return json_reply(stream.status().to_dict())


@router.delete("/{name}", status_code=204)
async def delete_stream(name: Name, request: Request) -> None:
    """Drop a stream, with its open forecasts, its maps and all that it has learned."""
    await service_of(request).delete(name)


@router.put("/{name}/state", openapi_extra=body(FILE), **_CREATION)
async def put_state(
    name: Name,
    request: Request,
    window: Annotated[schemas.Window | None, Query()] = None,
    unreported: Unreported | None = None,
) -> Response:
    """Create a stream from a saved state, such as that of `driftcal replay --save`."""
    with snapshots.scratch_file() as file:
        digest = hashlib.sha256()
        async for chunk in chunks(request, MAX_STATE_BYTES):
            digest.update(chunk)
            await asyncio.to_thread(file.write, chunk)
        file.seek(0)
        now = service_of(request).wall_clock()
        start = functools.partial(starts.seeded, file, window, unreported, now)
        return await _create(request, name, start, digest.hexdigest())


@router.get("/{name}/state", response_class=Response, responses={200: {"content": FILE}})
async def get_state(name: Name, request: Request) -> Response:
    """The stream's whole calibrator, as a file for `driftcal.load` or `driftcal inspect`."""
    file, size = await asyncio.to_thread(snapshots.as_file, await service_of(request).state(name))
    headers = {"Content-Length": str(size)}
    return StreamingResponse(_pieces(file), 200, headers, "application/octet-stream")


@router.get("")
async def list_streams(request: Request) -> schemas.Streams:
    """The names of all streams."""
    return {"streams": await asyncio.to_thread(service_of(request).store.names)}


@readers.reader
def seed_and_status(stream: Stream) -> Any:
    """What tells whether a stream is the one that a request would create."""
    return stream.seed, stream.status().to_dict()


async def _create(
    request: Request, name: str, start: Callable[[], LiveCalibrator], seed: str | None = None
) -> Response:
    try:
        live = await asyncio.to_thread(start)
    except ValueError as error:
        raise Refusal(422, str(error)) from None
    await asyncio.to_thread(starts.rehearse, live.inputs)
    new = Stream(name, live, seed)
    is_new = await service_of(request).create(new)
    old_seed, status = await readers.read(request, name, seed_and_status)
    if status["settings"] != new.settings:
        detail = f"stream {name!r} already exists with other settings: change them with PATCH"
        raise Refusal(409, detail, settings=status["settings"])
    if seed not in (None, old_seed):
        raise Refusal(409, f"stream {name!r} exists, and began from another state")
    return json_reply(status, 201 if is_new else 200)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while piece := file.read(PIECE_BYTES):
            yield piece
