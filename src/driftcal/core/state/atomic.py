"""Replace a file in one step, or not at all."""

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from driftcal.core.state.remote import Remote, locate

_NOT_OFFERED = {errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}  # As object-store mounts say it.


@contextmanager
def writing(path: str | os.PathLike[str] | Remote) -> Iterator[IO[bytes]]:
    """Yield an open file that takes the place of `path`, durably, if the block finishes."""
    with _drafting(path) as (_, file), file:
        yield file
        file.flush()
        _sync(file.fileno())


@contextmanager
def replacing(path: str | os.PathLike[str] | Remote) -> Iterator[Path]:
    """As `writing`, for a writer that wants the name of an empty file."""
    with _drafting(path) as (draft, file):
        file.close()
        yield draft
        _sync_path(draft)


@contextmanager
def _drafting(given: str | os.PathLike[str] | Remote) -> Iterator[tuple[Path, IO[bytes]]]:
    if isinstance(path := locate(given), Remote):
        with tempfile.TemporaryDirectory(prefix="driftcal-") as folder:
            draft = Path(folder, "draft")
            yield draft, draft.open("xb")
            path.put(draft)
        return
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    draft = target.with_name(f".driftcal-{secrets.token_hex(6)}.tmp")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with suppress(OSError):  # There may be no old file, or no modes on this file system.
            shutil.copymode(target, draft)
        yield draft, file
        _publish(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _publish(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
        # An object store has no rename, but shows a new object only once it is closed.
        with draft.open("rb") as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    if os.name == "posix":  # The rename is only on disk once its folder is.
        _sync_path(target.parent)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in {errno.EINVAL, *_NOT_OFFERED}:
            raise
