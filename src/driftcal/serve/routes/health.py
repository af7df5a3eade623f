"""The routes for load balancers and Prometheus."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from driftcal.serve.errors import RequestError
from driftcal.serve.responses import Health
from driftcal.serve.routes.common import service_of
from driftcal.serve.routes.internal import read_overviews
from driftcal.serve.routes.openapi import errors, operation_id

router = APIRouter(generate_unique_id_function=operation_id)


@router.get("/healthz", responses=errors(503))
async def get_health(request: Request) -> Health:
    """Check that this server accepts writes and can load its streams. No token is needed."""
    service = service_of(request)
    if service.write_error:
        raise RequestError(503, service.write_error)
    if names := service.unloadable():
        which = "see /metrics and the log" if request.app.state.needs_token else ", ".join(names)
        raise RequestError(503, f"a stream cannot be loaded: {which}")
    return {"status": "ok"}


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}, **errors(401, 403, 503)},
)
async def get_metrics(request: Request) -> Response:
    """Get Prometheus metrics for every stream, and for this server's requests."""
    service, metrics = service_of(request), request.app.state.metrics
    overviews = await read_overviews(request)
    text = metrics.exposition(overviews, not service.write_error, service.unloadable())
    return Response(text, media_type=CONTENT_TYPE_LATEST)
