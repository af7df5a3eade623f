"""Live states of release bcef72a open whole, and estimates can be replaced."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import driftcal
from driftcal import tables
from driftcal.core.state.saveable import restore, state_of
from driftcal.live.model import level
from tests.cli import shop
from tests.live.helpers import draw, trained
from tests.live.world import World

ARCHIVE = Path(__file__).parents[1] / "fixtures" / "formats-2.zip"
STREAMS = ("negative", "both", "classes", "platt", "young")


@pytest.fixture
def released(tmp_path):
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    return tmp_path


def opened(folder, name):
    return driftcal.load(folder / f"{name}.driftcal"), json.loads(
        (folder / f"{name}.json").read_text()
    )


@pytest.mark.parametrize("name", [*STREAMS, "nightly", "spark"])
def test_counts_findings_and_history_are_kept(released, name):
    live, said = opened(released, name)
    status, found = live.status().to_dict(), live.findings(ended=True)
    for alarm in ("alarm", "raw_alarm"):  # They are now views of the findings.
        assert status.pop(alarm)["count"] >= said["status"].pop(alarm)["count"]
    assert status == said["status"]
    assert len(found) == len(said["findings"])
    for old in said["findings"]:  # Their words have changed.
        (new,) = (
            f for f in found if all(f[k] == old[k] for k in ("about", "kind", "where", "since"))
        )
        assert (new.until, new.loss) == pytest.approx((old["until"], old["loss"]))
        assert new.to_dict()["ratio"] == pytest.approx(old["ratio"])
    for where, old in said["histories"]:
        new = live.history(where)
        for column in ("start", "end", "forecasts"):
            np.testing.assert_allclose(new[column], old[column])
        is_closed = new["end"] < live.status().horizon
        for column in ("raw", "served", "observed"):
            np.testing.assert_allclose(
                new[column][is_closed], np.array(old[column])[is_closed], atol=1e-9
            )


@pytest.mark.parametrize("name", STREAMS)
def test_open_forecasts_and_the_first_new_ones_are_kept(released, name):
    live, said = opened(released, name)
    asked, status = said["asked"], live.status()
    np.testing.assert_allclose(live.calibrate(**asked), said["now"], atol=0.005)
    np.testing.assert_array_equal(
        live.issue(said["ids"], asked["p"], time=status.clock), said["served"]
    )
    first = live.issue(range(-20, 0), time=status.clock + 1800, **asked)
    np.testing.assert_allclose(first, said["next"], atol=0.02)
    with pytest.warns(driftcal.LateOutcomesWarning) if name != "young" else np.errstate():
        taken = live.resolve(range(status.issued), np.ones(status.issued), time=status.clock)
    assert taken.accepted >= status.pending - 150  # The oldest batch has closed meanwhile.
    assert restore(state_of(live)).status() == live.status()


def test_a_nightly_state_and_its_published_folder_carry_on(released):
    folder, both = released / "published", shop.tables()
    first, said = (folder / "map-000001.json").read_text(), opened(released, "nightly")[1]
    assert driftcal.FrozenMap.from_json(first).calibrate(shop.SCORES) == pytest.approx(said["now"])
    done = tables.update(released / "nightly.driftcal", *both, as_of=shop.day(12), publish=folder)
    whole = tables.replay(*both, **shop.ARGUMENTS, as_of=shop.day(12)).live
    for count in ("issued", "resolved", "pending", "unknown"):
        assert done.live.status()[count] == whole.status()[count]
    assert done.live.calibrate(shop.SCORES) == pytest.approx(whole.calibrate(shop.SCORES), abs=0.02)
    assert (done.map_number, (folder / "map-000001.json").read_text()) == (2, first)


def without_estimates(live):
    state = state_of(live)
    del state.parts["stream"].parts["estimates"]
    return restore(state)


@pytest.mark.parametrize(
    ("calibrator", "classes"),
    [(None, None), (driftcal.PlattScaling(), None), (driftcal.AutoMulticlassCalibrator(), 3)],
)
def test_without_its_estimates_a_state_gives_the_same_answers(calibrator, classes):
    live, asked = trained(calibrator, classes), {"segment": "a", "model": "v1"}
    bare, p = without_estimates(live), draw(np.random.default_rng(0), 50, classes)[0]
    assert (bare.status(), bare.findings(ended=True)) == (live.status(), live.findings(ended=True))
    np.testing.assert_allclose(bare.calibrate(p, **asked), live.calibrate(p, **asked), atol=1e-3)


def test_a_stream_carries_on_when_a_constant_of_the_model_has_changed(monkeypatch):
    world = World(steps=160)
    country = world.rng.integers(4, size=world.p.size)
    world.shift(0.8 * (country == 0) - 0.5 + 0.7 * (world.at >= 110))

    def upgrade(now, rows):
        if now == 80:
            state, served = state_of(world.live), world.live.calibrate(0.1)
            monkeypatch.setattr(level, "MEMORIES", (*level.MEMORIES, 10_000))
            world.live = restore(state)
            assert world.live._stream.model.held_until > 0
            assert world.live.calibrate(0.1) == pytest.approx(served, abs=1e-6)

    forecasts = world.play(context={"country": country}, then=upgrade)
    assert world.left(forecasts, (world.at > 80) & (world.at < 110)) < 0.05
    assert world.left(forecasts, world.at >= 125) < 0.05
