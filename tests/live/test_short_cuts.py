"""The quick ways in give exactly what the general one does."""

import warnings
from datetime import UTC, datetime

import numpy as np
import pytest

from driftcal import LiveCalibrator
from driftcal.live.single_event import SingleEvent
from tests.live.helpers import saved_bytes


def events(rng, n):
    """Mostly ordinary calls, with retries, shadows, strays, leaps, and values that come and go."""
    now = 1.7e9
    for i in range(n):
        now += rng.exponential(0.2) + 500 * (i == 900)
        time = now - 3 * (rng.random() < 0.1) + 1e6 * (i == 600)
        time = datetime.fromtimestamp(time, UTC) if i % 7 == 0 else time
        number = i - int(rng.integers(40)) * (rng.random() < 0.1)
        context = {"country": rng.choice(["FR", "DE", "", None]), "shop": int(rng.integers(40))}
        context |= {"amount": float(rng.normal())} if i > 300 and i % 5 else {}
        given = {
            "time": time,
            "model": [None, "v1", "v1", "v2"][rng.integers(4)] if i > 200 else "v1",
            "context": context if i > 100 else None,
            "segment": ["a", "b", None][i % 3],
        }
        yield "issue", number if number % 2 else f"é{number}", float(rng.random()), given
        number = i + 5 - int(rng.integers(60))
        given = {"time": time, "revise": i > 1200}
        yield "resolve", number if number % 2 else f"é{number}", bool(rng.random() < 0.3), given


@pytest.mark.parametrize("settings", [{}, {"unreported": "negative", "max_pending": 80}])
def test_one_event_does_what_a_batch_of_one_does(settings, monkeypatch):
    quick, general = (LiveCalibrator(20, max_segments=30, **settings) for _ in range(2))
    taken, issue = [], SingleEvent.issue
    monkeypatch.setattr(SingleEvent, "issue", lambda *a: taken.append(issue(*a)) or taken[-1])
    for method, one_id, value, given in events(np.random.default_rng(0), 1500):
        results, warned = [], []
        for live, rows in ((quick, (one_id, value)), (general, ([one_id], [value]))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                results.append(getattr(live, method)(*rows, **given))
            warned.append([(str(each.message), each.filename) for each in caught])
        assert warned[0] == warned[1]
        if method == "issue":
            assert results[0] == results[1][0]
        else:
            assert results[0].to_dict() == results[1].to_dict()
            assert results[0].verdicts == results[1].verdicts
    assert saved_bytes(quick) == saved_bytes(general)
    assert 1400 < sum(map(bool, taken)) < 1500


@pytest.mark.parametrize(
    "spelled",
    [
        lambda codes: codes - 150,
        lambda codes: codes.astype(np.int16),
        lambda codes: codes.astype(str),
        lambda codes: np.array(["", "é", "a\0b", "a", "𝄞" * 9, *map(str, range(300))])[codes],
        lambda codes: codes.astype(f"U{3 + codes[0] % 5}").repeat(2)[::2],
        lambda codes: codes.astype(str) if codes[0] % 2 else codes,
    ],
)
def test_labels_in_an_array_do_what_a_list_of_them_does(spelled):
    rng = np.random.default_rng(1)
    quick, general = (LiveCalibrator(4, max_segments=200) for _ in range(2))
    for step in range(70):
        ids, p = step * 100 + np.arange(100), rng.random(100)
        codes = rng.integers(step * 4 + 20, size=100) if step < 40 else rng.integers(200, 300, 100)
        labels, y = spelled(codes), rng.random(100) < p ** (1 + codes % 3)
        forecasts = []
        for live, given in ((quick, labels), (general, labels.tolist())):
            forecasts.append(live.issue(ids, p, time=step, segment=given, context={"x": given}))
            live.resolve(ids, y, time=step)
        np.testing.assert_array_equal(*forecasts)
    assert saved_bytes(quick) == saved_bytes(general)
