import itertools

import pytest

from driftcal.serve import clock, service
from tests.browser import chromium_page  # noqa: F401
from tests.postgres import postgres  # noqa: F401
from tests.serve.servers import InProcess, Process


@pytest.fixture
def database():
    """The kind of store. A test marked `on_both_databases` gets each in turn."""
    return "sqlite"


@pytest.fixture
def new_address(database, request, tmp_path):
    """Gives the address of a store that does not exist yet."""
    if database == "postgres":
        return request.getfixturevalue("postgres").new_database
    folders = (tmp_path / f"data{number or ''}" for number in itertools.count())
    return lambda: next(folders)


@pytest.fixture
def address(new_address):
    return new_address()


def starter(kind, address):
    started = []

    def start(address=address, **options):
        started.append(kind(address, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def start(address, monkeypatch):
    """Starts services in this process. For them, only a wait of over 200 s is an outage."""
    monkeypatch.setattr(service, "_HEARTBEAT", 0.005)
    monkeypatch.setattr(clock, "MAX_PAUSE_SECONDS", 200)
    yield from starter(InProcess, address)


@pytest.fixture
def launch(address):
    """Starts real processes."""
    yield from starter(Process, address)


@pytest.fixture
def api(start):
    """A service with one stream, "s", whose window is 100 s."""
    server = start()
    server.create()
    return server
