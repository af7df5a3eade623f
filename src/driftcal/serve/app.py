"""The app, and the server that runs it."""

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
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from driftcal import __version__
from driftcal.live import LateOutcomesWarning
from driftcal.serve import pages, readers, starts
from driftcal.serve.guard import RELAYED, TOKEN_VARIABLE, Guard, is_loopback
from driftcal.serve.limits import MAX_EVENTS, Refusal
from driftcal.serve.metrics import Metrics, Timer
from driftcal.serve.openapi import operation_id, refusals, require_bearer
from driftcal.serve.overview import overview
from driftcal.serve.publishing import KEEP_DAYS
from driftcal.serve.queries import KnownQueries
from driftcal.serve.relay import MISDIRECTED, Letter, Relay
from driftcal.serve.rendering import refusal_reply
from driftcal.serve.requests import BODY
from driftcal.serve.routes import ROUTES
from driftcal.serve.schemas import Health
from driftcal.serve.service import Service
from driftcal.serve.store import open_store
from driftcal.serve.store.base import LeaseLost, StoreError
from driftcal.serve.writer import NotHere

SERVER_SETTINGS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "proxy_headers": False,
    "ws": "none",
    "workers": 1,  # Or uvicorn would read WEB_CONCURRENCY.
    "timeout_keep_alive": 75,  # Longer than load balancers keep an idle connection.
    "timeout_graceful_shutdown": 10,
}

_log = logging.getLogger(__name__)


def run(data: str, host: str, port: int, token: str | None, keep_maps: float = KEEP_DAYS) -> None:
    """Serve a folder or a database until the process is told to stop."""
    if not token and not is_loopback(host):
        raise ValueError(
            f"other machines could reach {host!r}, so it needs a bearer token: set {TOKEN_VARIABLE}"
        )
    # It comes after a call has taken effect. Raised, as under -W error, it would undo requests.
    warnings.simplefilter("default", LateOutcomesWarning)
    with closing(open_store(data)) as store:
        _log.info(
            "loading %s; a first start also compiles kernels, for about a minute", store.place
        )
        starts.rehearse("binary")
        app = create_app(Service(store, keep_maps=keep_maps), token)
        if not token:
            _log.warning(
                "%s is not set, so any program on this machine may call. Any proxy in front needs "
                "a token: forwarded requests without one are refused, where they can be told apart",
                TOKEN_VARIABLE,
            )
        gc.freeze()  # Or each full collection would pause requests to walk numba's objects.
        gc.set_threshold(2 * MAX_EVENTS)  # Or parsing one request would set off many.
        # After a clean stop, uvicorn raises its signal again. Let that end as Ctrl-C does.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            uvicorn.run(app, host=host, port=port, **SERVER_SETTINGS)
        finally:
            gc.freeze()  # Or Python's exit would spend seconds taking a thousand streams apart.


def create_app(service: Service, token: str | None = None) -> FastAPI:
    """All the routes of one service."""

    @asynccontextmanager
    async def running(_: FastAPI) -> AsyncIterator[None]:
        async with service.running(), relay.running():
            yield

    app = FastAPI(
        title="driftcal",
        version=__version__,
        description="A 2xx reply means that the request is committed. If the server has a token, "
        "send it as `Authorization: Bearer TOKEN`.",
        docs_url=None,
        redoc_url=None,
        lifespan=running,
        generate_unique_id_function=operation_id,
    )
    relay, metrics = Relay(service, app), Metrics()
    app.state.service, app.state.relay, app.state.needs_token = service, relay, bool(token)
    # `include_router` would add a layer of matching that slows small requests by a tenth.
    app.router.routes += [*ROUTES, *pages.router.routes, *readers.router.routes]
    app.add_middleware(KnownQueries, routes=app.router.routes)
    app.add_middleware(HeadAsGet)
    app.add_middleware(Guard, token=token)
    app.add_middleware(Timer, durations=metrics.durations)

    @app.get("/healthz", responses=refusals(503))
    async def get_health() -> Health:
        """Whether this server takes writes, and can load its streams. It needs no token."""
        if service.trouble:
            raise Refusal(503, service.trouble)
        if names := service.unloadable():
            which = "see /metrics and the log" if token else ", ".join(names)
            raise Refusal(503, f"a stream cannot be loaded: {which}")
        return {"status": "ok"}

    @app.get(
        "/metrics",
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}, **refusals(401, 403, 503)},
    )
    async def get_metrics(request: Request) -> Response:
        """Metrics for Prometheus."""
        overviews = await readers.read_all(request, overview)
        text = metrics.exposition(overviews, not service.trouble, service.unloadable())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        headers = {"Retry-After": "1"} if refusal.status == 503 else None
        return refusal_reply(request, refusal.status, refusal.reply, headers)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return refusal_reply(request, error.status_code, {"detail": error.detail}, error.headers)

    @app.exception_handler(StoreError)
    async def refuse_for_now(request: Request, error: StoreError) -> Response:
        return await refuse(request, Refusal(503, f"the store failed: {error}"))

    @app.exception_handler(NotHere)
    @app.exception_handler(LeaseLost)
    async def pass_on(request: Request, error: Exception) -> Response:
        if RELAYED in request.scope:
            return Response(status_code=MISDIRECTED)
        try:
            reply = await relay.to_holder(error.args[0], _as_letter(request))
        except Refusal as refusal:
            return await refuse(request, refusal)
        except StoreError as failure:
            return await refuse_for_now(request, failure)
        return Response(reply.body, reply.head["status"], dict(reply.head["headers"]))

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, errors: RequestValidationError) -> Response:
        error = errors.errors()[-1]
        return refusal_reply(request, 422, {"detail": f"{error['loc'][1]}: {error['msg']}"})

    @app.exception_handler(ClientDisconnect)
    async def drop(_request: Request, _error: ClientDisconnect) -> Response:
        return Response(status_code=400)

    if token:
        require_bearer(app.openapi())
    return app


class HeadAsGet:
    """Answers HEAD wherever GET is answered. The server leaves out the body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_head = scope.get("method") == "HEAD"
        await self._app({**scope, "method": "GET"} if is_head else scope, receive, send)


def _as_letter(request: Request) -> Letter:
    """A request, less its secrets, since it passes through the database."""
    scope, secrets = request.scope, ("authorization", "proxy-authorization", "cookie")
    head = {key: scope[key] for key in ("method", "scheme", "path", "root_path")}
    head["query"] = scope["query_string"].decode("latin-1")
    head["headers"] = [header for header in request.headers.items() if header[0] not in secrets]
    return Letter(head, scope.get(BODY, b""))
