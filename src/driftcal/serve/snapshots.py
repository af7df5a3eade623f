"""A stream to its state file, and back from the store. All of this runs off the event loop."""

import os
import tempfile
from typing import IO

from driftcal.core.state.saveable import State, StateError
from driftcal.core.state.storage import read_state, write_state
from driftcal.serve.limits import Refusal
from driftcal.serve.store.base import Store, StoreError
from driftcal.serve.stream import Stream

_MOST_IN_MEMORY = 16 * 2**20


def scratch_file() -> IO[bytes]:
    """A file for a state of any size. A small one needs no room on disk."""
    return tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)


def as_file(state: State) -> tuple[IO[bytes], int]:
    """A state's file, ready to read, and its size."""
    write_state(state, file := scratch_file())
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return file, size


def load(name: str, store: Store) -> Stream:
    """A stream as the store has it, less its map in force.

    Raises:
        StateError: It is damaged.
    """
    snapshot, outage = store.head(name)
    try:
        with scratch_file() as file:
            size = sum(map(file.write, store.pieces(name, snapshot)))
            file.seek(0)
            stream = Stream.rebuilt(name, read_state(file), store.calls(name, snapshot), outage)
    except (ValueError, KeyError, Refusal) as error:
        raise StateError(f"cannot load stream {name!r} from {store.place}: {error}") from None
    finally:
        if store.head(name)[0] != snapshot:  # Its holder may have swept away what we were reading.
            raise StoreError(f"stream {name!r} got a new snapshot while it was being read")
    stream.snapshot_size = size
    return stream
