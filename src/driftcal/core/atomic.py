"""Replace a file in one step, or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty file that takes the place of `path`, durably, if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".driftcal-{secrets.token_hex(6)}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        _sync(draft, os.O_RDWR)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # The rename is only on disk once its folder is.
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
