"""The routes that create, describe, copy and delete streams."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import IO, Annotated, Any

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse

from driftcal.live import LiveCalibrator
from driftcal.live.settings import Unreported
from driftcal.serve import calibrators, responses, schemas, snapshots
from driftcal.serve.errors import RequestError
from driftcal.serve.limits import MAX_STATE_BYTES
from driftcal.serve.routes.common import Name, chunks, json_response, read_json, service_of
from driftcal.serve.routes.internal import read_seed_and_status
from driftcal.serve.routes.openapi import FILE, streams_router, takes, takes_json
from driftcal.serve.store.base import CHUNK_BYTES
from driftcal.serve.stream import Stream

_EXAMPLE = {"window": "72h", "unreported": "negative"}

router = streams_router()


def _creates_stream(arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the two successful responses of a creation to a route's decorator arguments."""
    arguments["responses"][200] = {"model": responses.Status, "description": "It already exists."}
    created = {"response_model": responses.Status, "response_description": "It was created."}
    return arguments | created | {"status_code": 201}


@router.put("/{name}", **_creates_stream(takes_json(schemas.Settings, _EXAMPLE, 409, 429)))
async def put_stream(name: Name, request: Request) -> Response:
    """Create a stream. This is idempotent: it returns 409 only if the settings differ."""
    settings = await read_json(request, schemas.Settings)
    return await _create(request, name, lambda: calibrators.from_settings(settings))


@router.get("/{name}", response_model=responses.Status)
async def get_stream(name: Name, request: Request) -> Response:
    """Get a stream's settings, counts, scores and alarms, and the id of its map in force."""
    async with service_of(request).reading(name) as stream:
        return json_response(stream.status().to_dict())


@router.delete("/{name}", status_code=204)
async def delete_stream(name: Name, request: Request) -> None:
    """Delete a stream, with its open forecasts, its maps and all that it has learned."""
    await service_of(request).delete(name)


@router.put("/{name}/state", **_creates_stream(takes(FILE, 409, 429)))
async def put_state(
    name: Name,
    request: Request,
    window: Annotated[schemas.Window | None, Query()] = None,
    unreported: Unreported | None = None,
) -> Response:
    """Create a stream from a state file, such as one that `driftcal replay --save` wrote.

    `window` and `unreported` default to the state's own, if it has them.
    """
    with snapshots.temporary_file() as file:
        digest = hashlib.sha256()
        async for chunk in chunks(request, MAX_STATE_BYTES):
            digest.update(chunk)
            await asyncio.to_thread(file.write, chunk)
        file.seek(0)
        now = service_of(request).wall_clock()
        build = functools.partial(calibrators.from_state, file, window, unreported, now)
        return await _create(request, name, build, digest.hexdigest())


@router.get("/{name}/state", response_class=Response, responses={200: {"content": FILE}})
async def get_state(name: Name, request: Request) -> Response:
    """Download the stream's calibrator, as a file for `driftcal.load` or `driftcal inspect`."""
    file, size = await asyncio.to_thread(snapshots.as_file, await service_of(request).state(name))
    headers = {"Content-Length": str(size)}
    return StreamingResponse(_read_chunks(file), 200, headers, "application/octet-stream")


@router.get("")
async def list_streams(request: Request) -> responses.Streams:
    """List the names of all streams."""
    return {"streams": await asyncio.to_thread(service_of(request).store.names)}


async def _create(
    request: Request, name: str, build: Callable[[], LiveCalibrator], seed: str | None = None
) -> Response:
    try:
        live = await asyncio.to_thread(build)
    except ValueError as error:
        raise RequestError(422, str(error)) from None
    await asyncio.to_thread(calibrators.warm_up, live.inputs)
    new = Stream(name, live, seed)
    is_new = await service_of(request).create(new)
    old_seed, status = await read_seed_and_status(request, name)
    if status["settings"] != new.settings:
        detail = f"stream {name!r} already exists with other settings: change them with PATCH"
        raise RequestError(409, detail, settings=status["settings"])
    if seed not in (None, old_seed):
        raise RequestError(409, f"stream {name!r} exists, and began from another state")
    return json_response(status, 201 if is_new else 200)


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
