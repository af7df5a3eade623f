"""Saved states with metadata on the log's columns and past updates, and a lock to replace them."""

import io
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.state.remote import Place, Remote
from driftcal.core.state.saveable import Saveable, State, StateError, restore, state_of
from driftcal.core.state.storage import opened, read_state, save_state, write_state
from driftcal.tables.columns import Columns

_COLUMNS, _UPDATES, _UNTIL = "columns", "updates", "learned_until"
_LOCK_TIMEOUT = 86_400  # For another update of the same state, in seconds.


class SavedState(NamedTuple):
    """A loaded state file or JSON map. It has metadata only if a replay or an update wrote it."""

    content: Any
    state: State
    columns: Columns | None = None
    updates: State | None = None
    until: float | None = None  # The log's last date, for a calibrator that may have no clock.


def with_metadata(
    calibrator: Saveable,
    columns: Columns | None,
    updates: State | None = None,
    until: float | None = None,
) -> State:
    """A calibrator's state with metadata attached, which `driftcal.load` ignores."""
    state = state_of(calibrator)
    if columns:
        state.parts[_COLUMNS] = State(_COLUMNS, columns.to_dict())
    if until is not None:
        state.parts[_UNTIL] = State(_UNTIL, {"time": until})
    if updates:
        state.parts[_UPDATES] = updates
    return state


def load_saved(path: Place) -> SavedState:
    """Load a state file with its metadata, or a JSON map."""
    with opened(path) as file:
        try:
            if file.peek().lstrip().startswith(b"{"):
                frozen = FrozenMap.from_json(file.read())
                return SavedState(frozen, state_of(frozen))
            state = read_state(file)
            note, updates, until = (state.parts.pop(p, None) for p in (_COLUMNS, _UPDATES, _UNTIL))
            columns = Columns(**note.settings) if note else None
            time = until.settings.get("time") if until else None
            return SavedState(restore(state), state, columns, updates, time)
        except (ValueError, TypeError) as error:
            raise StateError(f"cannot load {path}: {error}") from None


class StateLock:
    """One job's right to replace a state, acquired before the job reads it.

    A local file is locked. Object storage has no lock that ends with a killed job, so an object is
    replaced by a conditional write, only if it is still the version that was read.
    """

    def __init__(self, place: Place) -> None:
        self._place = place
        self._version = place.head() if isinstance(place, Remote) else None

    def save(self, state: State) -> None:
        """Replace the state, or raise if another job has."""
        if isinstance(self._place, Path):
            return save_state(state, self._place)
        write_state(state, content := io.BytesIO())
        try:
            self._version = self._place.put(content.getvalue(), self._version or "create")
        except FileExistsError:
            raise self._lost() from None

    def check(self) -> None:
        """Raise if another job has replaced the state."""
        now = self._place.head() if isinstance(self._place, Remote) else None
        if self._version and self._version["e_tag"] != (now and now["e_tag"]):
            raise self._lost()

    def _lost(self) -> OSError:
        return OSError(f"another job has just replaced {self._place}: run this one again")


@contextmanager
def locked(state: Place, must_exist: bool = True) -> Iterator[StateLock]:
    """Wait for the lock on a state. SQLite provides it: portable, and released if a job dies."""
    if isinstance(state, Remote):
        yield StateLock(state)
        return
    if must_exist:
        state.stat()  # Fail first, so that a missing state leaves no lock file behind.
    lock = (real := state.resolve()).with_name(f".{real.name}.lock")
    try:
        connection = sqlite3.connect(lock, timeout=_LOCK_TIMEOUT)
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        raise OSError(f"cannot lock {lock}: {error}") from None
    with closing(connection):
        yield StateLock(state)
