"""The checks that precede every route: authorization, and unknown query parameters."""

import base64
import hashlib
import hmac
import ipaddress
from collections.abc import Collection, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from driftcal.serve.errors import RequestError
from driftcal.serve.pages.rendering import error_response

TOKEN_VARIABLE = "DRIFTCAL_TOKEN"
FORWARDED = "driftcal.forwarded"
"""The key in the ASGI scope of a request that another server has already authorized."""

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")
_CHECKS_OWN_QUERY = "stream_page"  # Its parameters are the stream's context columns.


class RequestChecks:
    """Rejects a request before its body is read, and routes HEAD as GET.

    With a token, every route but `/healthz` needs it. Without one, only local programs may call.
    FastAPI dependencies could do the same, but would slow small requests.
    """

    def __init__(self, app: ASGIApp, token: str | None, routes: Sequence[BaseRoute]) -> None:
        self._app, self._routes = app, routes
        self._digest = _digest(token.encode()) if token else None
        self._local_host: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            if scope["method"] == "HEAD":  # The server omits the body.
                scope = {**scope, "method": "GET"}
            try:
                if scope["path"] != "/healthz" and FORWARDED not in scope:
                    self._authorize(scope)
                if scope["query_string"]:
                    self._check_query(scope)
            except RequestError as error:
                app = error_response(Request(scope), error)
        await app(scope, receive, send)

    def _authorize(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._digest is None:
            if not self._is_local(headers):
                refused = "requests from other hosts, other origins and proxies are refused"
                raise RequestError(403, f"without {TOKEN_VARIABLE}, {refused}")
        elif not hmac.compare_digest(_digest(_token_in(headers, scope["method"])), self._digest):
            scheme = "Bearer" if scope["path"].startswith("/v1/") else "Basic"
            detail = "send the server's token, as in Authorization: Bearer TOKEN"
            raise RequestError(401, detail, {"WWW-Authenticate": f'{scheme} realm="driftcal"'})

    def _is_local(self, headers: Headers) -> bool:
        """`Origin` reveals a cross-site request, and `Host` reveals DNS rebinding."""
        if any(name.startswith(_PROXY_HEADERS) for name, _ in headers.raw):
            return False
        host = headers.get("host", "localhost")
        if host != self._local_host:  # Parsing it every time would slow small requests.
            with suppress(ValueError):
                if is_loopback(urlsplit(f"//{host}").hostname or ""):
                    self._local_host = host
        return host == self._local_host and headers.get("origin") in (None, f"http://{host}")

    def _check_query(self, scope: Scope) -> None:
        route = next((r for r in self._routes if r.matches(scope)[0] is Match.FULL), None)
        if route and getattr(route, "name", None) != _CHECKS_OWN_QUERY:
            fields = route.dependant.query_params if isinstance(route, APIRoute) else []
            check_parameters(Request(scope), [field.alias for field in fields])


def check_parameters(request: Request, known: Collection[str]) -> None:
    """Reject a query parameter that is unknown, or is given twice."""
    for name in request.query_params:
        if name not in known:
            takes = f"this route takes {', '.join(sorted(known)) or 'none'}"
            raise RequestError(422, f"{name[:100]} is not a known parameter: {takes}")
        if len(request.query_params.getlist(name)) > 1:
            raise RequestError(422, f"{name} is given twice")


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _token_in(headers: Headers, method: str) -> bytes:
    """The bearer token, or for GET a Basic password. Browsers resend those, so they only read."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode("latin-1")
    if scheme.lower() == "basic" and method == "GET":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""


def _digest(token: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not reveal the token's."""
    return hashlib.sha256(token).digest()
