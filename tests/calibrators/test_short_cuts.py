"""Plain arrays go round the usual checks, and MWU's round the lock. Neither may show."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import driftcal
from driftcal.core import checks, grid
from driftcal.core.kernels import plain
from driftcal.core.state.saveable import state_of

methods = pytest.mark.parametrize("make", [driftcal.MWUCalibrator, driftcal.AutoCalibrator])


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


DISGUISES = {
    "strided": lambda values: values.repeat(2)[::2],
    "reversed": lambda values: values[::-1].copy()[::-1],
    "big-endian": lambda values: values.astype(">f8"),
    "float32": lambda values: values.astype(np.float32),
    "column": lambda values: values[:, None],
    "read-only": read_only,
    "unaligned": lambda values: np.frombuffer(bytearray(b"\0" + values.tobytes()), offset=1),
    "subclass": lambda values: np.ma.masked_array(values),
    "list": lambda values: values.tolist(),
}


def batch(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(1, 1024, rows) / 1024, rng.integers(0, 2, rows).astype(float)


@pytest.mark.quick
@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_a_kernel_and_python_agree_on_what_is_plain(disguise):
    p, y = batch(5)
    assert checks.need_no_work(p, y)
    assert plain.if_plain(p) is p
    assert not checks.need_no_work(disguise(p), y)
    assert not checks.need_no_work(p, disguise(y))
    assert not plain.if_plain(disguise(p)).size


@methods
@pytest.mark.parametrize("rows", [1, 15, 300, 30_000])
def test_every_way_in_gives_the_same_bits(make, rows):
    direct, by_hand = make(), make()
    others = {disguise: make() for disguise in DISGUISES.values()}
    for seed in range(3):
        p, y = batch(rows, seed)
        expected = by_hand.calibrate(p)
        by_hand.learn(p, y)
        assert_array_equal(direct.update(p, y.astype([float, int, bool][seed])), expected)
        for disguise, other in others.items():
            given = (p, disguise(y)) if seed % 2 else (disguise(p), y)
            assert_array_equal(other.update(*given), expected)
    for name, array in state_of(by_hand).arrays.items():
        assert_array_equal(state_of(direct).arrays[name], array)


@methods
@pytest.mark.parametrize("rows", [1, 300, 30_000])
@pytest.mark.parametrize("bad", [np.nan, -1e-300, 1.5, np.inf])
@pytest.mark.parametrize("column", [0, 1])
def test_a_bad_last_row_leaves_no_trace(make, rows, bad, column):
    calibrator, given = make(), batch(rows)
    calibrator.update(*given)
    before, given[column][-1] = state_of(calibrator).arrays, bad
    with pytest.raises(ValueError, match=rf"{('p_raw', 'y')[column]}\[{rows - 1}\] is"):
        calibrator.update(*given)
    with pytest.raises(ValueError, match="values for"):
        calibrator.update(batch(rows)[0], batch(rows + 1)[1])
    for name, array in state_of(calibrator).arrays.items():
        assert_array_equal(array, before[name])


def test_settings_changed_later_reach_the_kernel():
    mwu = driftcal.MWUCalibrator(1)
    mwu.eta, mwu.c_max = 2, 100
    mwu.update(0.5, 1)
    assert mwu.weights[0] == pytest.approx(np.e)


@pytest.mark.parametrize("given", [(0.5, 1), (np.array([0.5]), np.ones(1)), batch(50)])
def test_mwu_waits_while_it_is_being_saved(given):
    mwu = driftcal.MWUCalibrator()
    mwu.update(*given)
    with mwu._learning:
        (thread := threading.Thread(target=mwu.update, args=given)).start()
        thread.join(0.1)
        assert mwu.t == 1
    thread.join()
    assert mwu.t == 2


def test_mwu_loses_no_step_between_threads():
    mwu, (p, y), interval = driftcal.MWUCalibrator(), batch(10), sys.getswitchinterval()

    def work(step):
        for _ in range(2000):
            step(p, y)
        return state_of(mwu).arrays

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            states = list(pool.map(work, [mwu.update, mwu.learn] * 2))
    finally:
        sys.setswitchinterval(interval)
    assert (mwu.t, mwu.n_seen) == (8000, 80_000)
    assert all(state["n_seen"] == 10 * state["t"] for state in states)


def test_a_forecast_on_the_grid_does_not_depend_on_its_batch():
    calibrator = driftcal.AutoCalibrator()
    calibrator.learn(*batch(1000))
    scores = np.concatenate([grid.EDGES, np.nextafter(grid.EDGES, 0.5), batch(500)[0] ** 9])
    for forecaster in (calibrator, calibrator.freeze()):
        assert_array_equal(forecaster.calibrate(scores), list(map(forecaster.calibrate, scores)))
