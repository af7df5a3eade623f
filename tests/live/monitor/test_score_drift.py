"""Findings that need no outcomes."""

import numpy as np
import pytest
from scipy.special import expit, logit

import driftcal
from benchmarks.traffic import HOUR

DAY, ROWS = 24 * HOUR, 300


def moved(live, **options):
    return [each for each in live.findings(**options) if each.kind == "moved"]


def play(hours, batch, window="72h"):
    """Yield each hour and the stream. `batch` turns that hour's true log-odds into arguments."""
    live, rng = driftcal.LiveCalibrator(window), np.random.default_rng(0)
    for hour in hours:
        z = rng.normal(-2.5 + 0.4 * np.sin(hour * np.pi / 12), 1, ROWS)
        live.issue(hour * ROWS + np.arange(ROWS), time=hour * HOUR, **batch(hour, z, rng))
        yield hour, live


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: 1 - p, "jumped"),
        (lambda p: 0 * p + 0.1, "collapsed to about 0.1"),
        (lambda p: expit(logit(p) - 1.2), "times lower"),
        (lambda p: expit(2.5 * (logit(p) + 2.5) - 2.5), "times wider"),
    ],
)
def test_broken_scores_are_named_in_their_first_batch_until_they_are_mended(spoil, words):
    def batch(hour, z, rng):
        return {"p": spoil(expit(z)) if 200 <= hour < 204 else expit(z)}

    seen = {hour: (moved(live), live.status().raw_alarm) for hour, live in play(range(208), batch)}
    assert [hour for hour in seen if seen[hour][0]] == [200, 201, 202, 203]
    (finding,), alarm = seen[200]
    assert (finding.about, finding.since, words in finding.text) == ("scores", 200 * HOUR, True)
    assert (alarm.active, alarm.direction, seen[207][1].active) == (True, "moved", False)


@pytest.mark.parametrize(("weekend", "last"), [(0.7, -1), (2.0, 8 * 24)])
def test_a_weekly_cycle_is_named_at_most_once(weekend, last):
    def batch(hour, z, rng):
        return {"p": expit(z + weekend * (hour // 24 % 7 > 4))}

    assert max((h for h, live in play(range(0, 520, 2), batch) if moved(live)), default=-1) <= last


@pytest.mark.parametrize(
    ("column", "later", "words"),
    [
        ("shop", lambda rng: [None] * ROWS, "went missing"),
        ("shop", lambda rng: rng.choice(["A", "B"], ROWS), "new values"),
        ("amount", lambda rng: rng.lognormal(8, 1, ROWS), "new values"),
        ("amount", None, "went missing"),
    ],
)
def test_a_column_that_vanishes_or_is_taken_over_is_named(column, later, words):
    def batch(hour, z, rng):
        context = {"shop": rng.choice(["a", "b"], ROWS), "amount": rng.lognormal(3, 1, ROWS)}
        context["unique"] = rng.integers(2**60, size=ROWS)
        if hour == 30:
            del context[column]
            context |= {column: later(rng)} if later else {}
        return {"p": expit(z), "context": context}

    found = [
        (hour, f.where, words in f.text) for hour, s in play(range(31), batch) for f in moved(s)
    ]
    assert found == [(30, {column: ""}, True)]


@pytest.mark.parametrize("jump", [0.45, 1.5])
def test_a_release_whose_scale_is_adjusted_says_by_how_much(jump):
    def batch(hour, z, rng):
        return {"p": expit(z + jump * (hour >= 20)), "model": f"v{hour // 20}"}

    *_, (_, live) = play(range(21), lambda day, z, rng: batch(day, rng.normal(-2, 1, ROWS), rng))
    (finding,) = moved(live)
    factor = float(finding.text.split("multiplied by ")[1].split(",")[0])
    assert finding.where == {"model": "v1"}
    assert np.log([factor, finding.ratio.value]) == pytest.approx([-jump, jump], abs=0.15)
    assert logit(live.calibrate(0.1)) - logit(0.1) == pytest.approx(np.log(factor), abs=0.05)
