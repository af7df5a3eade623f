"""The routes that take events."""

from fastapi import Request, Response
from pydantic import TypeAdapter

from driftcal.serve import schemas
from driftcal.serve.events import Kind
from driftcal.serve.openapi import json_body, refusals, streams_router
from driftcal.serve.parsing import parse
from driftcal.serve.requests import Name, body_of, json_reply, service_of

_SELECT = TypeAdapter(schemas.Select)

router = streams_router()


@router.post(
    "/{name}/forecasts",
    response_model=schemas.Calibrated,
    responses=refusals(413, 429),
    openapi_extra=json_body(
        schemas.Forecasts[schemas.Probability | schemas.Vector],
        {"events": [{"id": "a", "p": 0.3, "context": {"country": "FR"}}]},
    ),
)
async def post_forecasts(name: Name, request: Request) -> Response:
    """Calibrate scores and remember them. An open id gets its first forecast again."""
    return await _submit(request, name, "forecasts")


@router.post(
    "/{name}/outcomes",
    response_model=schemas.Counts,
    responses=refusals(409, 413),
    openapi_extra=json_body(schemas.Outcomes, {"events": [{"id": "a", "y": 1}]}),
)
async def post_outcomes(name: Name, request: Request) -> Response:
    """Report what happened. An outcome counts once, however often it is sent."""
    return await _submit(request, name, "outcomes")


@router.post(
    "/{name}/served",
    response_model=schemas.Recorded,
    responses=refusals(409, 413, 429),
    openapi_extra=json_body(
        schemas.ServedForecasts[schemas.Probability | schemas.Vector],
        {"events": [{"id": "b", "p": 0.3, "q": 0.3}]},
    ),
)
async def post_served(name: Name, request: Request) -> Response:
    """Remember forecasts that were made elsewhere, from the stream's map."""
    return await _submit(request, name, "served")


@router.post(
    "/{name}/decisions",
    response_model=schemas.Decided,
    responses=refusals(409, 413),
    openapi_extra=json_body(schemas.Decisions, {"events": [{"id": "b", "observed": False}]}),
)
async def post_decisions(name: Name, request: Request) -> Response:
    """Say whether outcomes can be seen, so that a blocked order never becomes a negative."""
    return await _submit(request, name, "decisions")


@router.post(
    "/{name}/select",
    response_model=schemas.Selected,
    responses=refusals(413),
    openapi_extra=json_body(schemas.Select, {"ids": ["a", "b"], "budget": 1}),
)
async def post_select(name: Name, request: Request) -> Response:
    """Draw the forecasts to have labelled, and record their chances so that rates stay unbiased."""
    draw = parse(_SELECT, await body_of(request))
    return json_reply(await service_of(request).act(name, "select", {**draw}))


async def _submit(request: Request, name: str, kind: Kind) -> Response:
    return json_reply(await service_of(request).submit(name, kind, await body_of(request)))
