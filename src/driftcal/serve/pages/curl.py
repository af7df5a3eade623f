"""The curl commands that the pages show, including an example of every route."""

import json
import shlex
from typing import Any, NamedTuple
from urllib.parse import urlencode

from driftcal.serve.middleware import TOKEN_VARIABLE

_FIRST = ("put_stream", "post_forecasts", "post_outcomes", "get_stream")
_LAST = ("put_state", "delete_stream")
_STREAM = "curl-example"  # No real stream's name, since the last command deletes it.
_COPY = f"{_STREAM}-copy"  # A state can only make a new stream.
_FILE = f"{_STREAM}.driftcal"


class Route(NamedTuple):
    """An operation, and a command that calls it."""

    method: str
    path: str
    operation: dict[str, Any]
    curl: str


def curl_command(method: str, url: str, needs_token: bool, *options: str) -> str:
    """A shell command, with each option on its own line."""
    verb = "" if method == "GET" else f"-X {method} "
    token = [f'-H "Authorization: Bearer ${TOKEN_VARIABLE}"'] if needs_token else []
    return " \\\n  ".join([f"curl {verb}{shlex.quote(url)}", *token, *options])


def data_option(body: Any) -> str:
    """The option that sends a JSON body."""
    return f"-d {shlex.quote(json.dumps(body))}"


def routes_of(api: dict[str, Any], url: str) -> list[Route]:
    """Every route of an OpenAPI document, ordered so that the examples succeed on a new server."""
    routes = [
        Route(method.upper(), path, operation, _example(api, url, method.upper(), path, operation))
        for path, operations in api["paths"].items()
        for method, operation in operations.items()
    ]
    ranks = {name: rank for rank, name in enumerate((*_FIRST, None, *_LAST))}
    return sorted(routes, key=lambda route: ranks.get(route.operation["operationId"], ranks[None]))


def _example(api: dict[str, Any], url: str, method: str, path: str, operation: Any) -> str:
    name, options = operation["operationId"], []
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        options.append(f"-H 'Content-Type: {media_type}'")
        is_json = "example" in content
        options.append(data_option(content["example"]) if is_json else f"--data-binary @{_FILE}")
    if name == "get_state":
        options.append(f"-o {_FILE}")
    if name == "delete_stream":
        options.append(shlex.quote(url + path.format(name=_COPY)))
    values = _parameters(operation, "path") | {"name": _COPY if name == "put_state" else _STREAM}
    target = f"{url}{path.format(**values)}?{urlencode(_parameters(operation, 'query'))}"
    needs_token = bool(operation.get("security", api.get("security")))
    return curl_command(method, target.removesuffix("?"), needs_token, *options)


def _parameters(operation: dict[str, Any], location: str) -> dict[str, Any]:
    """The example values of the parameters in the path or in the query."""
    return {
        each["name"]: each["schema"]["examples"][0]
        for each in operation.get("parameters", [])
        if each["in"] == location and "examples" in each["schema"]
    }
