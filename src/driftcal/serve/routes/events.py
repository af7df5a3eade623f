"""The routes that receive events."""

from fastapi import Request, Response

from driftcal.serve import responses, schemas
from driftcal.serve.events import Kind
from driftcal.serve.routes.common import Name, json_response, read_body, read_json, service_of
from driftcal.serve.routes.openapi import streams_router, takes_json

_FORECAST = {"id": "a", "p": 0.3, "context": {"country": "FR"}}
_SERVED = {"id": "b", "p": 0.3, "q": 0.3}
_Score = schemas.Probability | schemas.Vector

router = streams_router()


@router.post(
    "/{name}/forecasts",
    response_model=responses.Calibrated,
    **takes_json(schemas.Forecasts[_Score], {"events": [_FORECAST]}, 429),
)
async def post_forecasts(name: Name, request: Request) -> Response:
    """Calibrate raw scores, and record the forecasts until their outcomes arrive.

    Repeating an id while its window is open returns its first forecast, so a retry is safe.
    """
    return await _submit(request, name, "forecasts")


@router.post(
    "/{name}/outcomes",
    response_model=responses.Counts,
    **takes_json(schemas.Outcomes, {"events": [{"id": "a", "y": 1}]}, 409),
)
async def post_outcomes(name: Name, request: Request) -> Response:
    """Report the outcomes of forecasts. An outcome counts once, however often it is sent."""
    return await _submit(request, name, "outcomes")


@router.post(
    "/{name}/served",
    response_model=responses.Recorded,
    **takes_json(schemas.ServedForecasts[_Score], {"events": [_SERVED]}, 409, 429),
)
async def post_served(name: Name, request: Request) -> Response:
    """Record forecasts that a client made from the stream's map, to learn from their outcomes."""
    return await _submit(request, name, "served")


@router.post(
    "/{name}/decisions",
    response_model=responses.Decided,
    **takes_json(schemas.Decisions, {"events": [{"id": "b", "observed": False}]}, 409),
)
async def post_decisions(name: Name, request: Request) -> Response:
    """Report whether outcomes can be observed, so that a blocked order is not a negative."""
    return await _submit(request, name, "decisions")


@router.post(
    "/{name}/select",
    response_model=responses.Selected,
    **takes_json(schemas.Select, {"ids": ["a", "b"], "budget": 1}),
)
async def post_select(name: Name, request: Request) -> Response:
    """Sample open forecasts for labelling, and record their propensities to keep rates unbiased."""
    arguments = await read_json(request, schemas.Select)
    return json_response(await service_of(request).apply_action(name, "select", arguments))


async def _submit(request: Request, name: str, kind: Kind) -> Response:
    return json_response(await service_of(request).submit(name, kind, await read_body(request)))
