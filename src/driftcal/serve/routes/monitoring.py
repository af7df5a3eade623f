"""The routes that say how a stream is doing: findings, history, nowcast and decisions."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import TypeAdapter, ValidationError

from driftcal.metrics import Estimate
from driftcal.serve import schemas
from driftcal.serve.limits import Refusal
from driftcal.serve.openapi import refusals, streams_router
from driftcal.serve.requests import Moment, Name, answer, span_of
from driftcal.serve.stream import Stream

Where = Annotated[str | None, Query(max_length=4096, description=schemas.ADVICE["where"])]

_WHERE = TypeAdapter(schemas.Context)

router = streams_router()


@router.get("/{name}/findings", response_model=schemas.Findings)
async def get_findings(name: Name, request: Request, ended: bool = False) -> Response:
    """What is wrong with the scores, the forecasts or the feed, worst first."""

    def findings(stream: Stream) -> Any:
        found = stream.live.findings(ended=ended, time=stream.clock.now or None)
        return {"findings": [each.to_dict() for each in found]}

    return await answer(request, name, findings)


@router.get("/{name}/history", response_model=dict[str, list[float | None]])
async def get_history(name: Name, request: Request, where: Where = None) -> Response:
    """Columns with a row for each period: volume, mean scores and forecasts, and observed rates."""
    place = _as_place(where)

    def history(stream: Stream) -> Any:
        return {column: rows.tolist() for column, rows in stream.live.history(place).items()}

    return await answer(request, name, history)


@router.get("/{name}/nowcast", response_model=schemas.Interval)
async def get_nowcast(
    name: Name, request: Request, since: Moment = None, until: Moment = None, where: Where = None
) -> Response:
    """The rate that the forecasts of a period will have once all their outcomes are in."""
    period, place = span_of(since, until), _as_place(where)
    return await answer(request, name, lambda s: s.live.nowcast(**period, where=place)._asdict())


@router.get("/{name}/threshold", response_model=schemas.Threshold, responses=refusals(409))
async def get_threshold(
    name: Name,
    request: Request,
    precision: float | None = None,
    recall: float | None = None,
    false_positive_rate: float | None = None,
    alert_rate: Annotated[float | None, Query(examples=[0.02])] = None,
    confidence: float = 0.95,
) -> Response:
    """The cut-off on the present forecasts that meets one goal, and what acting on it gives."""

    def threshold(stream: Stream) -> Any:
        if stream.in_force.term.pinned:
            advice = "unpin it, or use the cut-offs that it holds for the stream's goals"
            raise Refusal(409, f"a map is pinned, and this would not hold for it: {advice}")
        found = stream.live.threshold(
            precision=precision,
            recall=recall,
            false_positive_rate=false_positive_rate,
            alert_rate=alert_rate,
            confidence=confidence,
        )
        return _as_objects(found._asdict())

    return await answer(request, name, threshold)


@router.get("/{name}/performance", response_model=schemas.Performance)
async def get_performance(
    name: Name,
    request: Request,
    threshold: Annotated[float, Query(examples=[0.5])],
    since: Moment = None,
    until: Moment = None,
    where: Where = None,
) -> Response:
    """What acting on the forecasts served at or above a threshold will turn out to have given."""
    period, place = span_of(since, until), _as_place(where)

    def performance(stream: Stream) -> Any:
        return _as_objects(stream.live.performance(threshold, **period, where=place)._asdict())

    return await answer(request, name, performance)


def _as_objects(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: v._asdict() if isinstance(v, Estimate) else v for name, v in fields.items()}


def _as_place(where: str | None) -> dict[str, Any] | None:
    try:
        return None if where is None else _WHERE.validate_json(where, strict=True)
    except ValidationError:
        raise Refusal(422, f"where must be {schemas.ADVICE['where']}") from None
