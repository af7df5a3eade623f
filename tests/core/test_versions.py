"""Each kind of state has its own version, and older ones are migrated."""

import io
import json
import pickle
import re
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import pytest

import driftcal
from driftcal.core.state.saveable import Saveable, State, restore, state_of
from driftcal.core.state.storage import read_state, write_state
from tests.calibrators.roster import EVERY, trained


class Ruler(Saveable, kind="test_ruler", version=3):
    _migrations: ClassVar = {
        1: lambda state: replace(state, settings={"cm": 100 * state.settings["m"]}),
        2: lambda state: replace(state, settings={"mm": 10 * state.settings["cm"]}),
    }

    def __init__(self, mm):
        self.mm = mm

    def _to_state(self):
        return State(self._kind, {"mm": self.mm})

    @classmethod
    def _from_state(cls, state):
        return cls(**state.settings)


def test_migrations_run_in_a_chain():
    assert restore(State("test_ruler", {"m": 2})).mm == 2000
    assert restore(State("test_ruler", {"cm": 2}, version=2)).mm == 20
    assert pickle.loads(pickle.dumps(Ruler(2))).mm == 2


def test_a_newer_version_says_to_upgrade():
    with pytest.raises(driftcal.StateError, match=r"version 4, which is newer.*\(3\): upgrade"):
        restore(State("test_ruler", {"mm": 2}, version=4))


@pytest.mark.parametrize(("part", "number"), [(Ruler(2), 2), (driftcal.MWUCalibrator(), 1)])
def test_a_part_keeps_its_version_and_only_a_versioned_file_has_format_2(part, number):
    write_state(State("box", parts={"part": state_of(part)}), file := io.BytesIO())
    assert json.loads(zipfile.ZipFile(file).read("driftcal.json"))["format"] == number
    file.seek(0)
    box = read_state(file)
    assert (box.version, box.parts["part"].version) == (1, part._version)


@pytest.mark.parametrize(
    ("make", "constant"),
    [
        (driftcal.AutoCalibrator, "knots"),
        (driftcal.AutoMulticlassCalibrator, "bends"),
        (lambda: driftcal.Tally.of(0.1, 1), "grid"),
        (driftcal.RunningSummary, "buckets"),
    ],
)
def test_a_state_made_with_other_constants_is_refused(make, constant):
    state = state_of(make())
    state.arrays[constant] = state.arrays[constant] + 1
    with pytest.raises(driftcal.StateError, match=f"made with other {constant}"):
        restore(state)


def test_the_manual_has_each_kinds_version_and_arrays():
    manual = (Path(__file__).parents[2] / "docs/state.md").read_text("utf-8")
    lines = re.findall(r"^\| (`.*`) \| (\d+) \| (.*) \|$", manual, re.MULTILINE)
    schemas = {
        kind: (int(version), set(re.findall(r"`(\w+)`", arrays)))
        for kinds, version, arrays in lines
        for kind in re.findall(r"`(\w+)`", kinds)
    }
    others = [driftcal.Tally.of(0.1, 1), driftcal.RunningSummary()]
    for state in map(state_of, [*map(trained, EVERY.values()), *others]):
        assert schemas[state.kind] == (state.version, {*state.arrays, *state.parts} - {"n_seen"})


def test_a_json_map_keeps_format_1():
    assert json.loads(trained(driftcal.AutoCalibrator).freeze().to_json())["format"] == 1
