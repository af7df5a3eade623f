import json
import sys

import pytest

from driftcal.cli import main
from driftcal.serve import app
from driftcal.serve.limits import MAX_BODY_BYTES, MAX_EVENTS
from tests.serve.servers import START, as_bytes, forecasts

BAD_FORECASTS = [
    ('{"id": "x", "p": NaN}', "events[1].p is nan"),
    ('{"id": "x", "p": 1e999}', "events[1].p is inf"),
    ('{"id": "x", "p": 1.5}', "events[1].p is 1.5"),
    ('{"id": "x", "p": true}', "events[1].p is True"),
    ('{"id": "x", "p": "0.5"}', "events[1].p is '0.5'"),
    ('{"id": "x", "p": null}', "events[1].p is None"),
    ('{"id": "x", "p": [0.5, 0.5]}', "multiclass"),
    ('{"id": "x", "p": 1' + "0" * 400 + "}", "events[1].p"),
    ('{"id": "x"}', "events[1].p is missing"),
    ('{"id": "x", "p": 0.5, "segmnet": 1}', "events[1].segmnet is not a known field"),
    ('{"id": "x", "p": 0.5, "segment": 1.5}', "events[1].segment"),
    ('{"id": "x", "p": 0.5, "model": "' + "m" * 257 + '"}', "events[1].model"),
    ('{"id": "x", "p": 0.5, "time": "yesterday"}', "events[1].time"),
    ('{"id": "x", "p": 0.5, "time": "9999-01-01T00:00:00Z"}', "events[1].time"),
    ('{"id": "x", "p": 0.5, "time": NaN}', "events[1].time"),
    (json.dumps({"id": "x", "p": 0.5, "time": START * 1000}), "not milliseconds"),
    (json.dumps({"id": "x", "p": 0.5, "time": START + 301}), "ahead of the server's clock"),
    (json.dumps({"id": "x", "p": 0.5, "time": START - 101}), "before the open window"),
    ('{"id": true, "p": 0.5}', "events[1].id"),
    ('{"id": "", "p": 0.5}', "events[1].id"),
    ('{"id": 1' + "0" * 400 + ', "p": 0.5}', "events[1].id"),
    ('{"id": "' + "x" * 1025 + '", "p": 0.5}', "events[1].id"),
    ("7", "events[1] is 7: it must be an object"),
]
BAD_OUTCOMES = [
    *[(f'{{"id": "x", "y": {y}}}', "events[1].y") for y in ("2", "-1", '"1"', "null", "NaN")],
    (json.dumps({"id": "x", "y": 1, "time": START * 1000}), "not milliseconds"),
    (json.dumps({"id": "x", "y": 1, "time": START - 101}), "before the open window"),
]


def test_one_bad_event_is_named_and_rejects_its_request(api):
    api.issue(forecasts("a"))
    before = as_bytes(api.live())
    for kind, good, cases in [
        ("forecasts", '{"id": "b", "p": 0.5}', BAD_FORECASTS),
        ("outcomes", '{"id": "a", "y": 1}', BAD_OUTCOMES),
    ]:
        for bad, words in cases:
            body = f'{{"events": [{good}, {bad}]}}'
            reply = api.http.post(f"/v1/streams/s/{kind}", content=body)
            assert (reply.status_code, reply.json()["event"]) == (422, 1), bad
            assert words in reply.json()["detail"]
            assert len(reply.json()["detail"]) < 300
            assert (reply.json().get("id") == "x") == bad.startswith('{"id": "x"')
    assert as_bytes(api.live()) == before
    assert api.sql("SELECT count(*) FROM calls") == [(1,)]


def test_a_body_that_is_not_events_is_refused(api):
    for body in [
        b"",
        b"[]",
        b"{}",
        b'{"events": {}}',
        b'{"events": [',
        b"\xff\xfe",
        b'{"events": [{"id": "\\ud800", "p": 0.5}]}',
        b'{"events": [{"id": ' + b"9" * 100_000 + b', "p": 0.5}]}',
        b'{"events": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b'{"events": [' + b"[" * 190 + b"]" * 190 + b"]}",
        json.dumps({"events": [{"id": n, "p": 0.5, "model": n} for n in range(5000)]}),
    ]:
        assert api.http.post("/v1/streams/s/forecasts", content=body).status_code == 422
    assert api.status()["issued"] == 0


def test_bad_settings_and_names_create_nothing(api):
    for name, settings, words in [
        ("t", {}, "window is missing"),
        ("t", {"window": "soon"}, "72h"),
        ("t", {"window": "0s"}, "window"),
        ("t", {"window": True}, "window"),
        ("t", {"window": 5, "keep_rate": 0}, "keep_rate"),
        ("t", {"window": 5, "state": "/some/path"}, "state is not a known field"),
        ("t", {"window": 5, "inputs": "logits", "unreported": "negative"}, "no negative class"),
        ("<b>", {"window": 5}, "name"),
        ("t%0A", {"window": 5}, "name"),
        ("t" * 129, {"window": 5}, "name"),
    ]:
        reply = api.http.put(f"/v1/streams/{name}", json=settings)
        assert reply.status_code == 422
        assert words in reply.json()["detail"]
    assert api.http.get("/v1/streams").json() == {"streams": ["s"]}


def test_the_limits_are_where_they_are_stated(api):
    assert len(api.issue(forecasts(range(MAX_EVENTS)))) == MAX_EVENTS
    assert api.post("forecasts", forecasts(range(MAX_EVENTS + 1))).status_code == 413
    assert api.issue(forecasts(["x" * 1024, 2**64 - 1])) == [0.5, 0.5]
    for size, status in ((MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)):
        body = b'{"events": []}'.ljust(size)
        for content in (body, iter([body])):
            assert api.http.post("/v1/streams/s/outcomes", content=content).status_code == status


def test_without_a_token_other_web_pages_and_proxies_are_refused(api):
    def status(**headers):
        return api.http.post("/v1/streams/s/outcomes", json={"events": []}, headers=headers)

    for headers in [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:9"},
        {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"},
        {"Host": "127.0.0.1.elsewhere.example"},
        {"Host": "[oops"},
        {"X-Forwarded-For": "192.0.2.1"},
        {"X-Forwarded-Proto": "https"},
        {"X-Real-IP": "192.0.2.1"},
        {"Forwarded": "for=192.0.2.1"},
        {"Via": "1.1 proxy"},
    ]:
        assert status(**headers).status_code == 403
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert status(Host=host, Origin=f"http://{host}").status_code == 200


def test_a_token_guards_everything_but_health(start):
    http = start(token="open-sesame").http
    for path in ("/", "/docs", "/openapi.json", "/metrics", "/v1/streams"):
        for wrong in ("", "Bearer", "Bearer open-sesam", "open-sesame", "Basic !", b"Bearer \xe9"):
            assert http.get(path, headers={"Authorization": wrong}).status_code == 401
        assert http.get(path, headers={"Authorization": "Bearer open-sesame"}).status_code == 200
        assert http.get(path, auth=("anyone", "open-sesame")).status_code == 200
        assert http.head(path, auth=("", "open-sesame"), headers={"Via": "x"}).status_code == 200
    assert http.get("/").headers["WWW-Authenticate"].startswith("Basic")
    assert (
        http.put("/v1/streams/s", json={"window": 5}, auth=("", "open-sesame")).status_code == 401
    )
    assert http.get("/openapi.json", auth=("", "open-sesame")).json()["security"] == [{"token": []}]
    assert http.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "elsewhere.example"])
def test_any_other_address_needs_a_token(host, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("DRIFTCAL_TOKEN", " ")
    monkeypatch.setattr(app.uvicorn, "run", lambda *_, **__: pytest.fail("it would have listened"))
    assert main(["serve", "--data", str(tmp_path / "data"), "--host", host]) == 1
    assert "DRIFTCAL_TOKEN" in capsys.readouterr().err
    assert not (tmp_path / "data").exists()


def test_the_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "driftcal.serve.app")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--data", str(tmp_path)]) == 1
    assert "driftcal[serve]" in capsys.readouterr().err
