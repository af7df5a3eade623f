"""What all pages share: templates, links that survive a path prefix, and refusals for browsers."""

import base64
import hashlib
from collections.abc import Mapping
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse, JSONResponse, Response

from driftcal.evaluate.replaying.plan import format_duration
from driftcal.report import words
from driftcal.report.markup import TEMPLATES

RELOAD_SECONDS = 15
REFUSAL_HEADER = "Driftcal-Refusal"
"""Tells a client that a refusal is the service's own, and not a proxy's."""

_SCRIPT = (files("driftcal.serve") / "templates/page.js").read_text("utf-8")
_SHARED = {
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
        [jinja2.PackageLoader("driftcal.serve"), jinja2.PackageLoader("driftcal.report")]
    )
)


def render(request: Request, template: str, **values: Any) -> str:
    """A page. Its links start with `root`, which is relative, since a proxy may hide a prefix."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    root = "../" * (path.count("/") - 1) or "./"
    return _TEMPLATES.get_template(template).render(_SHARED, root=root, **values)


def public_url(request: Request) -> str:
    """Where the caller reaches this service, as far as a proxy has said. No slash ends it."""

    def forwarded(name: str, default: str) -> str:
        return request.headers.get(f"x-forwarded-{name}", default).partition(",")[0].strip()

    url = request.url
    prefix = forwarded("prefix", request.scope.get("root_path", "")).rstrip("/")
    return f"{forwarded('proto', url.scheme)}://{forwarded('host', url.netloc)}{prefix}"


def refusal_reply(
    request: Request,
    status: int,
    reply: Mapping[str, Any],
    headers: Mapping[str, str] | None = None,
) -> Response:
    """A page for a browser, and JSON for a program."""
    if not _is_browser(request):
        return JSONResponse(reply, status, {REFUSAL_HEADER: str(status), **(headers or {})})
    page = render(request, "refusal.html", status=HTTPStatus(status), detail=reply["detail"])
    return HTMLResponse(page, status, headers)


def _is_browser(request: Request) -> bool:
    """Java's own HTTP client also lists HTML among what it accepts."""
    return (
        request.method in ("GET", "HEAD")
        and "text/html" in request.headers.get("accept", "")
        and not request.headers.get("user-agent", "").startswith("Java")
    )
