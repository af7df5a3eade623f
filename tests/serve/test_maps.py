from datetime import datetime, timedelta, timezone

import pytest

from driftcal import FrozenMap
from driftcal.serve import publishing
from tests.serve.servers import START, eventually, forecasts, on_both_databases

pytestmark = on_both_databases


def learn(api, prefix):
    """Teach the stream, and wait for the map that knows it. Returns that map's id."""
    api.send_biased(prefix, 500)
    api.wait(101)
    expected = api.live().calibrate(0.3)

    def is_published():
        api.wait(1)
        latest = listing(api)["maps"][0]["id"]
        return api.map(latest)[1].calibrate(0.3) == pytest.approx(expected, abs=1e-6) and latest

    return eventually(is_published)


def listing(api, **query):
    return api.http.get("/v1/streams/s/maps", params=query).raise_for_status().json()


def id_at(api, time):
    reply = api.http.get(f"/v1/streams/s/map?at={time}")
    return int(reply.headers["Driftcal-Map"]) if reply.is_success else reply.status_code


def pin(api, **which):
    return api.http.put("/v1/streams/s/pin", json=which)


def test_maps_are_numbered_and_never_change(api, start):
    first = api.http.get("/v1/streams/s/maps/1").content
    assert FrozenMap.from_json(first).calibrate(0.3) == pytest.approx(0.3)
    latest = learn(api, "a")
    assert [each["id"] for each in listing(api)["maps"]] == list(range(latest, 0, -1))
    assert [each["id"] for each in listing(api, before=latest, limit=1)["maps"]] == [latest - 1]
    assert api.status()["in_force"]["map"] == api.map()[0] == latest
    api.wait(100)
    api.stop()
    api = start(now=api.now)
    assert api.http.get("/v1/streams/s/maps/1").content == first
    assert api.http.get("/v1/streams/s/maps/99").status_code == 404
    assert "no stream" in api.http.get("/v1/streams/t/maps/1").text
    assert learn(api, "b") > latest


@pytest.mark.parametrize("mishap", ["restore", "deletion"])
def test_an_id_is_never_given_to_another_map(api, start, new_address, mishap):
    def all_maps(server):
        return {each["id"]: each["digest"] for each in listing(server)["maps"]}

    backup = api.back_up(new_address())
    lost = learn(api, "a")
    logged = all_maps(api)
    if mishap == "restore":
        api = start(backup, now=api.now)
    else:
        api.http.delete("/v1/streams/s").raise_for_status()
        api.create()
    assert learn(api, "b") > lost
    assert {n: digest for n, digest in all_maps(api).items() if n in logged} == {1: logged[1]}
    assert api.http.get(f"/v1/streams/s/maps/{lost}").status_code == 404


def test_a_name_that_starts_from_another_map_has_no_map_1(api):
    api.http.delete("/v1/streams/s").raise_for_status()
    api.create(keep_rate=0.1)
    assert api.map()[0] == 1000 * START
    assert api.http.get("/v1/streams/s/maps/1").status_code == 404


def test_the_map_in_force_at_a_time(api):
    latest = learn(api, "a")
    since = listing(api)["in_force"]["since"]
    text = datetime.fromtimestamp(since, timezone(timedelta(hours=2))).isoformat()
    assert [id_at(api, time) for time in (START, since - 0.001, since, text)] == [
        *(1, latest - 1, latest, latest)
    ]
    wrong = (START - 1, START * 1000, "nan", "yesterday", f"{START}&model=v1")
    assert [id_at(api, time) for time in wrong] == [404, 422, 422, 422, 422]


def test_a_pin_holds_through_learning_and_restarts_until_it_is_lifted(api, start):
    good = learn(api, "a")
    assert pin(api).json() == {"map": good, "since": api.now, "pinned": True}
    latest = learn(api, "b")
    assert api.map()[0] == good < latest

    rolled_back = api.now
    assert pin(api, at=START).json()["map"] == pin(api, map=1).json()["map"] == 1
    api.stop()
    api = start(now=api.now + 1)
    reply = api.post("forecasts", forecasts("x", 0.3)).json()
    assert reply == {"calibrated": [pytest.approx(0.3)], "maps": [1]}
    plain = FrozenMap.from_json(api.http.get("/v1/streams/s/map?segment=a").content)
    assert plain.calibrate(0.3) == pytest.approx(0.3)
    assert (pin(api, map=99).status_code, pin(api, map=1, at=START).status_code) == (404, 422)

    lifted = api.http.delete("/v1/streams/s/pin").json()
    assert (lifted["map"] >= latest, lifted["pinned"]) == (True, False)
    assert (id_at(api, rolled_back - 1), id_at(api, rolled_back)) == (good, 1)
    again, new = api.issue(forecasts("xy", 0.3))
    assert (again, new < 0.25) == (reply["calibrated"][0], True)


def test_a_forecast_is_reproduced_exactly_from_its_map(api):
    learn(api, "a")
    request = {"with_map": True, "events": forecasts("x", 0.3)}
    reply = api.http.post("/v1/streams/s/forecasts", json=request).json()
    learn(api, "b")
    assert [api.map(*reply["maps"])[1].calibrate(0.3)] == reply["calibrated"] != [0.3]


def test_what_was_served_is_what_is_remembered(api, start, tmp_path):
    events = forecasts("ab", 0.3, q=0.125) + forecasts("c", q=0.5, time=START - 101)
    assert api.post("served", events).json() == {"recorded": 2, "expired": 1}
    for server in (api, start(api.back_up(tmp_path / "copy"))):
        assert server.issue(forecasts("abc", 0.3)) == pytest.approx([0.125, 0.125, 0.3])


def test_old_maps_are_forgotten_unless_they_were_in_force(start, monkeypatch):
    monkeypatch.setattr(publishing, "_MAPS_BETWEEN_PRUNING", 1)
    api = start(keep_maps=150 / 86_400)
    api.create()
    pin(api, map=(pinned := learn(api, "a")))
    unused = learn(api, "b")
    latest = [learn(api, prefix) for prefix in "cd"][-1]
    eventually(lambda: unused not in [each["id"] for each in listing(api)["maps"]])
    assert {pinned, latest} <= {each["id"] for each in listing(api)["maps"]} - {1}
    assert (id_at(api, START), id_at(api, api.now - 140)) == (404, pinned)
    assert "no longer kept" in api.http.get("/v1/streams/s/maps/1").text


def test_a_large_map_is_replaced_less_often(start, monkeypatch):
    monkeypatch.setattr(publishing, "_LARGE_MAP_BYTES", 1)
    api = start()
    api.create()
    size = len(api.http.get("/v1/streams/s/maps/1").content)
    api.send_biased("a", 500)
    for _ in range(4):
        api.wait(min(size / 5, 150))
    assert api.map()[0] == 1
    eventually(lambda: api.wait(150) or api.map()[0] > 1)


def test_a_poll_costs_nothing_until_the_map_changes(api):
    def poll():
        return api.http.get("/v1/streams/s/maps/current", headers={"If-None-Match": tag})

    tag = api.http.get("/v1/streams/s/maps/current").headers["ETag"]
    assert (poll().status_code, poll().headers["Driftcal-Map"]) == (304, "1")
    learn(api, "a")
    assert poll().status_code == 200


def test_an_unknown_version_is_said_to_be_so(api):
    api.send_biased("a", 100, model="v1")
    known, unknown = (api.http.get(f"/v1/streams/s/map?model={m}") for m in ("v1", "n%C3%B6%0D%0A"))
    assert "Driftcal-Warning" not in known.headers
    assert r'model version "n\u00f6\r\n" is unknown' in unknown.headers["Driftcal-Warning"]
