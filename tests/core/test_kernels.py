"""The kernel cache, and working without numba."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import driftcal
from tests.calibrators.roster import EVERY, rows_for, trained

ROOT = Path(__file__).parents[2]
FORECAST = """
import driftcal
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    print(driftcal.MWUCalibrator()._forecast(driftcal.core.grid.EDGES[89:90].copy())[0])
print(bool(compiles.buffer))
"""


def run(program, *arguments, stderr=None, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    options = {"env": os.environ | environment, "cwd": ROOT, "stderr": stderr}
    return subprocess.check_output(command, text=True, **options).split()


@pytest.mark.quick
def test_the_cache_follows_the_code_and_survives_damage(tmp_path):
    site, cache = tmp_path / "site", tmp_path / "cache"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(driftcal.__file__).parent, site / "driftcal", ignore=ignore)

    def forecast(**options):
        return run(FORECAST, PYTHONPATH=str(site), NUMBA_CACHE_DIR=str(cache), **options)

    screen, terminal = pty.openpty()
    assert forecast(stderr=terminal) == ["0.25", "True"]
    assert b"compiling" in os.read(screen, 1000)

    # Neither another place nor a change to other code matters, and nothing is written.
    site = site.rename(tmp_path / "moved")
    formulas = site / "driftcal/core/mathematics.py"
    formulas.write_text("\n" + formulas.read_text("utf-8").replace("708.0", "707.0"), "utf-8")
    cache.chmod(0o555), (cache / "driftcal").chmod(0o555)
    assert forecast() == ["0.25", "False"]
    cache.chmod(0o755), (cache / "driftcal").chmod(0o755)

    halved = formulas.read_text("utf-8").replace("return multiplier * p", "return 0.5 * p")
    formulas.write_text(halved, "utf-8")
    assert forecast() == ["0.125", "True"]

    (file,) = cache.glob("driftcal/*.nbc")
    file.write_bytes(file.read_bytes()[:-100])
    assert forecast() == ["0.125", "True"]
    assert forecast() == ["0.125", "False"]


def test_a_constant_from_another_module_is_part_of_a_kernel(monkeypatch):
    from driftcal.calibrators.auto import binary, curves
    from driftcal.core.kernels.cache import _fingerprint

    before = _fingerprint(binary._learn_rows)
    monkeypatch.setattr(curves, "MIN_SLOPE", 0.02)
    _fingerprint.cache_clear()
    assert _fingerprint(binary._learn_rows) != before
    _fingerprint.cache_clear()


APPLY_MAPS = """
import json, sys, pathlib, driftcal
for path in map(pathlib.Path, sys.argv[1:]):
    frozen, scores = driftcal.load(path), json.loads(path.with_suffix(".json").read_text())
    frozen = driftcal.FrozenMap.from_json(frozen.to_json())
    path.with_suffix(".json").write_text(json.dumps(frozen.calibrate(scores).tolist()))
    for bad in (float("nan"), float("inf")):
        try:
            frozen.calibrate([0.5, bad, 0.25, 0.25])
        except ValueError as error:
            assert f"[1] is {bad}" in str(error)
        else:
            sys.exit("it took a bad score")
print("numba" in sys.modules)
"""


def test_frozen_maps_need_no_numba_and_give_the_same_forecasts(tmp_path):
    expected = {}
    for name, make in EVERY.items():
        frozen, scores = trained(make).freeze(), rows_for(make(), seed=4)[0]
        if frozen.inputs == "binary":
            scores = np.concatenate([scores, np.linspace(0, 1, 101), [5e-324, 1e-9, 1 - 1e-16]])
        driftcal.save(frozen, tmp_path / name)
        (tmp_path / f"{name}.json").write_text(json.dumps(scores.tolist()))
        expected[tmp_path / name] = frozen.calibrate(scores)
    assert run(APPLY_MAPS, *expected) == ["False"]
    for path, forecasts in expected.items():
        found = json.loads(path.with_suffix(".json").read_text())
        assert_allclose(found, forecasts, rtol=1e-12, atol=1e-300)


LEARN_AND_SCORE = """
import driftcal
from tests.calibrators.roster import EVERY, rows_for
for make in EVERY.values():
    calibrator = make()
    scores, outcomes = rows_for(calibrator, 60)
    calibrator.learn(scores, outcomes)
    print(driftcal.log_loss(outcomes, calibrator.calibrate(scores)))
    print(driftcal.brier_score(outcomes, calibrator.freeze().calibrate(scores)))
p, y = rows_for(driftcal.AutoCalibrator())
print(driftcal.calibration_slope(y, p).value, driftcal.expected_calibration_error(y, p))
live = driftcal.LiveCalibrator(10)
live.issue(range(300), p, time=0)
live.resolve(range(300), y, time=1)
live.advance(30)
print(live.calibrate(0.2))
"""


def test_without_the_jit_the_numbers_are_the_same(capsys):
    exec(LEARN_AND_SCORE)
    expected = list(map(float, capsys.readouterr().out.split()))
    found = list(map(float, run(LEARN_AND_SCORE, NUMBA_DISABLE_JIT="1", PYTHONWARNINGS="error")))
    assert found == pytest.approx(expected, rel=1e-6)
