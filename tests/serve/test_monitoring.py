"""What an on-call engineer is shown of streams with known faults."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from driftcal.cli import main
from driftcal.serve import clock, service
from driftcal.serve.pages import stream_page
from tests.serve.servers import InProcess

ROOT = Path(__file__).parents[2]
ODD = 'k"<b>\\'
STEPS, ROWS = 30, 200
STREAMS = ("calm", "classes", "no-forecasts", "no-outcomes", "positives", "segment")


def traffic(name, step, rng):
    """One step's forecasts and outcomes."""
    p, luck, is_late = rng.uniform(0.1, 0.3, ROWS), rng.random(ROWS), step >= STEPS // 2
    events = [{"id": f"{step}-{row}", "p": p[row]} for row in range(ROWS)]
    y = luck < p
    if name == "segment":
        y[:8] = luck[:8] < 0.8
        for row, event in enumerate(events):
            event |= {"segment": ODD if row < 8 else f"s{row % 24}", "model": f"v{1 + (step > 3)}"}
    if name == "classes":
        y = np.searchsorted([0.5, 0.6] if is_late else [0.5, 0.8], luck)
        events = [event | {"p": [0.5, 0.3, 0.2]} for event in events]
    outcomes = [{"id": event["id"], "y": int(each)} for event, each in zip(events, y, strict=True)]
    if name == "positives":
        outcomes = [each for each in outcomes if each["y"]]
    if is_late and name.startswith("no-"):
        return events * (name == "no-outcomes"), []
    return events, outcomes


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service, "_HEARTBEAT", 0.005)
        patch.setattr(clock, "MAX_PAUSE_SECONDS", 200)
        api, rng = InProcess(tmp_path_factory.mktemp("fleet")), np.random.default_rng(0)
        for name in STREAMS:
            api.create(name, inputs="probabilities" if name == "classes" else "binary")
        for step in range(STEPS):
            api.wait(12)
            for name in STREAMS:
                events, outcomes = traffic(name, step, rng)
                api.issue(events, name)
                api.resolve(outcomes, name)
        yield api
        api.stop()


def section(page, name):
    return re.search(rf'<section id="{name}".*?</section>', page, re.DOTALL)[0]


def test_streams_are_ranked_by_need(fleet):
    page = fleet.http.get("/").text
    ranked = re.findall(r'href="./streams/([\w-]+)"', page)
    assert (ranked[:3], ranked[-1]) == (["no-forecasts", "no-outcomes", "positives"], "calm")
    assert "5 of 6 need attention" in page


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("calm", "Nothing is found to be wrong"),
        ("classes", "too low for class 2"),
        ("no-forecasts", "No forecast was asked for"),
        ("no-outcomes", "No outcome was reported"),
        ("positives", "configure unreported="),
    ],
)
def test_a_page_opens_with_what_is_wrong(fleet, name, said):
    verdict = section(fleet.http.get(f"/streams/{name}").text, "verdict")
    assert said in verdict
    assert ("too low" in verdict) == (name == "classes")


def test_a_small_wrong_segment_is_first_and_has_a_history(fleet):
    page = fleet.http.get("/streams/segment").text
    assert "<b>" not in page
    link = re.search(r'href="(\?[^#]*)#', section(page, "segments"))[1]
    history = section(fleet.http.get(f"/streams/segment{link}").text, "history")
    assert "History: segment k&#34;&lt;b&gt;" in history
    assert 70 < float(re.search(r"Last hour</dt><dd>([\d.]+)%", history)[1]) < 90
    assert re.findall(r">(v\d)</a>", section(page, "models")) == ["v2", "v1"]
    assert "has no value" in fleet.http.get("/streams/segment?segment=none").text


def test_the_page_of_a_large_stream_asks_for_less(fleet, monkeypatch):
    monkeypatch.setattr(stream_page, "_LARGE", 10)
    page = fleet.http.get("/streams/segment").text
    assert 'data-reload="120"' in page
    assert (re.findall(r"Last \w+", page), "Mean raw" in page) == (["Last day"], False)


def test_metrics_give_the_same_findings_and_all_that_rules_and_docs_name(fleet):
    families = text_string_to_metric_families(fleet.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    for name in STREAMS:
        found = fleet.http.get(f"/v1/streams/{name}/findings").json()["findings"]
        own = [each for each in samples if each.labels.get("stream") == name]
        assert sum(each.value for each in own if each.name == "driftcal_findings") == len(found)
        kinds = [each.labels["kind"] for each in own if each.name == "driftcal_finding_ratio"]
        assert sorted(kinds) == sorted(each["kind"] for each in found)
    assert any(ODD in each.labels.get("where", "") for each in samples)
    text = "".join((ROOT / each).read_text() for each in ("deploy/alerts.yml", "docs/findings.md"))
    names = {each.name.removesuffix("_bucket") for each in samples}
    assert set(re.findall(r"driftcal_\w+", text)) <= names


def test_inspect_opens_with_the_findings_and_labels_its_map(fleet, tmp_path, capsys):
    (tmp_path / "state").write_bytes(fleet.http.get("/v1/streams/segment/state").content)
    assert main(["inspect", str(tmp_path / "state")]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Findings")
    assert ODD in printed.splitlines()[1]
    assert re.search(r"map_of_model +v2", printed)


@pytest.mark.system
def test_promtool_accepts_the_metrics_and_the_rules(fleet):
    metrics = fleet.http.get("/metrics").text
    for arguments in ("check metrics", "test rules tests/serve/alerts_test.yml"):
        command = ["promtool", *arguments.split()]
        ran = subprocess.run(command, input=metrics, cwd=ROOT, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
