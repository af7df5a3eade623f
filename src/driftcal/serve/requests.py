"""What all routes share: the stream's name, the body, and the reply."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import Path, Query, Request, Response
from pydantic_core import to_json

from driftcal.live.steering import MAX_REASON
from driftcal.live.times import MAX_SECONDS
from driftcal.serve.events import seconds_of
from driftcal.serve.limits import MAX_BODY_BYTES, STREAM_NAME, Refusal
from driftcal.serve.schemas import ADVICE
from driftcal.serve.service import Service
from driftcal.serve.stream import Stream

Name = Annotated[str, Path(pattern=STREAM_NAME, examples=["fraud"])]
Moment = Annotated[str | None, Query(max_length=64, description=ADVICE["time"])]
Reason = Annotated[str | None, Query(max_length=MAX_REASON, description=ADVICE["reason"])]

BODY = "driftcal.body"
"""The key in the scope of a body that has been read, in case the request must be relayed."""


def service_of(request: Request) -> Service:
    """The app's service. A FastAPI dependency would cost as much as a small forecast does."""
    service: Service = request.app.state.service
    return service


async def body_of(request: Request) -> bytes:
    """A JSON body."""
    body = request.scope[BODY] = b"".join([each async for each in chunks(request, MAX_BODY_BYTES)])
    return body


async def chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """The body, given up on as soon as it is known to be too long."""
    size = 0
    if int(request.headers.get("content-length", 0)) <= limit:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                break
            yield chunk
        else:
            return
    raise Refusal(413, f"the body is over the limit of {limit >> 20:,} MiB")


def time_of(parameter: str, given: str | float) -> float:
    """A time, perhaps as the pages write it, in seconds since 1970."""
    with suppress(ValueError):
        given = float(given)
    with suppress(ValueError):
        if isinstance(given, str):  # A query string turns the + of a time zone into a space.
            return seconds_of(re.sub(r"(:\d\d[\d.]*) ", r"\1+", given.removesuffix(" UTC")))
        if abs(given) < MAX_SECONDS:
            return given
    raise Refusal(422, f"{parameter} is {given!r}: it must be {ADVICE['time']}, not milliseconds")


def span_of(since: str | float | None, until: str | float | None) -> dict[str, float]:
    """Those of the two times that are given, as arguments."""
    given = {"since": since, "until": until}
    return {end: time_of(end, time) for end, time in given.items() if time is not None}


async def answer(request: Request, name: str, question: Callable[[Stream], Any]) -> Response:
    """What a function makes of a stream, on a thread. Its complaints are the caller's fault."""
    async with service_of(request).reading(name) as stream:
        try:
            return json_reply(await asyncio.to_thread(question, stream))
        except (ValueError, TypeError) as error:
            raise Refusal(422, str(error)) from None


def json_reply(reply: Any, status: int = 200) -> Response:
    """JSON, in which a number that is not finite is null."""
    return Response(to_json(reply, inf_nan_mode="null"), status, media_type="application/json")
