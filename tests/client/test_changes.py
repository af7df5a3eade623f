import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from tests.serve.servers import eventually


def test_it_decides_and_explains_from_its_map_with_no_call(server, proxy, connect, name):
    stream, p = connect().stream(name), np.random.default_rng(0).uniform(0, 0.5, 3000)
    with pytest.raises(ValueError, match="no goal 'review'"):
        stream.issue("a", 0.4, goal="review")
    stream.issue(np.arange(3000), p)
    stream.configure(goals={"review": {"alert_rate": 0.1}}, odds_within=(2, 2))
    eventually(lambda: stream.calibrate(0.5) > 0.6)
    proxy.is_down = True
    q, acts, map_id = stream.calibrate(p, goal="review", with_map=True)
    assert (acts == (q >= server.map(map_id, name)[1].thresholds["review"])).all()
    assert 0.05 < acts.mean() <= 0.1
    assert stream.issue("b", 0.5, goal="review") == (pytest.approx(2 / 3), True)
    assert math.prod(stream.explain(0.3).values()) == pytest.approx(2)
    assert server.status(name)["issued"] == 3000


def test_it_changes_a_stream_after_sending_its_events(server, connect, name):
    stream = connect(server.url).stream(name)
    stream.issue([1, 2], [0.3, 0.3], context={"user": ["ann", "bob"], "sex": ["f", "m"]})
    stream.configure(window=timedelta(hours=2), watch="sex", reason="a")
    exclusion = stream.exclude(datetime(2040, 1, 1, tzinfo=UTC), where={"user": np.str_("bob")})
    stream.withdraw(exclusion, "b & c")
    stream.erase({"user": "ann"})
    live = server.live(name)
    assert [(each.action, each.reason) for each in live.changes()] == [
        ("configure", "a"),
        ("exclude", None),
        ("withdraw", "b & c"),
        ("erase", None),
    ]
    assert live.changes()[0].details == {"window": 7200, "watch": ["sex"]}
    with pytest.raises(ValueError, match="has no value 'ann'"):
        stream.exclude(where={"user": "ann"})
    with pytest.raises(LookupError, match="no exclusion 1"):
        stream.withdraw(exclusion)


def test_a_change_that_no_server_answers_raises(proxy, connect, name):
    stream, proxy.is_down = connect().stream(name), True
    with pytest.raises(ConnectionError):
        stream.configure(window=5)
