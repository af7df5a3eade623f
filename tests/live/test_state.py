"""Saving, looking and freezing."""

import copy
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import driftcal
from driftcal import LiveCalibrator
from driftcal.core.state.saveable import restore, state_of
from tests.live.helpers import T0, draw, play, saved_bytes, traffic, trained

FIXTURE = Path(__file__).parent / "fixtures" / "live_format_1.driftcal"
BINARY = [
    driftcal.AutoCalibrator(),
    driftcal.OnlinePlattScaling(),
    driftcal.MWUCalibrator(n_buckets=10),
    driftcal.PerBucketEMA(n_buckets=7),
    driftcal.StreamingIsotonicCalibrator(),
    driftcal.IsotonicCalibrator(),
    driftcal.PlattScaling(),
]
MULTICLASS = [driftcal.AutoMulticlassCalibrator(), driftcal.OnlineTemperatureScaling()]


@pytest.mark.parametrize(
    ("settings", "classes"),
    [
        ({}, None),
        ({"unreported": "negative", "keep_rate": 0.5, "false_alarm_every": 100}, None),
        ({"calibrator": driftcal.PlattScaling(refit_every=3), "max_segments": 1}, None),
        ({"calibrator": driftcal.AutoMulticlassCalibrator()}, 3),
    ],
)
def test_stopping_and_looking_at_any_point_change_nothing(settings, classes):
    calls = traffic(35, classes)
    steady, restless = LiveCalibrator(10, **settings), LiveCalibrator(10, **settings)
    expected, forecasts = play(steady, calls), []
    for call in calls:
        restless = pickle.loads(pickle.dumps(restless))
        restless.status()
        restless.freeze(segment="never seen", model="v1")
        restless.calibrate(draw(np.random.default_rng(0), 2, classes)[0], segment="a", model="v9")
        forecasts += play(restless, [call])
    np.testing.assert_array_equal(forecasts, expected)
    assert saved_bytes(restless) == saved_bytes(steady)


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
def test_a_copy_forgets_the_same_ids_as_the_original():
    live = LiveCalibrator(3)
    for step in range(30):
        live.issue(step * 1000 + np.arange(1000), np.full(1000, 0.5), time=step)
    verdicts = [
        each.resolve(np.arange(30_000), np.ones(30_000), time=29).verdicts.tolist()
        for each in (copy.deepcopy(live), live)
    ]
    assert verdicts[0] == verdicts[1]
    assert set(verdicts[0]) == {"unknown", "expired", "accepted"}


def test_the_first_format_still_opens():
    """Made by `trained(OnlinePlattScaling(), steps=14, keep_rate=0.5)`."""
    live = driftcal.load(FIXTURE)
    status = live.status()
    assert (status.issued, status.resolved, status.pending) == (560, 396, 152)
    assert (live.keep_rate, status.segments, sum(status.models.values())) == (0.5, 2, 108)
    assert live.resolve(["13-1", 520], [1, 0], time=T0 + 14).accepted == 2
    assert live.calibrate(0.3, segment="a", model="v1") == pytest.approx(0.40574564, abs=0.02)


@pytest.mark.filterwarnings("ignore::driftcal.LateOutcomesWarning")
@pytest.mark.parametrize("name", ["negative", "both", "classes"])
def test_a_first_format_stream_keeps_its_counts_and_its_forecasts(name):
    with zipfile.ZipFile(FIXTURE.with_name("production-1.zip")) as archive:
        live = driftcal.load(io.BytesIO(archive.read(f"{name}.state")))
        old = json.loads(archive.read(f"{name}.json"))
    status = live.status().to_dict()
    for alarm in ("alarm", "raw_alarm"):  # Their other fields are those of findings.
        assert status[alarm]["count"] == old["status"].pop(alarm)["count"]
    assert status.items() >= old["status"].items()
    p, segment = old["p"], old["segment"]
    np.testing.assert_allclose(live.calibrate(p, segment=segment), old["now"], atol=1e-3)
    np.testing.assert_array_equal(live.issue(range(4400, 4409), p, time=44), old["retry"])
    outcomes = copy.deepcopy(live).resolve(range(4500), np.ones(4500), time=44)
    assert outcomes.accepted == old["status"]["pending"]
    first = live.issue(range(-9, 0), p, time=44.5, segment=segment)
    np.testing.assert_allclose(first, old["next"], atol=0.02)


def layout_of(state, path=""):
    """The name and type of every array, outside the calibrators, summaries and estimates."""
    lines = [f"{path}{name} {array.dtype.descr}" for name, array in state.arrays.items()]
    for name, part in state.parts.items():
        lines += (
            layout_of(part, f"{path}{name}/") if part.kind == "part" and name != "estimates" else []
        )
    return lines


def test_the_stored_layout_changes_only_with_a_new_version():
    written = FIXTURE.with_name(f"layout-{LiveCalibrator._version}.txt").read_text().splitlines()
    assert sorted(layout_of(state_of(trained(steps=15)))) == written


@pytest.mark.parametrize(
    ("field", "value"), [("earlier", -3), ("propensity", 2), ("outcome", 2), ("outcome", np.nan)]
)
def test_a_damaged_ledger_is_refused(field, value):
    state = state_of(trained(steps=5))
    state.parts["stream"].parts["ledger"].parts["table"].arrays["rows"][field][0] = value
    with pytest.raises(driftcal.StateError, match="invalid"):
        restore(state)


@pytest.mark.parametrize("keep_rate", [1, 0.1])
@pytest.mark.parametrize("calibrator", BINARY, ids=repr)
def test_the_frozen_map_agrees_with_issue(calibrator, keep_rate):
    live = trained(calibrator, steps=30, keep_rate=keep_rate)
    rng = np.random.default_rng(0)
    p = np.concatenate([[0, 1], rng.random(5000), 10 ** rng.uniform(-9, 0, 1000)])
    frozen, plain = live.freeze("a", "v1"), live.freeze(model="v1")
    issued = live.issue(
        -1 - np.arange(p.size), p, time=live.status().clock, segment="a", model="v1"
    )
    np.testing.assert_allclose(frozen.calibrate(p), issued, rtol=0, atol=1e-6)
    np.testing.assert_allclose(frozen.calibrate(p), issued, rtol=1e-3, atol=1e-12)
    assert np.abs(plain.calibrate(p) - issued).max() > 1e-4


@pytest.mark.parametrize("calibrator", MULTICLASS, ids=repr)
def test_the_multiclass_frozen_map_is_exact(calibrator):
    live, logits = trained(calibrator, classes=3), np.array([0.5, -np.inf, 2.0])
    frozen = live.freeze("a", "v1")
    issued = live.issue("new", logits, time=live.status().clock, segment="a", model="v1")
    np.testing.assert_allclose(frozen.calibrate(logits), issued, atol=1e-14)
    assert issued[1] == 0


def test_a_trained_calibrator_is_copied_and_starts_the_first_version():
    calibrator = driftcal.AutoCalibrator()
    calibrator.learn(*draw(np.random.default_rng(0), 500))
    live = LiveCalibrator(10, calibrator=calibrator)
    assert live.calibrate(0.3, model="new") == calibrator.calibrate(0.3) > 0.35
    play(live, traffic(15))
    assert calibrator.n_seen == 500
