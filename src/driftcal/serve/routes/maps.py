"""The routes that get, explain and pin maps. Any server reads numbered maps from the store."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import Header, Path, Query, Request, Response

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.core.maps.context_map import ContextMap
from driftcal.report.words import moment
from driftcal.serve import responses, schemas
from driftcal.serve.descriptions import DESCRIPTIONS
from driftcal.serve.errors import RequestError, unknown_stream
from driftcal.serve.limits import MAX_MAP_ID, MAX_MAPS_LISTED
from driftcal.serve.routes.common import (
    Name,
    Reason,
    Time,
    json_response,
    parse_time,
    query_stream,
    read_json,
    service_of,
)
from driftcal.serve.routes.openapi import streams_router, takes_json
from driftcal.serve.store.maps import MapArchive, digest_of
from driftcal.serve.store.schema import Activation
from driftcal.serve.stream import Stream

Label = Annotated[str | None, Query(max_length=MAX_NAME_LENGTH)]
ETags = Annotated[str, Header()]

MAP_HEADER, WARNING_HEADER = "Driftcal-Map", "Driftcal-Warning"

_MAX_CLOCK_SKEW = 2.0  # Seconds by which a caller's "now" may be ahead of ours.
_RETURNS_MAP: dict[str, Any] = {
    "response_model": dict[str, Any],
    "responses": {304: {"description": "The map is the one that If-None-Match names."}},
}

router = streams_router()


@router.get("/{name}/maps")
def list_maps(
    name: Name,
    request: Request,
    before: Annotated[int, Query(ge=1, le=MAX_MAP_ID)] = MAX_MAP_ID,
    limit: Annotated[int, Query(ge=1, le=MAX_MAPS_LISTED)] = MAX_MAPS_LISTED,
) -> responses.Maps:
    """List the numbered maps, newest first, and say which is in force."""
    activation, rows = _activation(request, name), _archive(request, name).listing(limit, before)
    maps: Any = [{"id": map_id, "made": made, "digest": digest} for map_id, made, digest in rows]
    return {"in_force": activation.to_dict(), "maps": maps}


@router.get("/{name}/maps/current", **_RETURNS_MAP)
def get_current_map(name: Name, request: Request, if_none_match: ETags = "") -> Response:
    """Get the numbered map in force, with its id in the header `Driftcal-Map`. Clients poll it."""
    return _numbered_map(request, name, None, if_none_match)


@router.get("/{name}/maps/{id}", response_model=dict[str, Any])
def get_numbered_map(
    name: Name, id: Annotated[int, Path(ge=1, le=MAX_MAP_ID, examples=[1])], request: Request
) -> Response:
    """Get a map by its id, for `driftcal.FrozenMap.from_json`. Only an erasure changes a map."""
    headers = {MAP_HEADER: str(id)}
    return Response(_content(request, name, id), 200, headers, "application/json")


@router.get("/{name}/map", **_RETURNS_MAP)
async def get_map(
    name: Name,
    request: Request,
    segment: Label = None,
    model: Label = None,
    at: Time = None,
    if_none_match: ETags = "",
) -> Response:
    """Get the current curve of one segment and model version, or the numbered map `at` a time.

    If the stream has not seen the model version, the header `Driftcal-Warning` says so.
    """
    if at is not None:
        if segment is not None or model is not None:
            raise RequestError(422, "a numbered map has all segments and models: give at by itself")
        return await asyncio.to_thread(_numbered_map, request, name, at, if_none_match)
    async with service_of(request).reading(name) as stream:
        content, headers = await asyncio.to_thread(_plain_map, stream, segment, model)
    return _conditional(digest_of(content), if_none_match, headers, lambda: content)


@router.post(
    "/{name}/explain",
    response_model=responses.Explanation,
    **takes_json(schemas.Explain, {"p": 0.3, "context": {"country": "FR"}}),
)
async def post_explain(name: Name, request: Request) -> Response:
    """Break a score's correction into factors on its odds, as of now or of a numbered map."""
    score = await read_json(request, schemas.Explain)

    def numbered(map_id: int) -> Any:
        return _explanation(ContextMap.from_json(_content(request, name, map_id)), map_id, score)

    def current(stream: Stream) -> Any:
        activation, frozen = stream.in_force
        if activation.pinned:
            return _explanation(frozen, activation.map, score)
        return _explanation(stream.live.freeze(context=True), None, score)

    if "map" in score:
        return json_response(await asyncio.to_thread(numbered, score["map"]))
    return await query_stream(request, name, current)


@router.put("/{name}/pin", response_model=responses.Pinned, **takes_json(schemas.Pin, {}))
async def put_pin(name: Name, request: Request) -> Response:
    """Keep one map in force while learning continues.

    By default this pins the current map. To roll back, give an earlier one by `map` or by `at`.
    """
    pin = await read_json(request, schemas.Pin, if_empty=b"{}")
    service, at = service_of(request), pin.get("at")
    if "map" in pin and "at" in pin:
        raise RequestError(422, "give map or at, not both")
    if at is not None and parse_time("at", at) > (now := service.wall_clock()) + _MAX_CLOCK_SKEW:
        advice = f"It is {moment(now)}: leave it out to pin the current map"
        raise RequestError(422, f"at is {at!r}, which is in the future. {advice}")
    map_id = pin.get("map") or (await asyncio.to_thread(_activation, request, name, at)).map
    return json_response(await service.pin(name, map_id, pin.get("reason")))


@router.delete("/{name}/pin", response_model=responses.InForce)
async def delete_pin(name: Name, request: Request, reason: Reason = None) -> Response:
    """Unpin the map, so that the latest one is always in force."""
    return json_response(await service_of(request).pin(name, None, reason))


def _explanation(frozen: Any, map_id: int | None, score: schemas.Explain) -> dict[str, Any]:
    p, features = score["p"], {key: score.get(key) for key in ("context", "segment", "model")}
    if isinstance(p, list) == (frozen.inputs == "binary"):
        raise RequestError(422, f"p must be {DESCRIPTIONS['p']}")
    try:
        q, factors = frozen.calibrate(p, **features), frozen.explain(p, **features)
    except (ValueError, TypeError) as error:
        raise RequestError(422, str(error)) from None
    return {"calibrated": np.asarray(q).tolist(), "factors": factors, "map": map_id}


def _plain_map(
    stream: Stream, segment: str | None, model: str | None
) -> tuple[bytes, dict[str, str]]:
    (activation, pinned), headers = stream.in_force, {}
    if activation.pinned:
        frozen = pinned.select(segment=segment, model=model)
        headers[MAP_HEADER] = str(activation.map)
    else:
        frozen = stream.live.freeze(segment, model)
    if model and model not in (pinned.models if activation.pinned else stream.live.status().models):
        advice = "this is the map that a new version starts from"
        headers[WARNING_HEADER] = f"model version {json.dumps(model)} is unknown: {advice}"
    return frozen.to_json().encode(), headers


def _archive(request: Request, name: str) -> MapArchive:
    return MapArchive(service_of(request).store, name)


def _activation(request: Request, name: str, at: str | float | None = None) -> Activation:
    time = math.inf if at is None else parse_time("at", at)
    if activation := _archive(request, name).activation_at(time):
        return activation
    raise _not_found(request, name, "no map yet" if at is None else f"no map on record at {at}")


def _content(request: Request, name: str, map_id: int) -> bytes:
    if content := _archive(request, name).content(map_id):
        return content
    raise _not_found(request, name, f"no map {map_id}: it was never made, or is no longer kept")


def _not_found(request: Request, name: str, what: str) -> RequestError:
    exists = service_of(request).store.has(name)
    return RequestError(404, f"stream {name!r} has {what}") if exists else unknown_stream(name)


def _numbered_map(request: Request, name: str, at: str | None, if_none_match: str) -> Response:
    activation = _activation(request, name, at)
    map_id, etag = activation.map, f"{activation.map}-{activation.digest}"
    headers = {MAP_HEADER: str(map_id)}
    return _conditional(etag, if_none_match, headers, lambda: _content(request, name, map_id))


def _conditional(
    etag: str, if_none_match: str, headers: dict[str, str], content: Callable[[], bytes]
) -> Response:
    """The response to a conditional GET. The content is read only if it has changed."""
    headers = headers | {"ETag": f'"{etag}"', "Cache-Control": "no-cache"}
    if headers["ETag"] in if_none_match or if_none_match == "*":
        return Response(None, 304, headers)
    return Response(content(), 200, headers, "application/json")
