import base64
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

import driftcal
from driftcal.report import write_report
from tests.browser import DESKTOP, PHONE, broken_images, scrolls_sideways
from tests.metrics import samples
from tests.report.logs import AWKWARD_NAMES, awkward, corrected, result_of, segments_of


@pytest.fixture
def page_of(tmp_path):
    def write(result, name="report.html"):
        write_report(result, tmp_path / name)
        return (tmp_path / name).read_text(encoding="utf-8")

    return write


def words_in_plots(page):
    plots = [base64.b64decode(data) for data in re.findall(r'svg\+xml;base64,([^"]+)', page)]
    return {text for plot in plots for text in ElementTree.fromstring(plot).itertext()}


def multiclass_replay():
    y, p = samples.multiclass(sharpening=2)
    return driftcal.replay(np.log(p), y, driftcal.OnlineTemperatureScaling())


def test_the_page_of_a_replay_has_its_parts_in_order(page_of):
    y, p = samples.binary(intercept=1.0)
    result = driftcal.replay(
        p, y, driftcal.OnlinePlattScaling(), batch_size=50, cost_fp=1, cost_fn=3
    )
    page = page_of(result)
    parts = ["verdict", "plots", "findings", "decisions", "methods", "next", "settings"]
    assert f"changes {result.decisions.changed:,.0f} decisions" in page
    assert re.findall(r'<section id="(\w+)"', page) == parts
    assert "Calibration cut log loss by" in page
    assert re.search(
        r'class="verdict bad">\s*<p class="headline">The model is not calibrated', page
    )
    assert re.search(r"more than expected, or [\d,]+ at the cost of a false negative", page)
    assert not re.search(r"\bnats?\b|\de\+\d", re.sub(r'base64,[^"]+', "", page))
    assert f"{driftcal.log_loss(y, p):.4f}" in page
    assert "<dt>batch size</dt><dd>50</dd>" in page


def test_a_multiclass_page_ranks_the_classes(page_of):
    page = page_of(multiclass_replay())
    assert "overconfident" in page
    assert {"0", "3"} <= words_in_plots(page)
    assert "<h2>By <bdi>class</bdi></h2>" in page


def test_its_size_does_not_grow_with_the_rows(page_of):
    small, large = (len(page_of(corrected(rows))) for rows in (10_000, 1_000_000))
    assert large < 1.1 * small < 250_000


def test_users_text_stays_text_and_nothing_is_fetched(page_of):
    page = page_of(awkward())
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in page
    assert {"$x$", r"$\frac{$", "_hidden", "{{ 7 * 7 }}"} <= words_in_plots(page)
    assert set(re.findall(r'(?:src|href)="(#?\w*)', page)) == {"data", "#next"}


@pytest.mark.filterwarnings("error", "ignore::driftcal.PairingWarning")
@pytest.mark.parametrize(
    ("y", "p", "columns"),
    [
        ([], [], {}),
        ([1], [0.5], {"times": np.array(["2024-01-01"], "M8[D]")}),
        (
            np.zeros(300),
            np.zeros(300),
            {"columns": segments_of([""] * 300) | {"x": np.full(300, np.nan)}},
        ),
        (np.ones(300), np.zeros(300), {"times": np.arange(300) * 1e12}),
        (np.full(300, 0.5), np.ones(300), {"weights": np.arange(300) > 250}),
        (np.arange(300) % 2, np.full(300, 1e-300), {"weights": np.full(300, 1e-9)}),
        (np.arange(300) % 2, np.full(300, 0.3), {"weights": np.full(300, 1e15)}),
    ],
    ids=["empty", "one row", "all 0", "all wrong", "ties", "tiny", "heavy"],
)
def test_degenerate_logs_get_a_clean_page(page_of, y, p, columns):
    page = page_of(result_of(y, p, p, **columns))
    assert 'id="verdict"' in page
    assert not re.search(r"\b(nan|inf)\b|∞ to ∞", re.sub(r'base64,[^"]+', "", page))


def test_the_page_depends_on_neither_threads_nor_matplotlibs_settings(page_of):
    result = corrected(1000)
    expected = page_of(result)
    with (
        matplotlib.rc_context({"text.usetex": True, "font.size": 30}),
        ThreadPoolExecutor() as pool,
    ):
        assert set(pool.map(page_of, [result] * 2, ["a.html", "b.html"])) == {expected}
        assert matplotlib.rcParams["font.size"] == 30


def test_the_verdict_needs_no_matplotlib_and_the_page_no_pyplot(tmp_path):
    program = """if True:
        import sys
        import driftcal.report.verdict
        from tests.report.logs import corrected
        assert "matplotlib" not in sys.modules
        driftcal.report.write_report(corrected(500), sys.argv[1])
        assert "matplotlib.pyplot" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "page.html"]).returncode == 0


@pytest.mark.system
@pytest.mark.parametrize("log", [awkward, multiclass_replay, lambda: corrected(200_000, -7.0)])
def test_it_fits_a_desktop_and_a_phone_without_a_network(chromium_page, tmp_path, log):
    write_report(log(), tmp_path / "report.html")
    url, requests = (tmp_path / "report.html").as_uri(), []
    chromium_page.on("request", lambda request: requests.append(request.url))
    chromium_page.goto(url)
    for viewport in (DESKTOP, PHONE):
        chromium_page.set_viewport_size(viewport)
        headline = chromium_page.locator(".headline").bounding_box()
        assert headline["y"] + headline["height"] < viewport["height"] / 2
        assert not scrolls_sideways(chromium_page)
        for table in chromium_page.locator(".table").all():
            assert table.evaluate("table => table.scrollWidth <= table.clientWidth")
    assert not broken_images(chromium_page)
    assert [request for request in requests if not request.startswith("data:")] == [url]


@pytest.mark.system
def test_a_browser_shows_users_text_as_written(chromium_page, tmp_path):
    write_report(awkward(), tmp_path / "report.html")
    chromium_page.goto((tmp_path / "report.html").as_uri())
    names = chromium_page.locator("#segments tbody th").all_inner_texts()
    assert set(AWKWARD_NAMES[:6]) <= set(names)
    assert chromium_page.title().endswith(AWKWARD_NAMES[0])
    assert chromium_page.locator("script").count() == 0
