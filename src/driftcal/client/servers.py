"""One stream's HTTP requests: to whichever server answers, and no sooner than each has asked."""

import base64
import http.client
import ipaddress
import json
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

_ERRORS = {401: PermissionError, 403: PermissionError, 404: LookupError}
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

    @property
    def is_verdict(self) -> bool:
        """Whether the service itself has settled a batch. A proxy may answer with any status."""
        fields = self.json()
        match self.status:
            case 200:
                counts = fields.get("recorded", fields.get("accepted")), fields.get("expired")
                return all(type(count) is int for count in counts)
            case 409:  # A later batch is in, so this one is.
                return type(fields.get("sequence")) is int
            case 413 | 422:
                return self.is_own_refusal or type(fields.get("event")) is int
            case 429:  # A stream may stay full for days, and the outcomes behind cannot wait.
                return fields.get("full") is True
        return False

    @property
    def settles_change(self) -> bool:
        """Whether the service itself has made a change, or refused it for good."""
        is_made = self.status == 200 and "in_force" in self.json()
        return is_made or (self.is_own_refusal and self.status < 500)

    @property
    def is_own_refusal(self) -> bool:
        """Whether the service made this refusal, and not something in front of it."""
        return self.headers.get("Driftcal-Refusal") == str(self.status)

    def failure(self, place: str) -> "Unanswered":
        """What to tell the caller about a reply that settles nothing."""
        if self.is_own_refusal:
            return Unanswered(f"{place}: {self.status} {self.json().get('detail')}", self.status)
        if target := self.headers.get("Location"):
            cause = f"redirects to {target.partition('?')[0]}: give the final address"
        else:
            text = " ".join(
                re.sub("<[^>]*>", " ", self.body[:999].decode(errors="replace")).split()
            )
            cause = f"is not driftcal's reply, but perhaps a proxy's: {text[:200]}"
        # A proxy's 404 does not mean that there is no such stream.
        status = self.status if self.status in (401, 403) else None
        return Unanswered(f"{place}: {self.status} {cause}", status)


class Unanswered(ConnectionError):
    """No server has given a final reply. `status` is the last other one, if there was any."""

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
        self.place = address.geturl() + (f" by way of {proxy[0]}" if proxy else "")
        self.prefix, self.headers = address.path, {}
        if proxy and is_secure:
            self.connection.set_tunnel(address.netloc, headers=proxy[1])
        elif proxy:
            self.prefix, self.headers = address.geturl(), proxy[1]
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

    def change(self, method: str, route: str, arguments: dict[str, Any] | None) -> dict[str, Any]:
        """Have a server change the stream, and return its reply or raise its refusal."""
        body = b"" if arguments is None else json.dumps(arguments).encode()
        reply = self.request(route, body, method=method)
        if reply.status != 200:
            raise _ERRORS.get(reply.status, ValueError)(reply.json().get("detail"))
        return reply.json()

    def request(
        self, route: str, body: bytes | None = None, tag: str = "", method: str | None = None
    ) -> Reply:
        """POST a batch, or GET a map unless this entity tag matches. No server is tried twice.

        With a `method`, the request is a change.

        Raises:
            Unanswered: Try again after `wait`.
        """
        failures = []
        for server in list(self._servers):
            if time.monotonic() < server.not_before:
                continue
            place, asked = server.place, 0.0
            try:
                reply = self._exchange(
                    server, method or ("POST" if body else "GET"), route, body, tag
                )
            except (OSError, http.client.HTTPException) as error:
                failures.append(Unanswered(f"{place}: {str(error) or type(error).__name__}"))
            else:
                is_map = reply.status == 200 and "Driftcal-Map" in reply.headers
                is_final = reply.is_verdict if body else is_map or (tag and reply.status == 304)
                if reply.settles_change if method else is_final:
                    server.wait = _SHORTEST_WAIT
                    return reply
                failures.append(reply.failure(place))
                asked = _retry_after(reply.headers.get("Retry-After", "0"))
            server.rest(asked)
            self._servers.remove(server)
            self._servers.append(server)
        # A wrong token or name is the news, even if another server is down.
        self._failure = max(failures or [self._failure], key=lambda each: each.status in _ERRORS)
        raise self._failure.with_traceback(None)

    def close(self) -> None:
        """Close the connections."""
        for server in self._servers:
            server.connection.close()

    def _exchange(
        self, server: _Server, method: str, route: str, body: bytes | None, tag: str
    ) -> Reply:
        headers = self._headers | server.headers | ({"If-None-Match": tag} if tag else {})
        path = f"{server.prefix}{self._path}/{route}".removesuffix("/")
        server.connection.request(method, path, body, headers)
        with server.connection.getresponse() as response:
            return Reply(response.status, response.headers, response.read())


def _retry_after(header: str) -> float:
    """The header is a number of seconds, or a date."""
    try:
        seconds: float = int(header)
    except ValueError:
        seconds = 0.0
        with suppress(ValueError):
            date = parsedate_to_datetime(header)  # The asctime form names no zone, but is in UTC.
            seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)
