import dataclasses
import errno
import io
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import driftcal
from driftcal.core.state import storage
from driftcal.core.state.saveable import state_of
from tests.calibrators.roster import EVERY, trained

RELEASES = sorted(Path(__file__).with_name("fixtures").glob("*.zip"))


@pytest.fixture
def saved(tmp_path):
    driftcal.save(trained(driftcal.MWUCalibrator), tmp_path / "state")
    return tmp_path / "state"


@pytest.mark.quick
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_each_released_format_opens_whole(release, name, tmp_path):
    """The archive holds each state, its frozen map, and what that release went on to forecast."""
    with zipfile.ZipFile(release) as archive:
        stored = storage.read_state(io.BytesIO(archive.read(f"{name}.state")))
        calibrator = driftcal.load(archive.extract(f"{name}.state", tmp_path))
        frozen = driftcal.load(archive.extract(f"{name}.map", tmp_path))
        future = json.loads(archive.read(f"{name}.json"))
    now = state_of(calibrator)
    assert now.settings == stored.settings
    for array_name, array in stored.arrays.items():
        assert_array_equal(now.arrays[array_name], array)
    for forecaster in (frozen, calibrator):
        assert_allclose(forecaster.calibrate(future["scores"]), future["forecasts"][0], atol=1e-9)
    # What a self-tuning calibrator learns next may improve. The published methods stay as they are.
    for expected in future["forecasts"][: 1 if name.startswith("auto") else None]:
        assert_allclose(
            calibrator.update(future["scores"], future["outcomes"]), expected, atol=1e-6
        )


def test_every_truncation_is_refused(saved):
    whole = saved.read_bytes()
    for length in range(0, len(whole), 7):
        saved.write_bytes(whole[:length])
        with pytest.raises(driftcal.StateError, match="truncated"):
            driftcal.load(saved)


def test_a_changed_byte_is_refused_or_harmless(saved):
    whole, expected, refused = saved.read_bytes(), driftcal.load(saved).weights, 0
    for position in range(0, len(whole), 3):
        saved.write_bytes(whole[:position] + bytes([whole[position] ^ 5]) + whole[position + 1 :])
        try:
            assert_array_equal(driftcal.load(saved).weights, expected)
        except driftcal.StateError:
            refused += 1
    assert refused > len(whole) / 6


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_foreign_files_are_refused_and_run_no_code(tmp_path):
    path, trap = tmp_path / "foreign.npz", Trap(tmp_path / "sprung")
    path.write_bytes(pickle.dumps(trap))
    with pytest.raises(driftcal.StateError, match="not a driftcal state"):
        driftcal.load(path)
    np.savez(path, t=np.array(trap, dtype=object))
    with pytest.raises(driftcal.StateError, match="not a driftcal state"):
        driftcal.load(path)
    with zipfile.ZipFile(path, "a") as archive:
        manifest = {"format": 1, "kind": "mwu", "settings": {}, "arrays": ["t"], "parts": {}}
        archive.writestr("driftcal.json", json.dumps(manifest))
    with pytest.raises(driftcal.StateError, match="damaged"):
        driftcal.load(path)
    assert not trap.path.exists()


def test_a_newer_format_says_to_upgrade(saved):
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("driftcal.json", json.dumps({"format": 99}))
    with pytest.raises(driftcal.StateError, match=r"format 99, which is newer.*upgrade"):
        driftcal.load(saved)


@pytest.mark.parametrize("make", EVERY.values(), ids=EVERY)
def test_misshapen_arrays_never_reach_a_kernel(make, saved):
    state = state_of(trained(make))
    for name, array in state.arrays.items():
        arrays = state.arrays | {name: np.stack([array, array])}
        storage.save_state(dataclasses.replace(state, arrays=arrays), saved)
        with pytest.raises(driftcal.StateError, match="damaged"):
            driftcal.load(saved)


KILLED_WHILE_WRITING = """
import os, signal, sys, numpy, driftcal
numpy.save = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
driftcal.save(driftcal.MWUCalibrator(), sys.argv[1])
"""


def test_a_crash_during_save_leaves_the_old_file(saved):
    before = saved.read_bytes()
    crashed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, saved], check=False)
    assert crashed.returncode == -signal.SIGKILL
    assert saved.read_bytes() == before


def test_a_failed_save_leaves_nothing_behind(saved, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        driftcal.save(driftcal.MWUCalibrator(), saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert driftcal.load(saved).n_seen == 900


def test_saving_keeps_the_files_permissions_and_follows_links(saved):
    saved.chmod(0o600)
    (link := saved.with_name("link")).symlink_to(saved)
    driftcal.save(driftcal.MWUCalibrator(), link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o600
    assert driftcal.load(saved).n_seen == 0


def test_impossible_numbers_are_refused(saved):
    state = state_of(driftcal.MWUCalibrator())
    state.arrays["multipliers"][3] = -1
    storage.save_state(state, saved)
    with pytest.raises(driftcal.StateError, match="multipliers must be"):
        driftcal.load(saved)


def test_a_state_that_would_not_load_does_not_replace_a_good_file(saved):
    broken = driftcal.MWUCalibrator()
    broken.weights[3] = -1
    with pytest.raises(driftcal.StateError, match="would not load"):
        driftcal.save(broken, saved)
    assert driftcal.load(saved).n_seen == 900


def test_a_snapshot_is_whole_while_another_thread_learns():
    calibrator, done = driftcal.AutoCalibrator(), threading.Event()
    rows = np.random.default_rng(0).random((2, 20_000))
    calibrator.learn(*rows)

    def learn():
        while not done.is_set():
            calibrator.learn(*rows)

    (thread := threading.Thread(target=learn)).start()
    try:
        states = [(state_of(calibrator), done.wait(0.001))[0] for _ in range(40)]
    finally:
        done.set()
        thread.join()
    assert all(s.arrays["progress"]["weight"] == s.arrays["n_seen"] for s in states)
    assert len({int(s.arrays["n_seen"]) for s in states}) > 1


class AppendOnly(io.BytesIO):
    """Like a file on an object store, it says that it can seek, and then refuses to overwrite."""

    def write(self, content):
        if self.tell() < len(self.getvalue()):
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return super().write(content[:1000])


@pytest.mark.quick
def test_file_objects_are_written_in_sequence_and_read_without_seeking():
    calibrator = trained(driftcal.AutoCalibrator)
    driftcal.save(calibrator, file := AppendOnly())

    class Pipe:
        read = file.getvalue

    assert driftcal.load(Pipe).calibrate(0.3) == calibrator.calibrate(0.3)
    with pytest.raises(TypeError, match="binary mode"):
        driftcal.save(calibrator, io.StringIO())


def test_a_mount_without_rename_modes_or_sync_still_takes_a_state(saved, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for call in ("chmod", "fsync"):
        monkeypatch.setattr(os, call, refuse)
    monkeypatch.setattr(Path, "replace", refuse)
    driftcal.save(driftcal.OnlineSGD(), saved)
    assert type(driftcal.load(saved)) is driftcal.OnlineSGD
    assert list(saved.parent.iterdir()) == [saved]
