"""The client and the service, with a real nginx between them."""

import re
from pathlib import Path

import httpx
import pytest

from tests.nginx import running_nginx
from tests.postgres import free_port
from tests.serve.servers import eventually

pytestmark = pytest.mark.system

MANUAL = (Path(__file__).parents[2] / "docs/service.md").read_text("utf-8")


@pytest.fixture
def location(server):
    """The manual's own configuration, which serves under /driftcal."""
    [block] = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
    return block.replace("http://127.0.0.1:8000", server.url)


def test_everything_works_under_a_path_prefix(server, connect, name, location):
    url = f"http://127.0.0.1:{(port := free_port())}/driftcal"
    with running_nginx(port, location), connect(url) as client:
        stream = client.stream(name)
        stream.issue([f"{row}".ljust(1000) for row in range(3000)], [0.5] * 3000)
        stream.issue(["a", "too long"], [0.5] * 2, window=["1h", "2h"])
        stream.resolve("a", 1)
        stream.flush(60)
        status = server.status(name)
        assert (status["issued"], status["resolved"], stream.status().dropped) == (3001, 1, 1)
        with pytest.raises(LookupError, match="no stream"):
            client.stream("misspelt")
        with httpx.Client(auth=("me", "sesame"), trust_env=False, timeout=100) as browser:
            page = browser.get(f"{url}/docs").raise_for_status()
            assert f"{url}/v1/streams/curl-example" in page.text
            links = re.findall(r'href="(\.[^"#]*)"', page.text)
            assert {browser.get(page.url.join(link)).status_code for link in links} == {200}
        assert httpx.get(f"{url}/v1/streams", trust_env=False).status_code == 401


@pytest.mark.parametrize(
    ("directives", "tls", "words"),
    [
        ("", True, "400 .* plain HTTP request was sent to HTTPS port"),
        ("return 409;", False, "409 is not driftcal's reply"),
        ("return 301 /moved;", False, r"301 redirects to http://127.0.0.1:\d+/moved"),
    ],
)
def test_a_wrong_set_up_costs_no_event(
    server, connect, name, location, tmp_path, directives, tls, words
):
    url = f"http://127.0.0.1:{(port := free_port())}/driftcal"
    with running_nginx(port, location):
        stream = connect(url, spool=tmp_path).stream(name)
    with running_nginx(port, directives, tls):
        stream.issue(range(5000), [0.5] * 5000)
        eventually(lambda: re.search(words, stream._worker.errors.get("events", "")))
        with pytest.raises(TimeoutError, match="5,000 events"):
            stream.flush(0.1)
        assert len(list(tmp_path.glob("*/*.batch"))) == 3
    with running_nginx(port, location):
        stream.flush(60)
    assert (server.status(name)["issued"], stream.status().dropped) == (5000, 0)
