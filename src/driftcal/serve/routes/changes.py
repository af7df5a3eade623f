"""The routes that change a running stream, and its audit trail."""

from typing import Annotated, Any

from fastapi import Path, Request, Response

from driftcal.serve import responses, schemas
from driftcal.serve.errors import RequestError
from driftcal.serve.routes.common import (
    Name,
    Reason,
    json_response,
    parse_period,
    query_stream,
    read_json,
    service_of,
)
from driftcal.serve.routes.openapi import streams_router, takes_json
from driftcal.serve.store.schema import Action
from driftcal.serve.stream import Stream

_SALE = {"since": "2040-11-23", "until": "2040-11-27", "reason": "Black Friday"}

router = streams_router()


@router.patch(
    "/{name}", response_model=responses.Changed, **takes_json(schemas.Configure, {"window": "7d"})
)
async def patch_stream(name: Name, request: Request) -> Response:
    """Change a stream's settings. It keeps its open forecasts, and what it learned that applies."""
    return await _change(request, name, "configure", await read_json(request, schemas.Configure))


@router.post(
    "/{name}/exclusions", response_model=responses.Changed, **takes_json(schemas.Exclude, _SALE)
)
async def post_exclusion(name: Name, request: Request) -> Response:
    """Exclude the forecasts of a past or future period from learning. This is idempotent."""
    given = await read_json(request, schemas.Exclude)
    period = parse_period(given.get("since"), given.get("until"))
    return await _change(request, name, "exclude", given | period)


@router.get("/{name}/exclusions", response_model=responses.Exclusions)
async def list_exclusions(name: Name, request: Request) -> Response:
    """List the exclusions in force, and `settled`, the earliest time that can still be excluded."""

    def exclusions(stream: Stream) -> Any:
        in_force = [each.to_dict() for each in stream.live.exclusions()]
        return {"exclusions": in_force, "settled": stream.live.settled}

    return await query_stream(request, name, exclusions)


@router.delete("/{name}/exclusions/{id}", response_model=responses.Changed)
async def delete_exclusion(
    name: Name, id: Annotated[int, Path(examples=[1])], request: Request, reason: Reason = None
) -> Response:
    """Withdraw an exclusion, so that its forecasts are used for learning again."""
    async with service_of(request).reading(name) as stream:
        if all(each.id != id for each in stream.live.exclusions()):
            raise RequestError(404, f"stream {name!r} has no exclusion {id} in force")
    return await _change(request, name, "withdraw", {"id": id, "reason": reason})


@router.post(
    "/{name}/erase",
    response_model=responses.Changed,
    **takes_json(schemas.Erase, {"values": {"country": "FR"}}),
)
async def post_erase(name: Name, request: Request) -> Response:
    """Erase context values from the stream, its log and its maps. Retry until it returns 200."""
    return await _change(request, name, "erase", await read_json(request, schemas.Erase))


@router.get("/{name}/changes", response_model=responses.Changes)
async def list_changes(name: Name, request: Request) -> Response:
    """Get the audit trail of pins, exclusions, erasures and changes of settings, oldest first."""
    return await query_stream(
        request, name, lambda s: {"changes": [each.to_dict() for each in s.live.changes()]}
    )


async def _change(request: Request, name: str, action: Action, arguments: Any) -> Response:
    return json_response(await service_of(request).apply_and_publish(name, action, arguments))
