"""The routes that change a running stream, and the record of them."""

from typing import Annotated, Any

from fastapi import Path, Request, Response
from pydantic import TypeAdapter

from driftcal.serve import schemas
from driftcal.serve.limits import Refusal
from driftcal.serve.openapi import json_body, refusals, streams_router
from driftcal.serve.parsing import parse
from driftcal.serve.requests import Name, Reason, answer, body_of, json_reply, service_of, span_of
from driftcal.serve.stream import Stream

_CONFIGURE, _EXCLUDE = TypeAdapter(schemas.Configure), TypeAdapter(schemas.Exclude)
_ERASE = TypeAdapter(schemas.Erase)
_A_CHANGE: dict[str, Any] = {"response_model": schemas.Changed, "responses": refusals(413)}
_A_SALE = {"since": "2040-11-23", "until": "2040-11-27", "reason": "Black Friday"}

router = streams_router()


@router.patch("/{name}", openapi_extra=json_body(schemas.Configure, {"window": "7d"}), **_A_CHANGE)
async def patch_stream(name: Name, request: Request) -> Response:
    """Change a stream's settings. It keeps all that still applies, and its open forecasts."""
    settings = parse(_CONFIGURE, await body_of(request))
    return json_reply(await service_of(request).change(name, "configure", {**settings}))


@router.post("/{name}/exclusions", openapi_extra=json_body(schemas.Exclude, _A_SALE), **_A_CHANGE)
async def post_exclusion(name: Name, request: Request) -> Response:
    """Learn nothing from the forecasts of a span, past or future. Repeating this is harmless."""
    given = parse(_EXCLUDE, await body_of(request))
    arguments = {**given, **span_of(given.get("since"), given.get("until"))}
    return json_reply(await service_of(request).change(name, "exclude", arguments))


@router.get("/{name}/exclusions", response_model=schemas.Exclusions)
async def list_exclusions(name: Name, request: Request) -> Response:
    """The exclusions in force, and how far back a new one can reach."""

    def exclusions(stream: Stream) -> Any:
        in_force = [each.to_dict() for each in stream.live.exclusions()]
        return {"exclusions": in_force, "settled": stream.live.settled}

    return await answer(request, name, exclusions)


@router.delete("/{name}/exclusions/{id}", response_model=schemas.Changed)
async def delete_exclusion(
    name: Name, id: Annotated[int, Path(examples=[1])], request: Request, reason: Reason = None
) -> Response:
    """Withdraw an exclusion, so that its forecasts are learned after all."""
    service = service_of(request)
    async with service.reading(name) as stream:
        if all(each.id != id for each in stream.live.exclusions()):
            raise Refusal(404, f"stream {name!r} has no exclusion {id} in force")
    return json_reply(await service.change(name, "withdraw", {"id": id, "reason": reason}))


@router.post(
    "/{name}/erase",
    openapi_extra=json_body(schemas.Erase, {"values": {"country": "FR"}}),
    **_A_CHANGE,
)
async def post_erase(name: Name, request: Request) -> Response:
    """Remove values of context from the stream, its log and its maps. Repeat it until a 200."""
    erasure = parse(_ERASE, await body_of(request))
    return json_reply(await service_of(request).change(name, "erase", {**erasure}))


@router.get("/{name}/changes", response_model=schemas.Changes)
async def list_changes(name: Name, request: Request) -> Response:
    """The audit trail: pins, exclusions, erasures and changes of settings."""
    return await answer(
        request, name, lambda s: {"changes": [each.to_dict() for each in s.live.changes()]}
    )
