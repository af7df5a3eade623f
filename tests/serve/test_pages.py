import pytest

from tests.browser import DESKTOP, PHONE, broken_images, scrolls_sideways
from tests.serve.servers import eventually, forecasts, outcomes

HOSTILE = "<script>alert(1)</script>$x$ " + "w" * 200


def test_a_page_says_how_the_stream_stands_and_keeps_names_as_text(api):
    assert "Nothing has been scored yet" in api.http.get("/streams/s").text
    api.send_biased("a", segment=HOSTILE, model=HOSTILE)
    api.wait(101)
    page = api.http.get("/streams/s").text
    assert "Alarm: the calibrated forecasts are too high" in page
    assert page.count("&lt;script&gt;") == 2
    assert "<script" not in page
    assert "too high" in api.http.get("/").text
    assert api.http.get("/streams/none").status_code == 404


@pytest.mark.parametrize(("inputs", "p"), [("binary", 0), ("logits", [9, 0, 0])])
def test_a_page_copes_with_one_wrong_forecast(api, inputs, p):
    api.create("t", inputs=inputs)
    api.issue(forecasts("a", p, segment="x"), "t")
    api.resolve(outcomes("a"), "t")
    api.wait(101)
    assert api.http.get("/streams/t").text.count("<img") == 2


def test_the_docs_page_has_every_route_and_needs_no_network(api):
    page = api.http.get("/docs").text
    for path, operations in api.http.get("/openapi.json").json()["paths"].items():
        assert all(f"{method.upper()} {path}<" in page for method in operations)
    assert "://" not in page


@pytest.mark.system
def test_a_person_with_the_token_reads_the_pages(launch, chromium_page):
    server, page = launch(token="open-sesame"), chromium_page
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
        assert (page.locator("img").count(), broken_images(page)) == (2, [])
        assert not scrolls_sideways(page)
        page.get_by_role("link", name="Routes").click()
        assert "/forecasts" in page.inner_text("#post_forecasts")
        assert not scrolls_sideways(page)
