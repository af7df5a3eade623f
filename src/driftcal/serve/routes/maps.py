"""The routes that give, explain and pin maps. Any server reads numbered ones from the store."""

import asyncio
import json
import math
from typing import Annotated, Any

import numpy as np
from fastapi import Header, Path, Query, Request, Response
from pydantic import TypeAdapter

from driftcal.core.context import MAX_NAME_LENGTH
from driftcal.core.maps.context_map import ContextMap
from driftcal.report.words import moment
from driftcal.serve import schemas
from driftcal.serve.limits import MAX_MAPS_LISTED, Refusal
from driftcal.serve.openapi import json_body, refusals, streams_router
from driftcal.serve.parsing import parse
from driftcal.serve.relay import no_stream
from driftcal.serve.requests import (
    Moment,
    Name,
    Reason,
    answer,
    body_of,
    json_reply,
    service_of,
    time_of,
)
from driftcal.serve.store.maps import MapArchive, digest_of
from driftcal.serve.store.schema import Term
from driftcal.serve.stream import Stream, describe

Label = Annotated[str | None, Query(max_length=MAX_NAME_LENGTH)]
Tags = Annotated[str, Header()]

MAP_HEADER, WARNING_HEADER = "Driftcal-Map", "Driftcal-Warning"

_PIN, _EXPLAIN = TypeAdapter(schemas.Pin), TypeAdapter(schemas.Explain)
_FAST_CLOCK = 2.0  # Seconds by which a caller's "now" may be ahead of ours.
_LARGEST_ID = 2**62
_A_MAP: dict[str, Any] = {
    "response_model": dict[str, Any],
    "responses": {304: {"description": "The map is the one that If-None-Match names."}},
}

router = streams_router()


@router.get("/{name}/maps")
def list_maps(
    name: Name,
    request: Request,
    before: Annotated[int, Query(ge=1, le=_LARGEST_ID)] = _LARGEST_ID,
    limit: Annotated[int, Query(ge=1, le=MAX_MAPS_LISTED)] = MAX_MAPS_LISTED,
) -> schemas.Maps:
    """The map in force, and the newest maps whose id is below `before`."""
    term, rows = _term(request, name), _archive(request, name).listing(before, limit)
    maps = [schemas.MapEntry(id=map_id, made=made, digest=digest) for map_id, made, digest in rows]
    return {"in_force": describe(term), "maps": maps}


@router.get("/{name}/maps/current", **_A_MAP)
def get_current_map(name: Name, request: Request, if_none_match: Tags = "") -> Response:
    """The numbered map in force, with its id in the header `Driftcal-Map`. Clients poll this."""
    return _map_of(_term(request, name), request, name, if_none_match)


@router.get("/{name}/maps/{id}", response_model=dict[str, Any])
def get_numbered_map(
    name: Name, id: Annotated[int, Path(ge=1, le=_LARGEST_ID, examples=[1])], request: Request
) -> Response:
    """One numbered map, for `driftcal.FrozenMap.from_json`. Only an erasure changes it."""
    headers = {MAP_HEADER: str(id)}
    return Response(_content(request, name, id), 200, headers, "application/json")


@router.get("/{name}/map", **_A_MAP)
async def get_map(
    name: Name,
    request: Request,
    segment: Label = None,
    model: Label = None,
    at: Moment = None,
    if_none_match: Tags = "",
) -> Response:
    """The map of one segment and model version now, or the numbered map in force `at` a time.

    For a version that the stream has not seen, the header `Driftcal-Warning` says so.
    """
    if at is not None:
        if segment is not None or model is not None:
            raise Refusal(422, "a numbered map covers every segment and model: give at by itself")
        term = await asyncio.to_thread(_term, request, name, at)
        return await asyncio.to_thread(_map_of, term, request, name, if_none_match)
    async with service_of(request).reading(name) as stream:
        content, headers = await asyncio.to_thread(_plain_map, stream, segment, model)
    headers |= _caching(digest_of(content))
    if _is_unchanged(headers, if_none_match):
        return Response(None, 304, headers)
    return Response(content, 200, headers, "application/json")


@router.post(
    "/{name}/explain",
    response_model=schemas.Explanation,
    responses=refusals(413),
    openapi_extra=json_body(schemas.Explain, {"p": 0.3, "context": {"country": "FR"}}),
)
async def post_explain(name: Name, request: Request) -> Response:
    """The factors on a score's odds that make up its correction, now or in a numbered map."""
    score = parse(_EXPLAIN, await body_of(request))

    def numbered(map_id: int) -> Any:
        return _explained(ContextMap.from_json(_content(request, name, map_id)), map_id, score)

    def present(stream: Stream) -> Any:
        term, frozen = stream.in_force
        if term.pinned:
            return _explained(frozen, term.map, score)
        return _explained(stream.live.freeze(context=True), None, score)

    if "map" in score:
        return json_reply(await asyncio.to_thread(numbered, score["map"]))
    return await answer(request, name, present)


@router.put(
    "/{name}/pin",
    response_model=schemas.Pinned,
    responses=refusals(413),
    openapi_extra=json_body(schemas.Pin, {}),
)
async def put_pin(name: Name, request: Request) -> Response:
    """Keep a map in force while learning goes on: the present one, or to roll back an earlier."""
    pin = parse(_PIN, await body_of(request) or b"{}")
    service, at = service_of(request), pin.get("at")
    if "map" in pin and "at" in pin:
        raise Refusal(422, "give map or at, not both")
    if at is not None and time_of("at", at) > (now := service.wall_clock()) + _FAST_CLOCK:
        advice = "leave it out to pin the present map"
        raise Refusal(422, f"at is {at!r}, which is in the future. It is {moment(now)}: {advice}")
    map_id = pin.get("map") or (await asyncio.to_thread(_term, request, name, at)).map
    return json_reply(await service.pin(name, map_id, pin.get("reason")))


@router.delete("/{name}/pin", response_model=schemas.InForce)
async def delete_pin(name: Name, request: Request, reason: Reason = None) -> Response:
    """Put the latest map in force, and each new one after it."""
    return json_reply(await service_of(request).pin(name, None, reason))


def _explained(frozen: Any, map_id: int | None, score: schemas.Explain) -> dict[str, Any]:
    p, setting = score["p"], {key: score.get(key) for key in ("context", "segment", "model")}
    if isinstance(p, list) == (frozen.inputs == "binary"):
        raise Refusal(422, f"p must be {schemas.ADVICE['p']}")
    try:
        q, factors = frozen.calibrate(p, **setting), frozen.explain(p, **setting)
    except (ValueError, TypeError) as error:
        raise Refusal(422, str(error)) from None
    return {"calibrated": np.asarray(q).tolist(), "factors": factors, "map": map_id}


def _plain_map(
    stream: Stream, segment: str | None, model: str | None
) -> tuple[bytes, dict[str, str]]:
    (term, pinned), headers = stream.in_force, {}
    if term.pinned:
        frozen, headers[MAP_HEADER] = pinned.select(segment=segment, model=model), str(term.map)
    else:
        frozen = stream.live.freeze(segment, model)
    if model and model not in (pinned.models if term.pinned else stream.live.status().models):
        advice = "this is the map that a new version starts from"
        headers[WARNING_HEADER] = f"model version {json.dumps(model)} is unknown: {advice}"
    return frozen.to_json().encode(), headers


def _archive(request: Request, name: str) -> MapArchive:
    return MapArchive(service_of(request).store, name)


def _term(request: Request, name: str, at: str | float | None = None) -> Term:
    time = math.inf if at is None else time_of("at", at)
    if term := _archive(request, name).term_at(time):
        return term
    raise _missing(request, name, "no map yet" if at is None else f"no map on record at {at}")


def _content(request: Request, name: str, map_id: int) -> bytes:
    if content := _archive(request, name).content(map_id):
        return content
    raise _missing(request, name, f"no map {map_id}: it was never made, or is no longer kept")


def _missing(request: Request, name: str, what: str) -> Refusal:
    exists = service_of(request).store.has(name)
    return Refusal(404, f"stream {name!r} has {what}") if exists else no_stream(name)


def _map_of(term: Term, request: Request, name: str, tags: str) -> Response:
    headers = {MAP_HEADER: str(term.map), **_caching(f"{term.map}-{term.digest}")}
    if _is_unchanged(headers, tags):
        return Response(None, 304, headers)
    return Response(_content(request, name, term.map), 200, headers, "application/json")


def _caching(tag: str) -> dict[str, str]:
    return {"ETag": f'"{tag}"', "Cache-Control": "no-cache"}


def _is_unchanged(headers: dict[str, str], tags: str) -> bool:
    return headers["ETag"] in tags or tags == "*"
