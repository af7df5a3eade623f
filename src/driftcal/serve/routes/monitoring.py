"""The routes that monitor a stream: findings, history, nowcast, threshold and performance."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import TypeAdapter, ValidationError

from driftcal.metrics import Estimate
from driftcal.serve import responses, schemas
from driftcal.serve.descriptions import DESCRIPTIONS
from driftcal.serve.errors import RequestError
from driftcal.serve.routes.common import Name, Time, parse_period, query_stream
from driftcal.serve.routes.openapi import errors, streams_router
from driftcal.serve.stream import Stream

Where = Annotated[str | None, Query(max_length=4096)]

_WHERE = TypeAdapter(schemas.Context)

router = streams_router()


@router.get("/{name}/findings", response_model=responses.Findings)
async def get_findings(name: Name, request: Request, ended: bool = False) -> Response:
    """List the problems detected in the raw scores, the forecasts or the feed, worst first."""

    def findings(stream: Stream) -> Any:
        found = stream.live.findings(ended=ended, time=stream.clock.now or None)
        return {"findings": [each.to_dict() for each in found]}

    return await query_stream(request, name, findings)


@router.get("/{name}/history", response_model=dict[str, list[float | None]])
async def get_history(name: Name, request: Request, where: Where = None) -> Response:
    """Get volume, mean score, mean forecast and observed rate, as columns with a row a period."""
    subgroup = _parse_where(where)

    def history(stream: Stream) -> Any:
        return {column: rows.tolist() for column, rows in stream.live.history(subgroup).items()}

    return await query_stream(request, name, history)


@router.get("/{name}/nowcast", response_model=responses.Interval)
async def get_nowcast(
    name: Name, request: Request, since: Time = None, until: Time = None, where: Where = None
) -> Response:
    """Estimate the rate that a period's forecasts will have once all their outcomes are in."""
    period, subgroup = parse_period(since, until), _parse_where(where)
    return await query_stream(
        request, name, lambda s: s.live.nowcast(**period, where=subgroup)._asdict()
    )


@router.get("/{name}/threshold", response_model=responses.Threshold, responses=errors(409))
async def get_threshold(
    name: Name,
    request: Request,
    precision: float | None = None,
    recall: float | None = None,
    false_positive_rate: float | None = None,
    alert_rate: Annotated[float | None, Query(examples=[0.02])] = None,
    confidence: float = 0.95,
) -> Response:
    """Find the threshold on the forecasts that meets a goal, and the rates that it would give.

    Give one of `precision`, `recall`, `false_positive_rate` and `alert_rate`. If no threshold is
    known to meet the goal, `value` is null. While a map is pinned, this returns 409.
    """

    def threshold(stream: Stream) -> Any:
        if stream.in_force.activation.pinned:
            advice = "unpin it, or use the thresholds that it holds for the stream's goals"
            raise RequestError(409, f"a map is pinned, and this would not hold for it: {advice}")
        found = stream.live.threshold(
            precision=precision,
            recall=recall,
            false_positive_rate=false_positive_rate,
            alert_rate=alert_rate,
            confidence=confidence,
        )
        return _as_objects(found._asdict())

    return await query_stream(request, name, threshold)


@router.get("/{name}/performance", response_model=responses.Performance)
async def get_performance(
    name: Name,
    request: Request,
    threshold: Annotated[float, Query(examples=[0.5])],
    since: Time = None,
    until: Time = None,
    where: Where = None,
) -> Response:
    """Estimate precision, recall, false positive rate and alert rate at a threshold."""
    period, subgroup = parse_period(since, until), _parse_where(where)

    def performance(stream: Stream) -> Any:
        return _as_objects(stream.live.performance(threshold, **period, where=subgroup)._asdict())

    return await query_stream(request, name, performance)


def _as_objects(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: v._asdict() if isinstance(v, Estimate) else v for name, v in fields.items()}


def _parse_where(where: str | None) -> dict[str, Any] | None:
    try:
        return None if where is None else _WHERE.validate_json(where, strict=True)
    except ValidationError:
        raise RequestError(422, f"where must be {DESCRIPTIONS['where']}") from None
