"""Other libraries and releases, unpacked apart: oracles for tests, and rivals to race."""

import functools
import importlib
import io
import logging
import subprocess
import sys
import zipfile
from pathlib import Path
from types import ModuleType

LAST_RELEASE = "bcef72a"


@functools.cache
def streamcal(version: str) -> ModuleType:
    """Import the release that the Makefile unpacked inside the virtual environment."""
    folder = Path(sys.prefix, "rivals", f"streamcal-{version}")
    if not folder.is_dir():
        raise ModuleNotFoundError(f"streamcal {version} is not in {folder}: run `make setup`")
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("streamcal")
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] == "streamcal"]:
            del sys.modules[name]


@functools.cache
def mcgrad() -> ModuleType:
    """MCGrad's methods. It declares PyTorch and Ax, gigabytes that they never import."""
    folder = Path(sys.prefix, "rivals", "mcgrad-0.1.5")
    if not folder.is_dir():
        raise ModuleNotFoundError(f"mcgrad is not in {folder}: run `make evidence`")
    sys.path.append(str(folder))
    logging.getLogger("mcgrad").setLevel(logging.ERROR)  # It remarks on every fit.
    return importlib.import_module("mcgrad.methods")


@functools.cache
def last_release() -> ModuleType:
    """The last release, from this repository's history, renamed so that both can be imported."""
    name = f"driftcal_{LAST_RELEASE}"
    folder = Path(sys.prefix, "rivals", f"driftcal-{LAST_RELEASE}")
    if not folder.is_dir():
        command = ["git", "archive", "--format=zip", f"{LAST_RELEASE}:src/driftcal"]
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        zipfile.ZipFile(io.BytesIO(archive)).extractall(folder / name)
        for path in folder.rglob("*.py"):
            path.write_bytes(path.read_bytes().replace(b"driftcal", name.encode()))
    sys.path.append(str(folder))
    return importlib.import_module(name)
