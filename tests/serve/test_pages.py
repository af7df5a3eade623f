import html
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from driftcal.serve.pages import rendering
from tests.browser import DESKTOP, PHONE, broken_images, scrolls_sideways
from tests.serve.servers import Process, eventually, forecasts, outcomes

HOSTILE = "<script>alert(1)</script>$x$ " + "w" * 200
BROWSER = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A real process that needs a token."""
    server = Process(tmp_path_factory.mktemp("pages") / "data", token="open-sesame")
    yield server
    server.stop()


def test_a_page_waits_for_outcomes_and_keeps_names_as_text(api):
    assert "Nothing has been scored yet" in api.http.get("/streams/s").text
    api.send_biased("a", segment=HOSTILE, model=HOSTILE)
    api.wait(101)
    page = api.http.get("/streams/s").text
    assert page.count("&lt;script&gt;") == 2
    assert "<script>alert" not in page
    assert api.http.get("/streams/none").status_code == 404


@pytest.mark.parametrize(("inputs", "p"), [("binary", 0), ("logits", [9, 0, 0])])
def test_a_page_copes_with_one_wrong_forecast(api, inputs, p):
    api.create("t", inputs=inputs)
    api.issue(forecasts("a", p, segment="x"), "t")
    api.resolve(outcomes("a"), "t")
    api.wait(101)
    assert api.http.get("/streams/t").text.count("<img") == 4


def test_the_docs_page_has_every_route_and_needs_no_network(api):
    page = api.http.get("/docs").text
    for path, operations in api.http.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path}<" in page for method in operations)
    assert not re.search(r'(src|href)="(/|http)', page)


@pytest.mark.system
def test_a_person_with_the_token_reads_the_pages(server, chromium_page):
    page = chromium_page
    server.create("fraud", window=0.5)
    server.send_biased("a", name="fraud", segment=HOSTILE)
    eventually(lambda: server.status("fraud")["scores"])
    for viewport in (DESKTOP, PHONE):
        page.set_viewport_size(viewport)
        page.goto(server.url.replace("//", "//me:open-sesame@"))
        assert not scrolls_sideways(page)
        page.get_by_role("link", name="fraud").click()
        page.wait_for_load_state()
        assert HOSTILE[:40] in page.inner_text("#segments")
        assert (page.locator("img").count(), broken_images(page)) == (4, [])
        assert not scrolls_sideways(page)
        page.get_by_role("link", name="Routes").click()
        assert "/forecasts" in page.inner_text("#post_forecasts")
        assert not scrolls_sideways(page)


@pytest.mark.parametrize(
    ("path", "status", "home"),
    [("/streams/none", 404, "../"), ("/a/b/c", 404, "../../"), ("/streams/a b", 422, "../")],
)
def test_an_error_is_a_page_for_a_browser_and_json_for_a_program(api, path, status, home):
    page = api.http.get(path, headers=BROWSER)
    assert (page.status_code, page.headers["content-type"][:9]) == (status, "text/html")
    assert f'<a href="{home}">See all streams' in page.text
    for headers in ({}, {"Accept": "text/html, */*; q=.2", "User-Agent": "Java/17"}):
        assert "detail" in api.http.get(path, headers=headers).json()


def test_a_browser_without_the_token_is_told_how_to_give_it(start):
    reply = start(token="open-sesame").http.get("/", headers=BROWSER)
    assert (reply.status_code, reply.headers["www-authenticate"][:5]) == (401, "Basic")
    assert "the token as the password" in reply.text
    assert "open-sesame" not in reply.text


@pytest.mark.system
def test_a_wrong_password_shows_the_advice_in_a_browser(server, chromium_page):
    wrong = {"username": "me", "password": "wrong"}
    page = chromium_page.context.browser.new_page(http_credentials=wrong)
    assert page.goto(server.url).status == 401
    assert page.get_by_text("the token as the password").is_visible()


def commands_in(page):
    return [html.unescape(each) for each in re.findall(r"<pre[^>]*>(.*?)</pre>", page, re.DOTALL)]


def test_commands_name_the_address_that_a_proxy_reports_and_quote_it(start):
    http = start(token="t").http
    headers = {"Authorization": "Bearer t", "X-Forwarded-Proto": "https"}
    headers |= {"X-Forwarded-Host": "ml.example, inner", "X-Forwarded-Prefix": "/a b/"}
    for path in ("/", "/docs"):
        first = commands_in(http.get(path, headers=headers).text)[0]
        assert first.startswith("curl -X PUT 'https://ml.example/a b/v1/streams/curl-example'")


@pytest.mark.system
def test_every_command_in_the_docs_page_can_be_pasted_in_order(server, tmp_path):
    replies = []
    environment = {"PATH": os.environ["PATH"], "DRIFTCAL_TOKEN": "open-sesame"}
    for command in commands_in(server.http.get("/docs").text):
        ran = subprocess.run(
            f"{command} -sS --fail-with-body",
            shell=True,
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, (command, ran.stdout, ran.stderr)
        replies.append(ran.stdout)
    assert float(re.search(r"\[(.*?)\]", replies[1])[1]) == pytest.approx(0.3)


@pytest.fixture
def proxy(api):
    """Serves the service under /tools/cal, and says nothing of that. It can be made to fail."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.fault == "hang up":
                return
            status, body = 502, b"<main>Bad gateway</main>"
            if not server.fault and self.path.startswith("/tools/cal/"):
                path = self.path.removeprefix("/tools/cal")
                reply = api.http.get(path, headers={"Accept": self.headers["Accept"]})
                status, body = reply.status_code, reply.content
            self.send_response(status)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.url = None, f"http://127.0.0.1:{server.server_port}/tools/cal"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.system
def test_links_and_commands_work_behind_a_path_prefix(proxy, chromium_page):
    page = chromium_page
    page.goto(f"{proxy.url}/")
    for link, path in (("s", "/streams/s"), ("Streams", "/"), ("Routes", "/docs")):
        page.get_by_role("link", name=link, exact=True).click()
        page.wait_for_url(proxy.url + path)
    assert f" {proxy.url}/v1/streams/curl-example " in page.inner_text("#put_stream pre")


@pytest.mark.system
@pytest.mark.parametrize("fault", ["hang up", "bad gateway"])
def test_a_page_says_it_is_stale_in_an_outage_and_recovers(
    api, proxy, chromium_page, monkeypatch, fault
):
    monkeypatch.setitem(rendering._GLOBALS, "reload_seconds", 0.5)
    page = chromium_page.context.browser.new_page()  # On which failed requests are no fault.
    page.goto(f"{proxy.url}/")
    proxy.fault = fault
    page.locator("#stale").wait_for()
    assert page.get_by_role("link", name="s", exact=True).is_visible()
    api.create("newer")
    proxy.fault = None
    page.get_by_role("link", name="newer").wait_for()
    assert page.locator("#stale").is_hidden()


@pytest.mark.system  # It needs a shell.
def test_the_commands_of_a_finding_fix_it_and_can_be_undone(start, tmp_path):
    api, name = start(token="t"), "it's $(touch hit) `touch hit` <b>\\\"é"
    api.http.headers["Authorization"] = "Bearer t"
    api.create()
    for step in range(12):
        for value in (name, "plain"):
            ids = [f"{step}{value}{row}" for row in range(200)]
            api.issue(forecasts(ids, 0.25, segment=value))
            is_spoiled = step >= 8 and value == name
            api.resolve([{"id": each, "y": is_spoiled or i % 4 == 0} for i, each in enumerate(ids)])
        api.wait(20)

    def paste(word):
        """A shell reads the command, and a stand-in for curl hands back its arguments."""
        command = next(c for c in commands_in(api.http.get("/streams/s").text) if word in c)
        script = f'DRIFTCAL_TOKEN=t; curl() {{ printf "%s\\n" "$@"; }}; {command}'
        printed = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True)
        _, method, url, _, header, *body = printed.splitlines()
        assert header == "Authorization: Bearer t"
        return api.http.request(method, url, content=body and body[1]).raise_for_status().json()

    def forecast():
        return api.map()[1].calibrate(0.25, segment=name)

    assert api.http.patch("/v1/streams/s", json={}).is_success  # It publishes the present map.
    assert forecast() > 0.5
    assert paste("-X PUT")["pinned"]
    assert forecast() == pytest.approx(0.25, abs=0.05)
    assert paste("-X POST")["exclusion"]["where"] == {"segment": name}
    assert not paste("-X DELETE")["pinned"]
    assert forecast() == pytest.approx(0.25, abs=0.05)
    paste("exclusions/1")
    assert forecast() > 0.5
    page = api.http.get("/streams/s").text
    for said in ("Pinned map", "Made exclusion 1", "Unpinned", "Withdrew exclusion 1", "Map "):
        assert said in page
    assert ("<b>" in page, (tmp_path / "hit").exists()) == (False, False)
