import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from driftcal.client import Client
from tests.serve.servers import eventually, forecasts


def test_it_follows_the_map_and_the_server_remembers_what_it_served(server, connect):
    server.create(name := "follows", window=200)  # It learns at each 128th of a window.
    stream, random = connect().stream(name), np.random.default_rng(0)
    p = random.uniform(0.05, 0.9, 3000)
    assert stream.issue(np.arange(3000), p) == pytest.approx(p)
    stream.resolve(np.arange(3000), random.random(3000) < p / 2)
    eventually(lambda: stream.calibrate(0.4) < 0.27)

    q, map_id = stream.issue("a", 0.4, with_map=True)
    assert q == server.map(map_id, name)[1].calibrate(0.4) == pytest.approx(0.2, abs=0.07)
    assert stream.calibrate(0.4) == pytest.approx(q, abs=0.01)
    server.http.put(f"/v1/streams/{name}/pin", json={"map": 1}).raise_for_status()
    eventually(lambda: stream.status().map_id == 1)
    assert stream.issue("b", 0.4) == pytest.approx(0.4)
    server.http.delete(f"/v1/streams/{name}/pin")
    stream.flush()
    assert server.issue(forecasts("ab"), name) == [q, pytest.approx(0.4)]
    assert (stream.status().buffered, stream.status().dropped) == (0, 0)


def test_a_multiclass_stream(server, connect):
    server.create("topics", inputs="logits")
    with connect() as client:
        stream = client.stream("topics")
        assert stream.issue("a", [np.log(8), 0, 0]) == pytest.approx([0.8, 0.1, 0.1])
        assert stream.issue([1, 2], np.zeros((2, 3))).shape == (2, 3)
        stream.resolve(["a", 1], [2, 0])
    assert (server.status("topics")["issued"], server.status("topics")["resolved"]) == (3, 2)


def test_a_class_that_is_ruled_out_reaches_the_server(server, connect):
    server.create("masked", inputs="logits")
    p = np.tile([0, -np.inf, 1], (500, 1))
    with connect() as client:
        stream = client.stream("masked")
        assert not stream.issue(range(500), p)[:, 1].any()
        stream.resolve(range(500), np.arange(500) % 2 * 2)
    live = server.live("masked")
    live.advance(live.status().clock + 101)
    assert live.calibrate(p[0]) == pytest.approx([0.5, 0, 0.5], abs=0.1)
    assert live.status().scores["raw"]["log_loss"] == pytest.approx(np.log(1 + np.e) - 0.5)


def test_arguments_come_in_any_usual_container(server, proxy, connect, name):
    stream, moment = connect().stream(name), datetime.now(UTC).replace(microsecond=0)
    naive = moment.replace(tzinfo=None)
    stream.issue(np.int64(1), np.float32(0.5), time=naive, segment=np.str_("x"))
    stream.issue(
        [2, "2"], [0.5, 0.5], time=np.array([naive] * 2, "datetime64[ns]"), model=[7, None]
    )
    stream.issue(
        pd.Series(["p"]), pd.Series([0.5]), time=pd.Series([moment]), segment=pd.Series([None])
    )
    stream.issue(pl.Series(["q"]), pl.Series([0.5]), time=pl.Series([moment]))
    stream.issue([], [])
    stream.resolve([1, "2"], [True, 0.5], time=moment + timedelta(0))
    stream.flush()
    times = {event["time"] for _, body in proxy.posts for event in body["events"]}
    assert times == {moment.timestamp()}
    assert (server.status(name)["issued"], server.status(name)["resolved"]) == (5, 2)


def test_a_bad_call_raises_and_queues_nothing(connect, name):
    stream = connect().stream(name)
    for call, words in [
        (lambda: stream.issue("a", 1.5), "1.5"),
        (lambda: stream.issue("a", float("nan")), "nan"),
        (lambda: stream.issue("", 0.5), "id has 0 characters"),
        (lambda: stream.issue(1.5, 0.5), "string or a 64-bit integer"),
        (lambda: stream.issue(True, 0.5), "string or a 64-bit integer"),
        (lambda: stream.issue(["a", "b"], [0.5]), "1 values for 2 ids"),
        (lambda: stream.issue("a", 0.5, time=1.8e12), "milliseconds"),
        (lambda: stream.issue(["a"], [0.5], time=[pd.NaT]), r"time\[0\]"),
        (lambda: stream.issue("a", 0.5, model="m" * 257), "model"),
        (lambda: stream.resolve("a", 2), "y"),
        (lambda: stream.decide("a", observed=None), "observed"),
        (lambda: stream.flush("3s"), "timeout"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert stream.status().buffered == 0


def test_a_wrong_set_up_is_named(connect, name):
    with pytest.raises(LookupError, match="no stream 'none'"):
        connect().stream("none")
    with pytest.raises(PermissionError, match="401"):
        connect(token="wrong").stream(name)
    with pytest.raises(ValueError, match="not a stream's name"):
        connect().stream("../x")
    for urls in (
        "localhost:8000",
        [],
        "http://me:secret@127.0.0.1",
        "http://me:secret/x@127.0.0.1",
        "me:secret@x",
    ):
        with pytest.raises(ValueError, match="address") as caught:
            Client(urls)
        assert "secret" not in str(caught.value)
    with connect() as client:
        stream = client.stream(name)
    with pytest.raises(RuntimeError, match="closed"):
        stream.issue("a", 0.5)


def test_it_needs_no_compiler_and_no_server_code_and_flushes_at_exit(server, name):
    program = f"""
import sys
from driftcal.client import Client

stream = Client({server.url!r}, token="sesame").stream({name!r})
stream.issue("a", 0.3), stream.issue(["b", "c"], [0.1, 0.2]), stream.resolve("a", 1)
print({{"numba", "fastapi", "driftcal.live", "driftcal.serve"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert (server.status(name)["issued"], server.status(name)["resolved"]) == (3, 1)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_context_is_learned_as_it_was_served(server, connect, name, frame):
    stream, random, rows = connect().stream(name), np.random.default_rng(0), 4000
    country = random.choice(["FR", "DE"], rows)
    amount = np.where(random.random(rows) < 0.1, np.nan, random.integers(99, size=rows))
    for step, ids in enumerate(np.split(np.arange(rows), 8)):
        when = {"time": time.time() + 240 * (step - 8)}
        context = frame({"country": country[ids], "amount": amount[ids], "new": ids % 2 == 0})
        stream.issue(ids, np.full(ids.size, 0.3), context=context, model="v1", **when)
        stream.resolve(
            ids, random.random(ids.size) < np.where(country[ids] == "FR", 0.7, 0.3), **when
        )
        stream.flush()
    french, german = {"country": "FR", "amount": 12}, {"country": "DE", "amount": None}
    eventually(
        lambda: stream.calibrate(0.3, context=french) > stream.calibrate(0.3, context=german) + 0.2
    )
    q, map_id = stream.issue("a", 0.3, context=french, with_map=True)
    frozen = server.map(map_id, name)[1]
    assert frozen.calibrate(0.3, context=french) == q
    assert frozen.columns == {"country": "category", "amount": "number", "new": "category"}


def test_decisions_revisions_windows_and_shadows_arrive(server, connect, name):
    with connect() as client:
        stream = client.stream(name)
        stream.issue(["a", "b"], [0.5, 0.5], model="v1", window=[timedelta(seconds=600), None])
        stream.issue("a", 0.4, model="v2", sampling_weight=10, context={"odd": "\ud800"})
        stream.decide(["a", "b"], observed=[True, False], propensity=0.1)
        stream.resolve("a", 1)
        stream.resolve("a", 0, revise=True)
    status = server.status(name)
    assert [status[count] for count in ("issued", "shadowed", "revised", "blocked")] == [3, 1, 1, 1]
    assert server.live(name).next_close == pytest.approx(status["clock"] + 600, abs=60)
    assert stream.status().dropped == 0


def test_a_fraction_in_a_column_that_began_as_integers_is_served(server, connect, name, caplog):
    stream = connect().stream(name)
    stream.issue("a", 0.5, context={"amount": 12})
    eventually(lambda: stream._worker.map.frozen.columns == {"amount": "category"})
    assert stream.issue("b", 0.5, context={"amount": 12.5}) == pytest.approx(0.5, abs=0.01)
    frame = pd.DataFrame({"amount": [3.0, 0.25]})
    assert stream.issue(["c", "d"], [0.5] * 2, context=frame) == pytest.approx([0.5] * 2, abs=0.01)
    stream.flush(60)
    assert (server.status(name)["issued"], stream.status().dropped) == (4, 0)
    assert caplog.text.count("fractions in context['amount']") == 1
    with pytest.raises(TypeError, match="one value a row"):
        stream.issue("e", 0.5, context={"amount": [{}]})


def test_whole_amounts_may_come_before_the_map_knows_their_column(server, connect, name):
    stream = connect(refresh=1000).stream(name)
    stream.issue("a", 0.5, context={"amount": 12.5})
    stream.issue("b", 0.5, context={"amount": 12})
    stream.issue(["c", "d"], [0.5] * 2, context={"amount": [1, None]})
    stream.flush(60)
    assert (server.status(name)["issued"], stream.status().dropped) == (4, 0)
    assert server.live(name).columns == {"amount": "number"}


def test_a_fraction_may_come_before_the_map_knows_its_category(server, connect, name):
    stream = connect(refresh=1000).stream(name)
    for each, amount in enumerate([12, 12.5]):
        stream.issue(each, 0.5, context={"amount": amount})
        stream.flush(60)
    assert (server.status(name)["issued"], stream.status().dropped) == (2, 0)


def test_a_call_with_no_model_goes_to_the_one_used_last(server, connect, name):
    with connect() as client:
        client.stream(name).issue("a", 0.5, model="v1")
        client.stream(name).issue("b", 0.5)
    assert (server.status(name)["issued"], list(server.status(name)["models"])) == (2, ["v1"])
