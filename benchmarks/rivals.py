"""Two releases of streamcal in one process, as oracles for tests and rivals for benchmarks."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType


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
