"""The state file: an uncompressed zip of one JSON manifest and `.npy` arrays."""

import io
import json
import os
import tokenize
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from driftcal.core.state.atomic import writing
from driftcal.core.state.remote import Place, Remote, locate
from driftcal.core.state.saveable import (
    Saveable,
    State,
    StateError,
    check_format,
    restore,
    state_of,
)

FORMAT = 2
"""Format 2 adds a version to each state. Files that need none say 1, so that 0.1.0 reads them."""

_MANIFEST = "driftcal.json"
_ZIP_SIGNATURE = b"PK\x03\x04"
# What zipfile, json and numpy raise between them on bytes that have been cut or changed.
_DAMAGE = (
    zipfile.BadZipFile,
    AttributeError,
    EOFError,
    KeyError,
    MemoryError,
    OSError,
    SyntaxError,
    tokenize.TokenError,
    RuntimeError,
    TypeError,
    ValueError,
)


def save(calibrator: Saveable, path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write a calibrator or a frozen map to a path, a URL, or a file open for writing bytes.

    A crash leaves the old file at a path whole, and nothing is written that would not load.
    """
    state = state_of(calibrator)
    try:
        restore(state)
    except StateError as error:
        raise StateError(f"cannot save what would not load: {error}") from None
    if isinstance(path, str | os.PathLike):
        save_state(state, path)
    else:
        write_state(state, _binary(path))


def load(path: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Read what `save` wrote, from a path, a URL or an open file. No code from the file runs.

    Raises:
        StateError: The file is truncated, damaged, not driftcal's, or from a newer release.
    """
    is_path = isinstance(path, str | os.PathLike)
    name = path if is_path else getattr(path, "name", "the file")
    try:
        if isinstance(path, str | os.PathLike):
            with opened(locate(path)) as file:
                return restore(read_state(file))
        return restore(read_state(io.BytesIO(_binary(path).read())))  # It may not seek.
    except StateError as error:
        raise StateError(f"cannot load {name}: {error}") from None


def opened(place: Place) -> io.BufferedReader:
    """A file or an object, to be read."""
    if isinstance(place, Path):
        return place.open("rb")
    return io.BufferedReader(io.BytesIO(place.read_bytes()))


def _binary(file: IO[bytes]) -> IO[bytes]:
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise TypeError(f"path is a {type(file).__name__}: pass a path, or a file in binary mode")
    return file


def save_state(state: State, path: str | os.PathLike[str] | Remote) -> None:
    """Write a state to `path` atomically."""
    with writing(path) as file:
        write_state(state, file)


class _InSequence:
    """Hides `seek`, or `zipfile` would go back to patch headers, which object stores refuse."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, content: bytes) -> int:
        left = memoryview(content)
        while left:  # An unbuffered file may take only some.
            taken: int | None = self._file.write(left)
            left = left[len(left) if taken is None else taken :]
        return len(content)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def write_state(state: State, file: IO[bytes]) -> None:
    """Write a state to an open file. Equal states give equal bytes."""
    with zipfile.ZipFile(_InSequence(file), "w") as archive:
        number = FORMAT if _has_versions(state) else 1
        manifest = {"format": number, **_write_arrays(state, archive, "")}
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))


def _has_versions(state: State) -> bool:
    return state.version > 1 or any(map(_has_versions, state.parts.values()))


def _write_arrays(state: State, archive: zipfile.ZipFile, folder: str) -> dict[str, Any]:
    for name, array in state.arrays.items():
        with archive.open(zipfile.ZipInfo(f"{folder}{name}.npy"), "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
    return {
        "kind": state.kind,
        **({"version": state.version} if state.version > 1 else {}),
        "settings": state.settings,
        "arrays": list(state.arrays),
        "parts": {
            name: _write_arrays(part, archive, f"{folder}{name}/")
            for name, part in state.parts.items()
        },
    }


def read_state(file: IO[bytes]) -> State:
    """Read a state from the start of an open file."""
    start = file.read(len(_ZIP_SIGNATURE))
    if not _ZIP_SIGNATURE.startswith(start):
        raise StateError("it is not a driftcal state file")
    try:
        with zipfile.ZipFile(file) as archive:
            # Compressed members are refused, so a small file cannot unpack into a huge one.
            compressed = any(member.compress_type for member in archive.infolist())
            if compressed or _MANIFEST not in archive.namelist():
                raise StateError("it is a zip archive, but not a driftcal state file")
            manifest = json.loads(archive.read(_MANIFEST))
            check_format(manifest, FORMAT)
            return _read_arrays(manifest, archive, "")
    except StateError:
        raise
    except _DAMAGE as error:
        raise StateError(f"it is truncated or damaged ({error})") from error


def _read_arrays(entry: dict[str, Any], archive: zipfile.ZipFile, folder: str) -> State:
    arrays = {}
    for name in dict.fromkeys(entry["arrays"]):
        with archive.open(f"{folder}{name}.npy") as member:
            arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is only verified at a member's end.
                raise ValueError(f"array {name!r} is longer than its header says")
    parts = {
        name: _read_arrays(part, archive, f"{folder}{name}/")
        for name, part in entry["parts"].items()
    }
    version = entry.get("version", 1)
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r} is not a version")
    return State(str(entry["kind"]), dict(entry["settings"]), arrays, parts, version)
