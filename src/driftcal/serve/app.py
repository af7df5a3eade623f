"""The app, and the server that runs it."""

import gc
import logging
import signal
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from driftcal import __version__
from driftcal.live import LateOutcomesWarning
from driftcal.serve import pages, routes, starts
from driftcal.serve.guard import TOKEN_VARIABLE, Guard, is_loopback
from driftcal.serve.limits import Refusal
from driftcal.serve.metrics import Metrics, Timer
from driftcal.serve.openapi import operation_id, refusals, require_bearer
from driftcal.serve.schemas import Health
from driftcal.serve.service import Service
from driftcal.serve.store import Store

SERVER_SETTINGS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "ws": "none",
    "timeout_keep_alive": 75,  # Longer than load balancers keep an idle connection.
    "timeout_graceful_shutdown": 10,
}

_log = logging.getLogger(__name__)


def run(folder: Path, host: str, port: int, token: str | None) -> None:
    """Serve a folder until the process is told to stop."""
    if not token and not is_loopback(host):
        raise ValueError(
            f"other machines could reach {host!r}, so it needs a bearer token: set {TOKEN_VARIABLE}"
        )
    # It comes after a call has taken effect. Raised, as under -W error, it would undo requests.
    warnings.simplefilter("default", LateOutcomesWarning)
    with closing(Store(folder)) as store:
        _log.info("loading %s; the first start also compiles kernels, for about a minute", folder)
        service = Service(store)
        for inputs in {"binary", *service.inputs}:
            starts.rehearse(inputs)
        app = create_app(service, token)
        gc.freeze()  # Or each full collection would pause requests to walk numba's objects.
        # After a clean stop, uvicorn raises its signal again. Let that end as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        uvicorn.run(app, host=host, port=port, **SERVER_SETTINGS)


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """All the routes of one service."""
    app = FastAPI(
        title="driftcal",
        version=__version__,
        description="A 2xx reply means that the request is on disk. If the server has a token, "
        "send it as `Authorization: Bearer TOKEN`.",
        docs_url=None,
        redoc_url=None,
        lifespan=lambda _: service.running(),
        generate_unique_id_function=operation_id,
    )
    app.state.service, metrics = service, Metrics()
    # `include_router` would add a layer of matching that slows small requests by a tenth.
    app.router.routes += [*routes.router.routes, *pages.router.routes]
    app.add_middleware(Guard, token=token)
    app.add_middleware(Timer, durations=metrics.durations)

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", responses=refusals(503))
    async def get_health() -> Health:
        """Whether the service takes writes. It needs no token."""
        if service.trouble:
            raise Refusal(503, service.trouble)
        return {"status": "ok"}

    @app.get(
        "/metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}, **refusals(401, 403, 503)},
    )
    async def get_metrics() -> Response:
        """Metrics for Prometheus."""
        async with service.reading() as streams:
            statuses = [stream.status() for stream in streams.values()]
        text = metrics.exposition(statuses, is_writable=not service.trouble)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        headers = {"Retry-After": "1"} if refusal.status == 503 else None
        return JSONResponse(refusal.reply, refusal.status, headers)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(_: Request, errors: RequestValidationError) -> Response:
        error = errors.errors()[-1]
        return JSONResponse({"detail": f"{error['loc'][1]}: {error['msg']}"}, 422)

    @app.exception_handler(ClientDisconnect)
    async def drop(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    if token:
        require_bearer(app.openapi())
    return app
