"""`driftcal warm` leaves nothing to compile."""

import importlib
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import driftcal
from driftcal.cli import main
from driftcal.core.kernels import cache
from driftcal.core.kernels.jit import Kernel

pytestmark = pytest.mark.slow


def kernels_left_out():
    command = importlib.import_module("driftcal.cli.warm")
    command.ProcessPoolExecutor = lambda *_: ThreadPoolExecutor(1)
    command.warm()
    found = pkgutil.walk_packages(driftcal.__path__, "driftcal.")
    layers = ("core", "calibrators", "metrics", "live", "evaluate")
    modules = [importlib.import_module(m.name) for m in found if m.name.split(".")[1] in layers]
    kernels = {v for module in modules for v in vars(module).values() if isinstance(v, Kernel)}
    named = {name for kernel in kernels for name in kernel.py_func.__code__.co_names}
    unused = [k for k in kernels if getattr(k.func, "__name__", "") == "first_call"]
    return [kernel.__name__ for kernel in unused if kernel.__name__ not in named]


def test_every_kernel_is_run_or_is_part_of_one_that_is():
    """In a new process, since other tests have run kernels in this one."""
    program = f"import {__name__} as test; print(test.kernels_left_out())"
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True)
    assert printed.splitlines()[-1] == "[]"


def test_it_says_where_the_kernels_are(capsys):
    assert main(["warm"]) == 0
    printed = capsys.readouterr()
    assert "Kernels are cached in /" in printed.out
    assert not printed.err


def test_a_cache_that_cannot_be_filled_fails_the_build(monkeypatch, capsys):
    monkeypatch.setattr(cache.KernelCache, "unsaved", ["a kernel: Read-only file system"])
    assert main(["warm"]) == 1
    assert "set NUMBA_CACHE_DIR" in capsys.readouterr().err
