"""Changing a running stream: settings, exclusions, erasures, and the record of them."""

import math
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from driftcal import LiveCalibrator
from driftcal.cli import main
from driftcal.serve import actions
from driftcal.serve.store.base import StoreError
from driftcal.serve.store.maps import MapArchive
from tests.serve.servers import START, as_bytes, eventually, forecasts, on_both_databases, outcomes

S = "/v1/streams/s"
SECRET = "ann@example.com"


def done(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def trail(api):
    return [(c["action"], c["reason"]) for c in done(api.http.get(f"{S}/changes"))["changes"]]


def train(api, prefix, rates, column="user", n=1500):
    """Scores of 0.2, whose true rate is each value's."""
    ids, luck = [f"{prefix}{row}" for row in range(n)], np.random.default_rng(0).random(n)
    values = [list(rates)[row % len(rates)] for row in range(n)]
    rows = list(zip(ids, values, luck.tolist(), strict=True))
    api.issue([{"id": each, "p": 0.2, "context": {column: value}} for each, value, _ in rows])
    api.resolve([{"id": each, "y": chance < rates[value]} for each, value, chance in rows])


def publish(api):
    """A change publishes the present map, even if it changes nothing."""
    return done(api.http.patch(S, json={}))["in_force"]["map"]


def kept_maps(api):
    return b"".join(zlib.decompress(content) for (content,) in api.sql("SELECT content FROM maps"))


def test_a_stream_is_created_with_watched_columns_limits_and_goals(start):
    api, goals = start(), {"review": {"alert_rate": 0.6, "confidence": 0.5}}
    settings = {"watch": ["user"], "odds_within": [0.5, 2], "goals": goals, "expect_late": True}
    api.create(**settings)
    assert api.status()["settings"].items() >= settings.items()
    assert api.http.put(S, json={"window": 100, **settings}).status_code == 200
    assert api.http.put(S, json={"window": 100}).status_code == 409
    train(api, "a", {"x": 0.9, "y": 0.5})
    api.wait(101)
    frozen = api.map(publish(api))[1]
    for user in "xy":
        assert frozen.calibrate(0.2, context={"user": user}) == pytest.approx(1 / 3)
    assert list(frozen.thresholds) == ["review"]


def test_a_new_window_holds_for_open_forecasts_and_for_the_service(api):
    api.issue(forecasts("a"))
    assert done(api.http.patch(S, json={"window": "5m"}))["settings"]["window"] == 300
    api.wait(150)
    assert api.resolve(outcomes("a"))["accepted"] == 1
    api.issue(forecasts("b", time=START))
    assert done(api.post("served", forecasts("c", q=0.5, time=START)))["recorded"] == 1


def test_an_exclusion_unlearns_garbage_at_once_until_it_is_withdrawn(api):
    train(api, "a", {"x": 0.2})
    api.wait(50)
    train(api, "b", {"x": 1})
    api.wait(101)
    spoiled = api.map(publish(api))[1].calibrate(0.2, context={"user": "x"})
    span = {"since": START + 40, "until": "2027-01-15 08:01 UTC", "reason": "a bad job"}
    made = done(api.http.post(f"{S}/exclusions", json=span))
    assert made == done(api.http.post(f"{S}/exclusions", json=span))
    assert made["exclusion"] == {**span, "id": 1, "until": START + 60, "where": {}}
    assert done(api.http.get(f"{S}/exclusions"))["exclusions"] == [made["exclusion"]]
    assert spoiled > 0.4
    assert api.map()[1].calibrate(0.2, context={"user": "x"}) == pytest.approx(0.2, abs=0.04)
    assert "warning" not in done(api.http.delete(f"{S}/exclusions/1?reason=it+was+real"))
    assert api.map()[1].calibrate(0.2, context={"user": "x"}) > 0.4
    assert api.http.delete(f"{S}/exclusions/1").status_code == 404
    assert trail(api) == [("exclude", "a bad job"), ("withdraw", "it was real")]


@pytest.mark.filterwarnings("error:exclusion 1 is withdrawn")
def test_what_is_settled_is_beyond_an_exclusion_and_its_withdrawal(api):
    done(api.http.post(f"{S}/exclusions", json={"since": START, "until": START + 1}))
    for step in range(6):
        train(api, f"{step}-", {"x": 0.2}, n=100)
        api.wait(101)
    assert done(api.http.get(f"{S}/exclusions"))["settled"] > START
    refusal = api.http.post(f"{S}/exclusions", json={"since": START})
    assert (refusal.status_code, "learned for good" in refusal.text) == (422, True)
    assert "stay unlearned" in done(api.http.delete(f"{S}/exclusions/1"))["warning"]


@on_both_databases
@pytest.mark.parametrize("has_snapshots", [False, True])
def test_changes_survive_a_crash_a_restart_and_a_move(
    api, start, new_address, monkeypatch, has_snapshots
):
    if not has_snapshots:
        monkeypatch.setattr(actions, "REFITTING", ())
    train(api, "a", {"x": 0.5, "y": 0.1})
    api.wait(10)
    api.issue(forecasts(range(50)))
    done(api.http.post(f"{S}/select", json={"ids": list(range(50)), "budget": 5}))
    done(api.http.patch(S, json={"window": 200, "rename": {"user": "who"}, "reason": "1"}))
    done(api.http.post(f"{S}/exclusions", json={"where": {"who": "x"}, "reason": "2"}))
    done(api.http.put(f"{S}/pin", json={"map": 1, "reason": "3"}))
    done(api.http.put(f"{S}/pin", json={"map": 1, "reason": "a repeat"}))
    done(api.http.delete(f"{S}/pin?reason=4"))
    done(api.http.delete(f"{S}/exclusions/1?reason=5"))
    expected = list(zip(["configure", "exclude", "pin", "unpin", "withdraw"], "12345", strict=True))
    if has_snapshots:
        eventually(lambda: not api.sql("SELECT 1 FROM calls WHERE verb = 'withdraw'"))
    crashed = start(api.back_up(new_address()), now=api.now)
    assert as_bytes(crashed.live()) == as_bytes(api.live())
    crashed.stop()
    target = new_address()
    assert main(["move", "--from", str(crashed.folder), "--to", str(target)]) == 0
    moved = start(target, now=api.now)
    assert (trail(moved), moved.status()["settings"]["window"]) == (expected, 200)


@pytest.mark.parametrize(
    ("method", "route", "body", "cause"),
    [
        ("PATCH", "", {"keep_rate": 0.5}, "keep_rate is not a known field"),
        ("PATCH", "", {"window": 5, "odds_within": [2, 1]}, "least and the most"),
        ("PATCH", "", {"window": 5, "rename": {"no": "x"}}, "rename names 'no'"),
        ("PATCH", "", {"goals": {"g": {"luck": 0.5}}}, "a goal has one of"),
        ("POST", "/exclusions", {}, "every forecast"),
        ("POST", "/exclusions", {"since": 1000 * START}, "not milliseconds"),
        ("POST", "/exclusions", {"since": START, "until": START}, "must be later"),
        ("POST", "/exclusions", {"where": {"user": "z"}}, "has no value 'z'"),
        ("POST", "/erase", {"values": {"no": "x"}}, "not a category"),
        ("POST", "/select", {"ids": ["no"], "budget": 1}, "no open forecast"),
        ("POST", "/explain", {"p": [0.5, 0.5]}, "p must be"),
        ("PUT", "/pin", {"at": START + 60}, "in the future"),
        ("PUT", "/pin?map=1", {}, "map is not a known parameter"),
        ("GET", "/threshold?precision=0.9&recall=0.9", None, "a goal has one of"),
        ("GET", "/performance", None, "threshold"),
        ("GET", "/nowcast?since=1&since=2", None, "given twice"),
    ],
)
def test_a_bad_call_is_refused_with_its_cause_and_changes_nothing(api, method, route, body, cause):
    api.issue(forecasts("a", context={"user": "x"}))
    before = as_bytes(api.live())
    reply = api.http.request(method, S + route, json=body)
    assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text
    assert as_bytes(api.live()) == before


def test_every_route_refuses_an_unknown_parameter(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    pages = {path: ["get"] for path in ("/", "/docs", "/openapi.json", "/streams/s")}
    for path, methods in (paths | pages).items():
        for method in methods:
            reply = api.http.request(method, path.format(name="s", id=1) + "?mpa=5")
            assert "mpa is not a known parameter" in reply.text, (method, path)
    assert api.http.head(f"{S}?mpa=5").status_code == 422


def test_a_change_that_the_store_refuses_is_undone(api, monkeypatch):
    def fail(_):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(api.store, "append", fail)
        assert api.http.patch(S, json={"window": 5}).status_code == 503
        assert api.http.put(f"{S}/pin", json={}).status_code == 503
    status = api.status()
    assert (status["settings"]["window"], status["in_force"]["pinned"]) == (100, False)
    assert trail(api) == []


def test_a_slow_exclusion_holds_up_no_other_stream(api, monkeypatch):
    has_begun, may_end, exclude = threading.Event(), threading.Event(), LiveCalibrator.exclude

    def slowly(*given, **named):
        has_begun.set()
        assert may_end.wait(60)
        return exclude(*given, **named)

    monkeypatch.setattr(LiveCalibrator, "exclude", slowly)
    api.create("other")
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(api.http.post, f"{S}/exclusions", json={"since": START})
        assert has_begun.wait(60)
        assert api.issue(forecasts("a"), "other") == pytest.approx([0.5])
        done(api.http.patch("/v1/streams/other", json={"window": 5}))
        assert not slow.done()
        may_end.set()
    done(slow.result())


def with_a_secret(api):
    """Returns a pinned map that holds it, under a column that has since been renamed."""
    train(api, "a", {SECRET: 0.8, "bob": 0.1})
    api.wait(101)
    old = publish(api)
    done(api.http.patch(S, json={"rename": {"user": "email"}}))
    train(api, "b", {SECRET: 0.8, "bob": 0.1}, "email")
    done(api.http.put(f"{S}/pin", json={"map": old, "reason": f"{SECRET} complained"}))
    assert SECRET.encode() in kept_maps(api)
    return old


def assert_erased(api):
    assert SECRET.encode() not in kept_maps(api)
    rows = api.sql("SELECT body FROM calls") + api.sql("SELECT content FROM pieces")
    assert not any(SECRET.encode() in content for (content,) in rows)
    for path in (f"{S}/findings?ended=true", f"{S}/changes", "/streams/s", "/metrics"):
        assert SECRET not in api.http.get(path).raise_for_status().text
    assert "has no value" in api.http.get(f'{S}/history?where={{"email": "{SECRET}"}}').text


def files_with_the_secret(api):
    files = api.folder.glob("driftcal.db*") if "://" not in str(api.folder) else ()
    return [file.name for file in files if SECRET.encode() in file.read_bytes()]


@on_both_databases
def test_an_erasure_reaches_the_log_the_maps_and_the_file(api, database):
    old = with_a_secret(api)
    bob = api.map(old)[1].calibrate(0.2, context={"user": "bob"})
    tag = api.http.get(f"{S}/maps/current").headers["ETag"]
    assert files_with_the_secret(api) or database == "postgres"
    done(api.http.post(f"{S}/erase", json={"values": {"email": SECRET}, "reason": "asked"}))
    assert files_with_the_secret(api) == []
    assert_erased(api)
    assert api.map(old)[1].calibrate(0.2, context={"user": "bob"}) == bob
    assert api.http.get(f"{S}/maps/current", headers={"If-None-Match": tag}).status_code == 200
    served = [api.issue(forecasts([u], 0.2, context={"user": u})) for u in (SECRET, "stranger")]
    assert served[0] == served[1]
    assert trail(api)[-2:] == [("pin", "(erased) complained"), ("erase", "asked")]


def test_an_erasure_that_a_crash_cuts_short_is_finished(api, start, tmp_path, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is full")

    with_a_secret(api)
    with monkeypatch.context() as patch:
        patch.setattr(MapArchive, "rewrite", fail)
        assert api.http.post(f"{S}/erase", json={"values": {"email": SECRET}}).status_code == 503
        copy = api.back_up(tmp_path / "copy")
    restarted = start(copy, now=api.now)
    eventually(lambda: not restarted.service._writer.held["s"].stream.pending_erasures)
    assert files_with_the_secret(restarted) == []
    assert_erased(restarted)


def test_a_pinned_map_that_goes_against_the_settings_is_not_served_in_silence(api):
    train(api, "a", {"x": 0.8, "y": 0.1})
    api.wait(101)
    old = publish(api)
    assert "warning" not in done(api.http.put(f"{S}/pin", json={"at": "2027-01-15 08:01:41 UTC"}))
    assert api.http.get(f"{S}/threshold?alert_rate=0.1").status_code == 409
    warning = done(api.http.patch(S, json={"watch": ["user"], "odds_within": [1, 2]}))["warning"]
    assert "'user'" in warning
    assert "odds_within" in warning
    assert "settings not in force" in api.http.get("/streams/s").text
    done(api.http.delete(f"{S}/pin"))
    assert "warning" not in done(api.http.patch(S, json={"goals": {"g": {"recall": 0.5}}}))
    assert "no threshold for the goal 'g'" in api.http.put(f"{S}/pin", json={"map": old}).text


def test_an_explanation_is_of_the_present_map_or_of_a_numbered_one(api):
    train(api, "a", {"x": 0.8, "y": 0.1})
    api.wait(101)
    score = {"p": 0.2, "context": {"user": "x"}}
    now = done(api.http.post(f"{S}/explain", json=score))
    q = now["calibrated"]
    assert api.issue([{"id": "b", **score}]) == pytest.approx([q])
    assert math.prod(now["factors"].values()) == pytest.approx(4 * q / (1 - q))
    assert (now["factors"]["user"] > 1.2, now["map"]) == (True, None)
    first = done(api.http.post(f"{S}/explain", json={**score, "map": 1}))
    assert (first["calibrated"], first["map"]) == (pytest.approx(0.2), 1)
    assert api.http.post(f"{S}/explain", json={**score, "map": 99}).status_code == 404
    api.create("m", inputs="logits")
    classes = done(api.http.post("/v1/streams/m/explain", json={"p": [0, 0]}))
    assert classes["calibrated"] == pytest.approx([0.5, 0.5])


def test_decisions_are_the_librarys(api):
    assert done(api.http.get(f"{S}/threshold?precision=0.9"))["value"] is None
    api.send_biased("a")
    api.wait(101)
    api.issue(forecasts(range(100)))
    live = api.live()
    found, cut = done(api.http.get(f"{S}/threshold?recall=0.5")), live.threshold(recall=0.5)
    assert (found["value"], found["recall"]) == (cut.value, cut.recall._asdict())
    reached = done(api.http.get(f"{S}/performance?threshold=0.4&since={START}"))
    assert reached["precision"] == live.performance(0.4, START).precision._asdict()
    draw = {"ids": list(range(100)), "budget": 10}
    chosen = live.select(**draw).tolist()
    for _ in range(2):  # A retry draws the same.
        assert done(api.http.post(f"{S}/select", json=draw))["ids"] == chosen
        assert api.status()["blocked"] == live.status().blocked


def back_test(end):
    live = LiveCalibrator(100, unreported="negative")
    live.issue(["early"], [0.3], time=end - 90)
    live.issue(["click"], [0.3], time=end)
    return as_bytes(live)


def test_going_live_keeps_open_forecasts_and_learns_nothing_from_the_gap(api, start):
    seed = back_test(START - 20)
    for status in (201, 200):
        assert api.http.put("/v1/streams/t/state", content=seed).status_code == status
    api.wait(0)
    api.stop()
    api = start()
    assert api.resolve(outcomes(["click"]), "t")["accepted"] == 1
    assert api.status("t")["skipped"] == 1


@pytest.mark.parametrize(("end", "n_open"), [(START - 500, 2), (START - 700, 0), (START + 400, 0)])
def test_a_seed_keeps_only_the_forecasts_that_may_still_be_open(api, end, n_open):
    api.http.put("/v1/streams/t/state?window=10m", content=back_test(end)).raise_for_status()
    api.issue(forecasts("a", time=START), "t")
    status = api.status("t")
    assert (status["remembered"], status["clock"]) == (n_open + 1, START)


@pytest.mark.parametrize(("options", "is_kept"), [(["--id", "id"], True), ([], False)])
def test_a_replays_made_up_ids_are_not_kept_open(api, tmp_path, options, is_kept):
    times = range(int(START) - 300, int(START))
    rows = [f"c{t},0.5,{t},{f'{t % 2},{t + 1}' if t % 5 else ','}" for t in times]
    (log := tmp_path / "log.csv").write_text("\n".join(["id,p,t,y,known", *rows]))
    flags = "--score p --outcome y --time t --outcome-time known --window 100s --save"
    assert main(["replay", str(log), *options, *flags.split(), str(tmp_path / "state")]) == 0
    reply = api.http.put("/v1/streams/t/state", content=(tmp_path / "state").read_bytes())
    assert (reply.json()["pending"] > 0) == is_kept
