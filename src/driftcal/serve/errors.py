"""The exceptions that end a request early."""

from collections.abc import Mapping
from typing import Any


class RequestError(Exception):
    """A request that was not carried out. Keyword arguments join `detail` in the response body."""

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> None:
        super().__init__(detail)
        self.status, self.body = status, {"detail": detail, **fields}
        self.headers = {"Retry-After": "1"} if status == 503 else dict(headers or {})


class StreamNotHeld(Exception):
    """This server has no lease on the named stream, so the request must be forwarded."""


def unknown_stream(name: str) -> RequestError:
    """The error for a stream that does not exist."""
    return RequestError(404, f"there is no stream {name!r}: create it with PUT")
