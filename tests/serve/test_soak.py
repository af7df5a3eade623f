import pytest

from benchmarks import soak
from tests.postgres import replicated_postgres
from tests.serve.servers import forecasts, outcomes


@pytest.mark.system
def test_a_short_soak():
    with replicated_postgres("-c fsync=off") as server:
        report = soak.soak(server, kills=6)
    assert report.events > 500
    assert set(report.kills) == set(soak.FAULTS)
    assert report.wrong == {}


def test_the_soak_notices_a_loss_and_a_repeat(api):
    api.post("served", forecasts("abc", 0.5, q=0.25))
    api.resolve(outcomes("aab"))
    sent = [soak.Sent(each, 0.5, 0.25, 1, 1) for each in "abcd"]
    wrong = soak.audit(api.live(), sent, lambda _: api.map(1)[1], api.now)
    assert wrong == {"lost": 3, "repeated": 1, "not as served": 1, "not reproduced": 4}


def test_the_soak_excuses_only_what_a_lost_primary_acknowledged(api):
    api.post("served", forecasts("a", 0.5, q=0.25))
    api.resolve(outcomes("a"))
    sent = [soak.Sent(each, 0.5, 0.25, n, 1, 100.0 * n) for n, each in enumerate("abc")]
    wrong = soak.audit(api.live(), sent, lambda _: None, api.now, {"b"}, [(99.0, 101.0)])
    assert wrong == {"lost": 2, "not as served": 1, "map lost": 2}
