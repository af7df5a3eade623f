"""The OpenAPI description. Routes read their own bodies, for speed, so it is told their shapes."""

from typing import Any

from fastapi.routing import APIRoute, APIRouter
from pydantic import TypeAdapter

from driftcal.serve import schemas
from driftcal.serve.limits import MAX_BODY_BYTES, MAX_EVENTS, MAX_STATE_BYTES, MAX_STREAMS

FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

_REFUSALS = {
    401: "The token is missing or wrong.",
    403: "With no token set, the request came from another host or origin, or a proxy.",
    404: "There is no such stream, map or exclusion.",
    409: "The stream has other settings or is pinned, or the sender has passed this sequence.",
    413: f"Over {MAX_EVENTS:,} events, {MAX_BODY_BYTES >> 20} MiB of JSON or "
    f"{MAX_STATE_BYTES >> 30} GiB of state.",
    422: "Something in the request is wrong, and none of it was recorded.",
    429: f"There are {MAX_STREAMS:,} streams, or the stream has all the open windows it may.",
    503: "The store has failed, or the stream is changing hands. Retry.",
}


def operation_id(route: APIRoute) -> str:
    """The name that generated clients give a route."""
    return route.name


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that may refuse in these ways."""
    return {code: {"model": schemas.Problem, "description": _REFUSALS[code]} for code in statuses}


def streams_router() -> APIRouter:
    """A router for routes under `/v1/streams`, with the refusals that they all share."""
    return APIRouter(
        prefix="/v1/streams",
        responses=refusals(401, 403, 404, 422, 503),
        generate_unique_id_function=operation_id,
    )


def json_body(shape: Any, example: Any) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes JSON."""
    schema = TypeAdapter(shape).json_schema()
    schema = _inlined(schema, schema.pop("$defs", {}))
    return body({"application/json": {"schema": schema, "example": example}})


def body(content: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route that takes this content."""
    return {"requestBody": {"required": True, "content": content}}


def require_bearer(description: dict[str, Any]) -> None:
    """Say that the token is needed, so that generated clients send it."""
    description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"token": []}]
    description["paths"]["/healthz"]["get"]["security"] = []


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in node.items()}
