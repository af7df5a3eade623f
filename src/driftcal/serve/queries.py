"""Refusing query parameters that a route would ignore."""

from collections.abc import Collection, Sequence

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from driftcal.serve.limits import Refusal
from driftcal.serve.rendering import refusal_reply

_OWN_CHECK = "stream_page"  # Its parameters are the stream's columns.


def require_known(request: Request, known: Collection[str]) -> None:
    """Refuse a parameter that is not among these, or is given twice."""
    for name in request.query_params:
        if name not in known:
            takes = ", ".join(sorted(known)) or "none"
            raise Refusal(422, f"{name[:100]} is not a known parameter: this route takes {takes}")
        if len(request.query_params.getlist(name)) > 1:
            raise Refusal(422, f"{name} is given twice")


class KnownQueries:
    """Checks every route's query. A FastAPI dependency would slow the requests that have none."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("query_string"):
            route = next((r for r in self._routes if r.matches(scope)[0] is Match.FULL), None)
            fields = route.dependant.query_params if isinstance(route, APIRoute) else []
            try:
                if route and getattr(route, "name", None) != _OWN_CHECK:
                    require_known(Request(scope), [field.alias for field in fields])
            except Refusal as refusal:
                app = refusal_reply(Request(scope), refusal.status, refusal.reply)
        await app(scope, receive, send)
