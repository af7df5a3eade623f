"""The FastAPI application, and the server that runs it."""

import gc
import logging
import signal
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from driftcal import __version__
from driftcal.live import LateOutcomesWarning
from driftcal.serve import calibrators
from driftcal.serve.errors import RequestError, StreamNotHeld
from driftcal.serve.forwarding import Forwarder
from driftcal.serve.limits import MAX_EVENTS
from driftcal.serve.metrics import Metrics, RequestTimer
from driftcal.serve.middleware import TOKEN_VARIABLE, RequestChecks, is_loopback
from driftcal.serve.pages.rendering import error_response
from driftcal.serve.publishing import KEEP_DAYS
from driftcal.serve.routes import ROUTES
from driftcal.serve.routes.openapi import DocumentedApp
from driftcal.serve.service import Service
from driftcal.serve.store import open_store
from driftcal.serve.store.base import StoreError

SERVER_SETTINGS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "ws": "none",
    "workers": 1,  # Or uvicorn would read WEB_CONCURRENCY.
    "timeout_keep_alive": 75,  # Longer than load balancers keep an idle connection.
    "timeout_graceful_shutdown": 10,
}
_ERRORS = RequestError, StoreError, HTTPException, RequestValidationError, ClientDisconnect

_log = logging.getLogger(__name__)


def run(data: str, host: str, port: int, token: str | None, keep_maps: float = KEEP_DAYS) -> None:
    """Serve the streams in a folder or a database, until SIGTERM or SIGINT."""
    if not token and not is_loopback(host):
        raise ValueError(
            f"other machines could reach {host!r}, so it needs a bearer token: set {TOKEN_VARIABLE}"
        )
    # It is issued after a call has taken effect. Under -W error it would roll requests back.
    warnings.simplefilter("default", LateOutcomesWarning)
    with closing(open_store(data)) as store:
        _log.info("loading %s; a first start also compiles kernels", store.location)
        calibrators.warm_up("binary")
        app = create_app(Service(store, keep_maps=keep_maps), token)
        if not token:
            _log.warning(
                "%s is not set, so any program on this machine may call. Any proxy in front needs "
                "a token: forwarded requests without one are refused, where they can be detected",
                TOKEN_VARIABLE,
            )
        gc.freeze()  # Or each full collection would pause requests to walk numba's objects.
        gc.set_threshold(2 * MAX_EVENTS)  # Or parsing one request would trigger many collections.
        # After a clean stop, uvicorn raises its signal again. Let that end as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            uvicorn.run(app, host=host, port=port, **SERVER_SETTINGS)
        finally:
            gc.freeze()  # Or Python's exit would spend seconds collecting a thousand streams.


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """The application that serves one `Service`."""

    @asynccontextmanager
    async def running(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(), forwarder.running():
            yield

    async def forward(request: Request, not_held: Exception) -> Response:
        try:
            return await forwarder.forward(request, not_held.args[0])
        except (RequestError, StoreError) as error:
            return await _handle_error(request, error)

    app = DocumentedApp(
        title="driftcal",
        version=__version__,
        description="A 2xx response means that the request is committed. If the server has a "
        "token, send it as `Authorization: Bearer TOKEN`.",
        docs_url=None,
        redoc_url=None,
        lifespan=running,
        exception_handlers={StreamNotHeld: forward, **dict.fromkeys(_ERRORS, _handle_error)},
    )
    forwarder, metrics = Forwarder(service, app), Metrics()
    app.state.service, app.state.forwarder = service, forwarder
    app.state.metrics, app.state.needs_token = metrics, bool(token)
    # `include_router` would add a layer of matching that slows small requests by a tenth.
    app.router.routes += ROUTES
    app.add_middleware(RequestChecks, token=token, routes=app.router.routes)
    app.add_middleware(RequestTimer, durations=metrics.durations)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            pass
        case StoreError():
            error = RequestError(503, f"the store failed: {error}")
        case HTTPException():
            error = RequestError(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            invalid = error.errors()[-1]
            error = RequestError(422, f"{invalid['loc'][1]}: {invalid['msg']}")
        case _:  # The client has disconnected.
            return Response(status_code=400)
    return error_response(request, error)
