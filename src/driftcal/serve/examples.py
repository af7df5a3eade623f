"""A curl command for each route, made from the OpenAPI description."""

import json
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urlencode

from driftcal.serve.guard import TOKEN_VARIABLE

_FIRST = ("put_stream", "post_forecasts", "post_outcomes", "get_stream")
_LAST = ("put_state", "delete_stream")
_STREAM = "curl-example"  # No real stream's name, since the last command deletes it.
_COPY = f"{_STREAM}-copy"  # A state can only make a new stream.
_STATE_FILE = f"{_STREAM}.driftcal"


class Route(NamedTuple):
    """An operation, and a command that calls it."""

    method: str
    path: str
    operation: dict[str, Any]
    curl: str


def routes_of(api: dict[str, Any], url: str) -> list[Route]:
    """Every route, in an order in which their commands succeed on an empty server."""
    routes = [
        Route(method.upper(), path, operation, _curl(api, url, method.upper(), path, operation))
        for path, operations in api["paths"].items()
        for method, operation in operations.items()
    ]
    ranks = {name: rank for rank, name in enumerate((*_FIRST, None, *_LAST))}
    return sorted(routes, key=lambda route: ranks.get(route.operation["operationId"], ranks[None]))


def _curl(api: dict[str, Any], url: str, method: str, path: str, operation: dict[str, Any]) -> str:
    values, query = _examples(operation, "path"), urlencode(_examples(operation, "query"))
    path += f"?{query}" if query else ""
    values["name"] = _COPY if operation["operationId"] == "put_state" else _STREAM
    verb = "" if method == "GET" else f"-X {method} "
    lines = [f"curl {verb}{shlex.quote(url + path.format(**values))}"]
    if operation["operationId"] == "delete_stream":
        lines.append(shlex.quote(url + path.format(name=_COPY)))
    return " \\\n  ".join([*lines, *_options(api, operation)])


def _examples(operation: dict[str, Any], place: str) -> dict[str, Any]:
    return {
        each["name"]: each["schema"]["examples"][0]
        for each in operation.get("parameters", [])
        if each["in"] == place and "examples" in each["schema"]
    }


def _options(api: dict[str, Any], operation: dict[str, Any]) -> Iterator[str]:
    if operation.get("security", api.get("security")):
        yield f'-H "Authorization: Bearer ${TOKEN_VARIABLE}"'
    for kind, content in operation.get("requestBody", {}).get("content", {}).items():
        yield f"-H 'Content-Type: {kind}'"
        if "example" in content:
            yield f"-d {shlex.quote(json.dumps(content['example']))}"
        else:
            yield f"--data-binary @{_STATE_FILE}"
    if "application/octet-stream" in operation["responses"].get("200", {}).get("content", {}):
        yield f"-o {_STATE_FILE}"
