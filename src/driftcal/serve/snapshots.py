"""Saving a stream as a snapshot, and loading it from the store. These functions block."""

import os
import tempfile
from typing import IO

from driftcal.core.state.saveable import State, StateError
from driftcal.core.state.storage import read_state, write_state
from driftcal.serve.errors import RequestError
from driftcal.serve.store.base import Store, StoreError
from driftcal.serve.stream import Stream

_MAX_BYTES_IN_MEMORY = 16 * 2**20


def temporary_file() -> IO[bytes]:
    """A temporary file for a state of any size. A small one stays in memory."""
    return tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)


def as_file(state: State) -> tuple[IO[bytes], int]:
    """A state serialized to a temporary file, positioned at its start, and its size."""
    write_state(state, file := temporary_file())
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return file, size


def load(name: str, store: Store) -> Stream:
    """Rebuild a stream from its snapshot and log. The caller attaches the map in force.

    Raises:
        StateError: The snapshot or the log is corrupt.
    """
    snapshot, outage = store.head(name)
    try:
        with temporary_file() as file:
            size = sum(map(file.write, store.snapshot_chunks(name, snapshot)))
            file.seek(0)
            stream = Stream.recover(name, read_state(file), store.calls(name, snapshot), outage)
    except (ValueError, KeyError, RequestError) as error:
        raise StateError(f"cannot load stream {name!r} from {store.location}: {error}") from None
    finally:
        if store.head(name)[0] != snapshot:  # The holder may have purged rows while we read them.
            raise StoreError(f"stream {name!r} got a new snapshot while it was being read")
    stream.snapshot_size = size
    return stream
