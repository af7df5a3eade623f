"""One stream's HTTP requests, with failover between servers and exponential backoff."""

import base64
import http.client
import ipaddress
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

_ERRORS = {401: PermissionError, 403: PermissionError, 404: LookupError}
_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 2.0
_MAX_RETRY_AFTER = 600.0
_JITTER = random.SystemRandom()  # Workers that seed the global generator alike must still differ.


class Reply(NamedTuple):
    """An HTTP response, from the service or from a proxy."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> dict[str, Any]:
        """The body's fields, or none if it is not a JSON object."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self.body))
        return {}

    def settles_batch(self) -> bool:
        """Whether the service has accepted or rejected a batch. A proxy may send any status."""
        fields = self.json()
        match self.status:
            case 200:
                counts = fields.get("recorded", fields.get("accepted")), fields.get("expired")
                return all(type(count) is int for count in counts)
            case 409:  # A later batch was applied, so this one was too.
                return type(fields.get("sequence")) is int
            case 413 | 422:
                return self.is_service_error or type(fields.get("event")) is int
            case 429:  # A stream may stay full for days, and the outcomes behind cannot wait.
                return fields.get("full") is True
        return False

    def settles_change(self) -> bool:
        """Whether the service has made a change, or rejected it for good."""
        is_made = self.status == 200 and "in_force" in self.json()
        return is_made or (self.is_service_error and self.status < 500)

    @property
    def is_service_error(self) -> bool:
        """Whether this is an error from the service, and not from a proxy."""
        return self.headers.get("Driftcal-Refusal") == str(self.status)

    def failure(self, location: str) -> "Unavailable":
        """The exception that describes a response which is not final."""
        if self.is_service_error:
            return Unavailable(
                f"{location}: {self.status} {self.json().get('detail')}", self.status
            )
        if target := self.headers.get("Location"):
            cause = f"redirects to {target.partition('?')[0]}: give the final address"
        else:
            text = " ".join(
                re.sub("<[^>]*>", " ", self.body[:999].decode(errors="replace")).split()
            )
            cause = f"is not driftcal's reply, but perhaps a proxy's: {text[:200]}"
        # A proxy's 404 does not mean that there is no such stream.
        status = self.status if self.status in (401, 403) else None
        return Unavailable(f"{location}: {self.status} {cause}", status)


class Unavailable(ConnectionError):
    """No server gave a final response. `status` is that of the last response, if it is relevant."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def parse_address(url: str) -> SplitResult:
    """A server's URL, which may have a path prefix."""
    if "@" in url:  # Checked first, since the other errors quote the URL.
        raise ValueError("an address cannot hold a user or a password: pass the token as token=")
    address = urlsplit(url.rstrip("/"))
    if address.scheme not in ("http", "https") or not address.hostname or address.port == 0:
        raise ValueError(f"{url!r} is not a server's address: write it like http://localhost:8000")
    return address


def _proxy_for(address: SplitResult) -> tuple[str, dict[str, str]] | None:
    """The host and the headers of the proxy that the environment names, except for loopback."""
    with suppress(ValueError):
        if (
            address.hostname == "localhost"
            or ipaddress.ip_address(address.hostname or "").is_loopback
        ):
            return None
    if not (url := getproxies().get(address.scheme)) or proxy_bypass(address.netloc):
        return None
    user, _, host = url.removeprefix("http://").rpartition("@")
    if "://" in url.removeprefix("http://"):
        raise ValueError(
            f"{address.scheme.upper()}_PROXY must be an http:// URL: see also NO_PROXY"
        )
    credentials = base64.b64encode(unquote(user).encode()).decode()
    return host.rstrip("/"), {"Proxy-Authorization": f"Basic {credentials}"} if user else {}


class _Server:
    def __init__(self, address: SplitResult, timeout: float) -> None:
        is_secure, proxy = address.scheme == "https", _proxy_for(address)
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        self.connection = kind(proxy[0] if proxy else address.netloc, timeout=timeout)
        self.location = address.geturl() + (f" by way of {proxy[0]}" if proxy else "")
        self.prefix, self.headers = address.path, {}
        if proxy and is_secure:
            self.connection.set_tunnel(address.netloc, headers=proxy[1])
        elif proxy:
            self.prefix, self.headers = address.geturl(), proxy[1]
        self.not_before, self.backoff = 0.0, _MIN_BACKOFF

    def request(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> Reply:
        self.connection.request(method, self.prefix + path, body, headers | self.headers)
        with self.connection.getresponse() as response:
            return Reply(response.status, response.headers, response.read())

    def back_off(self, retry_after: float) -> None:
        self.connection.close()
        self.not_before = time.monotonic() + retry_after + self.backoff * _JITTER.uniform(0.5, 1)
        self.backoff = min(2 * self.backoff, _MAX_BACKOFF)


class Transport:
    """Uses one server until it fails, and then the next. It is not thread-safe.

    A request raises `Unavailable` if no server gives a final response. Retry after `wait`.
    """

    def __init__(
        self, addresses: Sequence[SplitResult], stream: str, token: str | None, timeout: float
    ) -> None:
        self._servers = [_Server(address, timeout) for address in addresses]
        self._path = f"/v1/streams/{quote(stream, safe='')}"
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._failure = Unavailable("no server has been tried")

    @property
    def wait(self) -> float:
        """Seconds until some server may be tried."""
        return max(min(server.not_before for server in self._servers) - time.monotonic(), 0.0)

    def get_map(self, etag: str) -> Reply:
        """Get the map in force, or 304 if it has this ETag."""

        def is_map(reply: Reply) -> bool:
            is_new = reply.status == 200 and "Driftcal-Map" in reply.headers
            return is_new or (bool(etag) and reply.status == 304)

        return self._request("GET", "maps/current", None, is_map, etag)

    def post_batch(self, route: str, body: bytes) -> Reply:
        """Send a batch of events, which the service either accepts or rejects for good."""
        return self._request("POST", route, body, Reply.settles_batch)

    def change(self, method: str, route: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        """Change the stream, and return the response. A rejection is raised."""
        body = b"" if arguments is None else json.dumps(arguments).encode()
        reply = self._request(method, route, body, Reply.settles_change)
        if reply.status != 200:
            raise _ERRORS.get(reply.status, ValueError)(reply.json().get("detail"))
        return reply.json()

    def close(self) -> None:
        """Close the connections."""
        for server in self._servers:
            server.connection.close()

    def _request(
        self,
        method: str,
        route: str,
        body: bytes | None,
        is_final: Callable[[Reply], bool],
        etag: str = "",
    ) -> Reply:
        """Try each server that is not backing off, until one gives a final response."""
        path = f"{self._path}/{route}".removesuffix("/")
        headers, failures = self._headers | ({"If-None-Match": etag} if etag else {}), []
        for server in list(self._servers):
            if time.monotonic() < server.not_before:
                continue
            try:
                reply = server.request(method, path, body, headers)
            except (OSError, http.client.HTTPException) as error:
                cause = str(error) or type(error).__name__
                failures.append(Unavailable(f"{server.location}: {cause}"))
                server.back_off(0.0)
            else:
                if is_final(reply):
                    server.backoff = _MIN_BACKOFF
                    return reply
                failures.append(reply.failure(server.location))
                server.back_off(_retry_after(reply.headers.get("Retry-After", "0")))
            self._servers.remove(server)
            self._servers.append(server)
        # Report a wrong token or name in preference to a server that is down.
        self._failure = max(failures or [self._failure], key=lambda each: each.status in _ERRORS)
        raise self._failure.with_traceback(None)


def _retry_after(header: str) -> float:
    """The header is a number of seconds, or a date."""
    try:
        seconds: float = int(header)
    except ValueError:
        seconds = 0.0
        with suppress(ValueError):
            date = parsedate_to_datetime(header)  # The asctime form names no zone, but is in UTC.
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return min(max(seconds, 0.0), _MAX_RETRY_AFTER)
