"""Rendering templates, with links that work under a path prefix, and error responses."""

import base64
import hashlib
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse, JSONResponse, Response

from driftcal.evaluate.replaying.plan import format_duration
from driftcal.report import words
from driftcal.report.markup import TEMPLATES
from driftcal.serve.errors import RequestError

RELOAD_SECONDS = 15
REFUSAL_HEADER = "Driftcal-Refusal"
"""Marks an error response as the service's own, and not a proxy's."""

_SCRIPT = (files("driftcal.serve.pages") / "templates/page.js").read_text("utf-8")
_GLOBALS = {
    "count": words.count,
    "number": words.number,
    "percent": words.percent,
    "moment": words.moment,
    "duration": format_duration,
    "script": _SCRIPT,
    "script_hash": base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    "reload_seconds": RELOAD_SECONDS,
}
_TEMPLATES = TEMPLATES.overlay(
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader("driftcal.serve.pages"), jinja2.PackageLoader("driftcal.report")]
    )
)


def render(request: Request, template: str, **values: Any) -> str:
    """Render a page. Its links start with the relative `root`, since a proxy may hide a prefix."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    root = "../" * (path.count("/") - 1) or "./"
    return _TEMPLATES.get_template(template).render(_GLOBALS, root=root, **values)


def public_url(request: Request) -> str:
    """The service's URL as the caller sees it, by any X-Forwarded headers, with no final slash."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    url = request.url
    prefix = forwarded("prefix", request.scope.get("root_path", "")).rstrip("/")
    return f"{forwarded('proto', url.scheme)}://{forwarded('host', url.netloc)}{prefix}"


def error_response(request: Request, error: RequestError) -> Response:
    """An error as a page for a browser, or as JSON for a program."""
    status, headers = error.status, error.headers
    if not _is_browser(request):
        return JSONResponse(error.body, status, {REFUSAL_HEADER: str(status), **headers})
    page = render(request, "error.html", status=HTTPStatus(status), detail=str(error))
    return HTMLResponse(page, status, headers)


def _is_browser(request: Request) -> bool:
    """Java's own HTTP client also lists HTML among what it accepts."""
    return (
        request.method in ("GET", "HEAD")
        and "text/html" in request.headers.get("accept", "")
        and not request.headers.get("user-agent", "").startswith("Java")
    )
