import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from driftcal.client import Client
from tests.serve.servers import Process


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Process(tmp_path_factory.mktemp("client") / "data", token="sesame")
    yield server
    server.stop()


@pytest.fixture
def name(server):
    """A new stream, whose window is an hour."""
    server.create(name := f"s{time.time_ns()}", window="1h")
    return name


class Proxy(ThreadingHTTPServer):
    """Passes requests on under /prefix, except as `faults` says for the next POSTs."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}/prefix/"
        self.faults, self.posts, self.is_down = [], [], False


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.last_request = self.path, self.headers
        if proxy.is_down:
            return
        fault = proxy.faults.pop(0) if body and proxy.faults else None
        if body:
            proxy.posts.append((time.monotonic(), json.loads(body)))
        if not isinstance(reply := fault, httpx.Response):
            url = proxy.upstream.url + self.path.partition("/prefix")[2]
            headers = {name: text for name, text in self.headers.items() if name != "Host"}
            request = httpx.Request(self.command, url, content=body, headers=headers)
            reply = proxy.upstream.http.send(request)
        if fault != "lose the reply":
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(reply.content)

    do_GET = do_POST = do_PATCH = answer


@pytest.fixture
def new_proxy(server):
    proxies = []

    def start():
        proxies.append(Proxy(server))
        threading.Thread(target=proxies[-1].serve_forever, args=[0.01], daemon=True).start()
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.shutdown()
        proxy.server_close()


@pytest.fixture
def proxy(new_proxy):
    return new_proxy()


@pytest.fixture
def connect(proxy):
    clients = []

    def make(urls=proxy.url, **options):
        clients.append(Client(urls, **{"token": "sesame", "refresh": 0.02, **options}))
        return clients[-1]

    yield make
    proxy.is_down = False
    for client in clients:
        client.close()
