"""The routes under `/v1`. Their docstrings are their OpenAPI descriptions."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Request, Response
from pydantic import TypeAdapter
from pydantic_core import to_json

from driftcal.live import LiveCalibrator
from driftcal.live.names import MAX_NAME_LENGTH
from driftcal.live.settings import Unreported
from driftcal.serve import schemas, starts
from driftcal.serve.events import parse
from driftcal.serve.limits import MAX_BODY_BYTES, MAX_STATE_BYTES, STREAM_NAME, Refusal
from driftcal.serve.openapi import FILE, body, json_body, operation_id, refusals
from driftcal.serve.service import Service, serialised
from driftcal.serve.stream import Stream

Name = Annotated[str, Path(pattern=STREAM_NAME, examples=["fraud"])]
Label = Annotated[str | None, Query(max_length=MAX_NAME_LENGTH)]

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

router = APIRouter(
    prefix="/v1/streams",
    responses=refusals(401, 403, 404, 422, 503),
    generate_unique_id_function=operation_id,
)


@router.post(
    "/{name}/forecasts",
    response_model=schemas.Calibrated,
    responses=refusals(409, 413, 429),
    openapi_extra=json_body(
        schemas.Batch[schemas.Forecast[schemas.Probability | schemas.Vector]],
        {"events": [{"id": "a", "p": 0.3}]},
    ),
)
async def post_forecasts(name: Name, request: Request) -> Response:
    """Calibrate scores and remember them. An open id gets its first forecast again."""
    return _json(await service_of(request).submit(name, "forecasts", await _read(request)))


@router.post(
    "/{name}/outcomes",
    response_model=schemas.Counts,
    responses=refusals(409, 413),
    openapi_extra=json_body(schemas.Batch[schemas.Outcome], {"events": [{"id": "a", "y": 1}]}),
)
async def post_outcomes(name: Name, request: Request) -> Response:
    """Report what happened. An outcome counts once, however often it is sent."""
    return _json(await service_of(request).submit(name, "outcomes", await _read(request)))


@router.put(
    "/{name}",
    openapi_extra=json_body(
        schemas.Settings, {"window": "72h", "unreported": "negative", "keep_rate": 0.1}
    ),
    **_CREATION,
)
async def put_stream(name: Name, request: Request) -> Response:
    """Create a stream. Repeating this is harmless."""
    settings = parse(_SETTINGS, await _read(request))
    return await _create(request, name, lambda: starts.untrained(settings))


@router.get("/{name}", response_model=schemas.Status)
async def get_stream(name: Name, request: Request) -> Response:
    """A stream's settings, counts, scores and alarms."""
    return await _status(service_of(request), name)


@router.delete("/{name}", status_code=204)
async def delete_stream(name: Name, request: Request) -> None:
    """Drop a stream, with its open forecasts and all that it has learned."""
    await service_of(request).delete(name)


@router.get(
    "/{name}/map",
    response_model=dict[str, Any],
    responses={304: {"description": "The map is the one that If-None-Match names."}},
)
async def get_map(
    name: Name,
    request: Request,
    segment: Label = None,
    model: Label = None,
    if_none_match: Annotated[str, Header()] = "",
) -> Response:
    """The frozen map of one segment and model version, for `driftcal.FrozenMap.from_json`."""
    service = service_of(request)
    async with service.reading():
        frozen = service.get(name).live.freeze(segment, model)
    content = frozen.to_json().encode()
    tag = f'"{hashlib.sha256(content).hexdigest()[:32]}"'
    headers = {"ETag": tag, "Cache-Control": "no-cache"}
    if tag in if_none_match or if_none_match == "*":
        return Response(None, 304, headers)
    return Response(content, 200, headers, "application/json")


@router.put("/{name}/state", openapi_extra=body(FILE), **_CREATION)
async def put_state(
    name: Name,
    request: Request,
    window: Annotated[schemas.Window | None, Query()] = None,
    unreported: Unreported | None = None,
) -> Response:
    """Create a stream from a saved state, such as that of `driftcal replay --save`."""
    if others := sorted(request.query_params.keys() - {"window", "unreported"}):
        advice = "only window and unreported can differ from the state's"
        raise Refusal(422, f"{others[0][:100]} is not a known parameter: {advice}")
    file = await _read(request, MAX_STATE_BYTES)
    seed = await asyncio.to_thread(lambda: hashlib.sha256(file).hexdigest())
    return await _create(request, name, lambda: starts.seeded(file, window, unreported), seed)


@router.get("/{name}/state", response_class=Response, responses={200: {"content": FILE}})
async def get_state(name: Name, request: Request) -> Response:
    """The stream's whole calibrator, as a file for `driftcal.load` or `driftcal inspect`."""
    service = service_of(request)
    async with service.reading():
        state = service.get(name).state()
    return Response(await serialised(state), media_type="application/octet-stream")


@router.get("")
async def list_streams(request: Request) -> schemas.Streams:
    """The names of all streams."""
    async with service_of(request).reading() as streams:
        return {"streams": sorted(streams)}


def service_of(request: Request) -> Service:
    """The app's service. A FastAPI dependency would cost as much as a small forecast does."""
    service: Service = request.app.state.service
    return service


async def _create(
    request: Request, name: str, start: Callable[[], LiveCalibrator], seed: str | None = None
) -> Response:
    try:
        live = await asyncio.to_thread(start)
    except ValueError as error:
        raise Refusal(422, str(error)) from None
    await asyncio.to_thread(starts.rehearse, live.inputs)
    is_new = await service_of(request).create(Stream(name, live, seed))
    return await _status(service_of(request), name, 201 if is_new else 200)


async def _status(service: Service, name: str, code: int = 200) -> Response:
    async with service.reading():
        return _json(service.get(name).status().to_dict(), code)


async def _read(request: Request, limit: int = MAX_BODY_BYTES) -> bytes:
    """The body, given up on as soon as it is known to be too long."""
    chunks, size = [], 0
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                break
        else:
            return b"".join(chunks)
    raise Refusal(413, f"the body is over the limit of {limit >> 20} MiB")


def _json(reply: dict[str, Any], status: int = 200) -> Response:
    return Response(to_json(reply, inf_nan_mode="null"), status, media_type="application/json")
