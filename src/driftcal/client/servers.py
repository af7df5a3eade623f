"""One stream's HTTP requests: to whichever server answers, and no sooner than each has asked."""

import http.client
import json
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

_FINAL = {200, 304, 400, 409, 413, 422}  # Sending the same again would get the same.
_MISTAKES = {401, 403, 404}
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 2.0
_LONGEST_RETRY_AFTER = 600.0
_JITTER = random.SystemRandom()  # Workers that seed the global generator alike must still differ.


class Reply(NamedTuple):
    """A server's reply."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> dict[str, Any]:
        """The body's fields. One from a proxy may have none."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.body))
        return {}


class Unanswered(ConnectionError):
    """No server has given a final reply. `status` is the last other one, if there was any."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def parse_address(url: str) -> SplitResult:
    """A server's URL, which may have a path prefix."""
    address = urlsplit(url.rstrip("/"))
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ValueError(f"{url!r} is not a server's address: write it like http://localhost:8000")
    if address.username is not None:
        raise ValueError("an address cannot hold a user or a password: pass the token as token=")
    return address


class _Server:
    def __init__(self, address: SplitResult, timeout: float) -> None:
        is_secure = address.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        self.address, self.connection = address, kind(address.netloc, timeout=timeout)
        self.not_before, self.wait = 0.0, _SHORTEST_WAIT

    def rest(self, asked: float) -> None:
        self.connection.close()
        self.not_before = time.monotonic() + asked + self.wait * _JITTER.uniform(0.5, 1)
        self.wait = min(2 * self.wait, _LONGEST_WAIT)


class Servers:
    """Stays with one server until it fails, then takes the next. For one thread at a time."""

    def __init__(
        self, addresses: Sequence[SplitResult], stream: str, token: str | None, timeout: float
    ) -> None:
        self._servers = [_Server(address, timeout) for address in addresses]
        self._path = f"/v1/streams/{quote(stream, safe='')}"
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._failure = Unanswered("no server has been tried")

    @property
    def wait(self) -> float:
        """Seconds until some server may be tried."""
        return max(min(server.not_before for server in self._servers) - time.monotonic(), 0.0)

    def request(self, route: str, body: bytes | None = None, tag: str = "") -> Reply:
        """POST a body, or GET unless this entity tag matches. No server is tried twice.

        Raises:
            Unanswered: Try again after `wait`.
        """
        failures = []
        for server in list(self._servers):
            if time.monotonic() < server.not_before:
                continue
            place, asked = server.address.geturl(), 0.0
            try:
                reply = self._exchange(server, route, body, tag)
            except (OSError, http.client.HTTPException) as error:
                failures.append(Unanswered(f"{place}: {str(error) or type(error).__name__}"))
            else:
                # A stream may stay full for days, and the outcomes behind this batch cannot wait.
                if reply.status in _FINAL or (reply.status == 429 and reply.json().get("full")):
                    server.wait = _SHORTEST_WAIT
                    return reply
                detail = reply.json().get("detail", "")
                failures.append(Unanswered(f"{place}: {reply.status} {detail}", reply.status))
                asked = _retry_after(reply.headers.get("Retry-After", "0"))
            server.rest(asked)
            self._servers.remove(server)
            self._servers.append(server)
        # A wrong token or name is the news, even if another server is down.
        self._failure = max(failures or [self._failure], key=lambda each: each.status in _MISTAKES)
        raise self._failure.with_traceback(None)

    def close(self) -> None:
        """Close the connections."""
        for server in self._servers:
            server.connection.close()

    def _exchange(self, server: _Server, route: str, body: bytes | None, tag: str) -> Reply:
        headers = self._headers | ({"If-None-Match": tag} if tag else {})
        path = f"{server.address.path}{self._path}/{route}"
        server.connection.request("GET" if body is None else "POST", path, body, headers)
        with server.connection.getresponse() as response:
            return Reply(response.status, response.headers, response.read())


def _retry_after(header: str) -> float:
    """The header is a number of seconds, or a date."""
    try:
        seconds: float = int(header)
    except ValueError:
        seconds = 0.0
        with suppress(ValueError):
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)
