"""What the routes share: parameters, reading the body, and building the response."""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response
from pydantic import TypeAdapter
from pydantic_core import to_json

from driftcal.live.steering import MAX_REASON
from driftcal.live.times import MAX_SECONDS
from driftcal.serve.descriptions import TIME_FORMAT
from driftcal.serve.errors import RequestError
from driftcal.serve.events import seconds_of
from driftcal.serve.forwarding import BODY
from driftcal.serve.limits import MAX_BODY_BYTES, STREAM_NAME
from driftcal.serve.parsing import parse_json
from driftcal.serve.service import Service
from driftcal.serve.stream import Stream

Name = Annotated[str, Path(pattern=STREAM_NAME, examples=["fraud"])]
Time = Annotated[str | None, Query(max_length=64)]
Reason = Annotated[str | None, Query(max_length=MAX_REASON)]

_adapter_of = functools.cache(TypeAdapter)


def service_of(request: Request) -> Service:
    """The app's service. A FastAPI dependency would cost as much as a small forecast does."""
    service: Service = request.app.state.service
    return service


async def read_json(request: Request, schema: Any, if_empty: bytes = b"") -> Any:
    """The body, validated against a schema."""
    return parse_json(_adapter_of(schema), await read_body(request) or if_empty)


async def read_body(request: Request) -> bytes:
    """The bytes of a JSON body. They are kept in the scope, in case the request is forwarded."""
    body = request.scope[BODY] = b"".join([each async for each in chunks(request, MAX_BODY_BYTES)])
    return body


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """The body in chunks. It raises as soon as the body is known to be over the limit."""
    size = 0
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                break
            yield chunk
        else:
            return
    raise RequestError(413, f"the body is over the limit of {limit >> 20:,} MiB")


def parse_time(parameter: str, given: str | float) -> float:
    """Seconds since 1970, from a number, ISO 8601 text, or a time as the pages show it."""
    with suppress(ValueError):
        given = float(given)
    with suppress(ValueError):
        if isinstance(given, str):  # A query string turns the + of a time zone into a space.
            return seconds_of(re.sub(r"(:\d\d[\d.]*) ", r"\1+", given.removesuffix(" UTC")))
        if abs(given) < MAX_SECONDS:
            return given
    raise RequestError(422, f"{parameter} is {given!r}: it must be {TIME_FORMAT}, not milliseconds")


def parse_period(since: str | float | None, until: str | float | None) -> dict[str, float]:
    """Whichever of `since` and `until` are given, as keyword arguments in seconds."""
    given = {"since": since, "until": until}
    return {end: parse_time(end, time) for end, time in given.items() if time is not None}


async def query_stream(request: Request, name: str, query: Callable[[Stream], Any]) -> Response:
    """Run a read-only function of a stream on a thread. An invalid argument gives 422."""
    async with service_of(request).reading(name) as stream:
        try:
            return json_response(await asyncio.to_thread(query, stream))
        except (ValueError, TypeError) as error:
            raise RequestError(422, str(error)) from None


def json_response(content: Any, status: int = 200) -> Response:
    """A JSON response, in which a number that is not finite is null."""
    return Response(to_json(content, inf_nan_mode="null"), status, media_type="application/json")
