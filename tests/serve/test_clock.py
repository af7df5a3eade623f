from datetime import datetime, timedelta, timezone

import pytest

from driftcal.serve.clock import Clock, Outage
from tests.serve.servers import START, eventually, forecasts, on_both_databases, outcomes


@pytest.fixture
def api(start):
    """A stream in which silence is a negative, with 1,000 windows that end 100 s from now."""
    server = start()
    server.create(unreported="negative")
    server.issue(forecasts(range(1000)))
    return server


def test_windows_close_with_no_traffic(api):
    api.resolve(outcomes(range(50)))
    api.wait(99)
    assert api.status()["pending"] == 950
    api.wait(2)
    assert (api.status()["pending"], api.status()["skipped"]) == (0, 0)
    assert api.issue(forecasts("a"))[0] < 0.15


def test_an_idle_stream_logs_nothing(api):
    api.wait(101)
    logged = api.sql("SELECT verb FROM calls")
    for _ in range(5):
        api.wait(150)
    assert api.sql("SELECT verb FROM calls") == logged == [("forecasts",), ("advance",)]


@on_both_databases
@pytest.mark.parametrize("outage", ["stop", "crash", "jump"])
def test_an_outage_makes_no_negatives(api, start, tmp_path, outage):
    if outage == "stop":
        api.stop()
        api = start(now=START + 101)
    elif outage == "crash":
        api = start(api.back_up(tmp_path / "copy"), now=START + 101)
    else:
        api.wait(300)
    eventually(lambda: not api.status()["pending"])
    assert api.status()["skipped"] == 1000
    assert api.issue(forecasts("a")) == [0.5]


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
@on_both_databases
def test_a_backlog_has_time_to_arrive_even_across_a_second_restart(api, start):
    api.stop()
    start(now=START + 80).stop()
    api = start(now=START + 81)
    api.wait(25)
    counts = api.resolve(outcomes(range(500), time=START + 1))
    assert (counts["expired"], api.status()["skipped"]) == (500, 1000)
    assert api.issue(forecasts(range(1000, 2000))) == [0.5] * 1000
    api.resolve(outcomes(range(1000, 1500)))
    api.wait(101)
    assert (api.status()["skipped"], api.status()["models"]) == (1000, {"": 1000})


def test_a_short_restart_costs_no_learning(api, start):
    api.stop()
    api = start(now=START + 10)
    assert api.resolve(outcomes(range(0, 1000, 5), time=START + 5))["accepted"] == 200
    api.wait(91)
    assert api.status()["skipped"] == 0
    assert api.issue(forecasts("a")) == pytest.approx([0.2], abs=0.1)


def test_an_outage_skips_nothing_that_was_heard_in_full(api):
    api.create("heard")
    api.send_biased("a", name="heard")
    api.wait(300)
    assert api.status("heard")["models"] == {"": 2000}


def test_a_slow_first_start_is_no_outage():
    clock = Clock(None, Outage())
    assert [clock.read(START + 500), clock.read(START + 501)] == [START + 500, START + 501]
    assert clock.outage == Outage()


def test_a_fast_clock_expires_nobodys_forecasts(api):
    api.issue(forecasts("a", time=START + 299))
    api.resolve(outcomes("a", time=START + 299))
    assert (api.status()["clock"], api.status()["pending"]) == (START, 1000)


def test_a_clock_set_back_loses_nothing(api):
    api.wait(-3600)
    api.issue(forecasts("a"))
    assert api.resolve(outcomes([0, "a"]))["accepted"] == 2


def test_times_may_be_text_or_missing(api):
    earlier = datetime.fromtimestamp(START - 90, timezone(timedelta(hours=2))).isoformat()
    api.issue(forecasts("a", time=earlier) + forecasts("b", time=None) + forecasts("c"))
    api.wait(20)
    counts = api.resolve(outcomes("abc"))
    assert (counts["expired"], counts["accepted"]) == (1, 2)
