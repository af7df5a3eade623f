import pytest

from driftcal.serve import outages, service
from tests.browser import chromium_page  # noqa: F401
from tests.serve.servers import InProcess, Process


def starter(kind, tmp_path):
    started = []

    def start(folder=tmp_path / "data", **options):
        started.append(kind(folder, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts services in this process. For them, only a wait of over 200 s is an outage."""
    monkeypatch.setattr(service, "_HEARTBEAT", 0.005)
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 200)
    yield from starter(InProcess, tmp_path)


@pytest.fixture
def launch(tmp_path):
    """Starts real processes."""
    yield from starter(Process, tmp_path)


@pytest.fixture
def api(start):
    """A service with one stream, "s", whose window is 100 s."""
    server = start()
    server.create()
    return server
