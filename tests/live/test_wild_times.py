"""One wild time harms nothing, and a real gap still works."""

import numpy as np
import pytest

from driftcal import LiveCalibrator
from tests.live.world import World

WILD = 4.07e9


@pytest.fixture
def live():
    world = World(steps=40, each=100).shift(0.5)
    world.play()
    return world.live


@pytest.mark.parametrize(
    "call",
    [
        lambda live: live.issue("x", 0.1, time=WILD),
        lambda live: live.issue(["x", "y"], [0.1, 0.1], time=[WILD, 39]),
        lambda live: live.issue("x", 0.1, time=39 + 3 * 24),
        lambda live: live.resolve(3999, 1, time=WILD),
        lambda live: live.resolve(0, 1, time=WILD),
    ],
)
def test_one_wild_time_is_answered_with_a_warning(live, call):
    before, forecast = live.status(), live.calibrate(0.1)
    with pytest.warns(RuntimeWarning, match="far ahead"):
        call(live)
    assert (live.status().clock, live.status().unreported) == (39, before.unreported)
    assert live.issue("next", 0.1, time=39) == forecast
    live.advance(100)
    assert live.status().pending == 0


@pytest.mark.filterwarnings("ignore:the time")
def test_a_retry_or_an_outcome_of_the_same_event_confirms_nothing(live):
    live.issue("x", 0.1, time=WILD)
    live.issue("x", 0.1, time=WILD)
    assert live.resolve("x", 1, time=WILD + 5).accepted == 1
    assert live.status().clock == 39


def test_a_real_gap_is_believed_at_the_second_forecast(live):
    with pytest.warns(RuntimeWarning, match="far ahead"):
        live.issue("first", 0.1, time=5000)
    live.issue("second", 0.1, time=5001)
    assert (live.status().clock, live.status().pending, live.next_close) == (5001, 2, 5024)
    assert live.resolve("first", 1, time=5020).accepted == 1
    assert live.calibrate(0.1) > 0.11


@pytest.mark.filterwarnings("error")
def test_a_young_stream_and_advance_believe_leaps(live):
    young = LiveCalibrator(10)
    young.issue([1, 2], np.full(2, 0.5), time=0)
    young.issue(3, 0.5, time=900)
    live.advance(1e6)
    assert (young.status().clock, live.status().clock) == (900, 1e6)


def test_ids_that_are_scored_again_after_a_gap_are_no_retries(live):
    assert live.issue(3999, 0.9, time=5000) > 0.8
    assert live.status().clock == 5000


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_gap_is_confirmed_even_when_the_ledger_is_full():
    live = LiveCalibrator(100, max_pending=25)
    for event, time in enumerate([*range(25), 5000, 5001]):
        live.issue(event, 0.5, time=time)
    assert (live.status().clock, live.status().pending) == (5001, 1)


@pytest.mark.filterwarnings("ignore:the time")
def test_a_doubted_forecast_keeps_its_window_and_an_outage_stays_unlearned(live):
    live.issue("x", 0.1, time=5000)
    assert live.resolve("x", 1, time=5025).expired == 1
    live.advance(5001, learn=False)
    assert live.status().skipped == 2500


@pytest.mark.parametrize(
    "calls",
    [
        [(3999, 0.9, WILD, None)],  # A retry whose score has changed.
        [(3999, 0.9, 5000, "challenger")],
        [("x", 0.1, WILD, None), ("y", 0.1, WILD + 1, None)],
    ],
)
def test_weak_signs_of_a_gap_confirm_nothing(live, calls):
    before = live.status()
    for one_id, p, time, model in calls:
        with pytest.warns(RuntimeWarning, match="far ahead"):
            live.issue(one_id, p, time=time, model=model)
    assert (live.status().clock, live.status().unreported) == (39, before.unreported)


def test_a_wild_time_is_doubted_however_long_the_window_and_young_the_stream():
    live = LiveCalibrator("730d")
    live.issue("a", 0.5, time=1.7e9)
    with pytest.warns(RuntimeWarning, match="until advance"):
        live.issue("b", 0.5, time=WILD)
    assert live.status().clock == 1.7e9


def test_a_wild_first_time_loses_nothing():
    live, twin = LiveCalibrator(100), LiveCalibrator(100)
    for each, time in ((live, WILD), (twin, 1000)):
        each.issue(["a", "b", "c"], [0.2, 0.4, 0.6], time=time, segment="fr", window=[50, 60, 70])
        each.issue("a", 0.9, time=time, model="challenger")
        each.decide("b", observed=False)
        each.resolve("c", 1, time=time)
    with pytest.warns(RuntimeWarning, match="first time was decades ahead"):
        live.issue("d", 0.3, time=1000)
    twin.issue("d", 0.3, time=1000)
    assert live.next_close == 1050
    for each in (live, twin):
        assert each.resolve(["a", "d"], [0, 1], time=1010).accepted == 2
        each.advance(2000)
    ours, theirs = live.status().to_dict(), twin.status().to_dict()
    assert ours.pop("scores")["raw"] == theirs.pop("scores")["raw"]
    assert ours == theirs
    assert live.segments()["fr"].events == twin.segments()["fr"].events == 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_repaired_start_keeps_what_was_learned_before_a_restart(live):
    live.restart(unreported="ignore")
    before = live.calibrate(0.1)
    live.issue("w", 0.1, time=WILD)
    live.issue(range(50), np.full(50, 0.1), time=0)
    live.resolve([*range(50), "w"], np.arange(51) % 6 == 0, time=1)
    live.advance(2)
    live.resolve(0, 0, time=2, revise=True)
    assert before > 0.14 < live.calibrate(0.1)
    assert live.status().models[""] > 1000


@pytest.mark.parametrize("has_forecasts", [False, True])
def test_a_wild_start_is_repaired_by_the_default_time(has_forecasts):
    live = LiveCalibrator(100)
    live.advance(WILD)
    if has_forecasts:
        live.issue("b", 0.2, time=WILD - 10, window=1)  # This one closes at once.
        live.issue("b", 0.2, time=WILD)
    live.resolve("a", 1)
    with pytest.warns(RuntimeWarning, match="first time was decades ahead"):
        live.issue("a", 0.2)
    status = live.status()
    assert (status.overtaken, status.pending) == (1, has_forecasts)
    assert live.next_close == status.clock + 100 < WILD


@pytest.mark.filterwarnings("ignore:the time")
def test_a_shadow_of_a_batch_that_leaps_in_part_keeps_each_row_s_time(live):
    for model in (None, "challenger"):
        live.issue(["a", "b"], [0.1, 0.1], time=[39, 5000], model=model)
    live.issue("c", 0.1, time=5001)
    assert live.status().pending == 3
    assert live.resolve(["a", "b"], [1, 1], time=5002).verdicts.tolist() == ["expired", "accepted"]
    assert live.status().pending == 1
