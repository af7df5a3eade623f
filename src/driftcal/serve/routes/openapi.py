"""The OpenAPI document. Routes read their own bodies, for speed, so each declares its schema."""

from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from driftcal.serve.descriptions import DESCRIPTIONS
from driftcal.serve.limits import MAX_BODY_BYTES, MAX_EVENTS, MAX_STATE_BYTES, MAX_STREAMS
from driftcal.serve.responses import Problem

FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

_ERRORS = {
    401: "The token is missing or wrong.",
    403: "The server has no token, and the request came from another host or origin, or a proxy.",
    404: "There is no such stream, map or exclusion.",
    409: "The stream has other settings or is pinned, or the sender has sent a later sequence.",
    413: f"The body has over {MAX_EVENTS:,} events, {MAX_BODY_BYTES >> 20} MiB of JSON or "
    f"{MAX_STATE_BYTES >> 30} GiB of state.",
    422: "The request is invalid, and none of it was recorded.",
    429: f"There are already {MAX_STREAMS:,} streams, or the stream is full of open forecasts.",
    503: "The store has failed, or another server is taking the stream over. Retry.",
}


class DocumentedApp(FastAPI):
    """Adds the parameters' descriptions, and any need for a token, to the OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        api = super().openapi()
        for operation in (each for path in api["paths"].values() for each in path.values()):
            for parameter in operation.get("parameters", ()):
                if parameter["in"] != "path":
                    parameter["description"] = DESCRIPTIONS[parameter["name"]]
        if self.state.needs_token:
            api["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            api["security"] = [{"token": []}]
            api["paths"]["/healthz"]["get"]["security"] = []
        return api


def operation_id(route: APIRoute) -> str:
    """The name that generated clients give a route."""
    return route.name


def errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may fail with these statuses."""
    return {code: {"model": Problem, "description": _ERRORS[code]} for code in statuses}


def streams_router() -> APIRouter:
    """A router under `/v1/streams`, with the errors that all such routes share."""
    return APIRouter(
        prefix="/v1/streams",
        responses=errors(401, 403, 404, 422, 503),
        generate_unique_id_function=operation_id,
    )


def takes_json(schema: Any, example: Any, *statuses: int) -> dict[str, Any]:
    """The decorator arguments of a route with a JSON body, given its further error statuses."""
    json_schema = TypeAdapter(schema).json_schema()
    json_schema = _expanded(json_schema, json_schema.pop("$defs", {}))
    return takes({"application/json": {"schema": json_schema, "example": example}}, *statuses)


def takes(content: dict[str, Any], *statuses: int) -> dict[str, Any]:
    """The same for a body of any media type."""
    body = {"required": True, "content": content}
    return {"openapi_extra": {"requestBody": body}, "responses": errors(413, *statuses)}


def _expanded(node: Any, definitions: dict[str, Any]) -> Any:
    """A JSON Schema with its references inlined, and its properties described."""
    if isinstance(node, list):
        return [_expanded(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _expanded(definitions[node["$ref"].rpartition("/")[2]], definitions)
    node = {key: _expanded(value, definitions) for key, value in node.items()}
    for name, field in node.get("properties", {}).items():
        field["description"] = DESCRIPTIONS[name]
    return node
