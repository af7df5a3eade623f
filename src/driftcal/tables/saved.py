"""A saved state, with notes of the columns that it learned from and of the rows that it took."""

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
_LONGEST_WAIT = 86_400  # For another update of the same state, in seconds.


class Saved(NamedTuple):
    """A state file or an exported JSON map. Only a replay or an update leaves notes."""

    content: Any
    state: State
    columns: Columns | None = None
    updates: State | None = None
    until: float | None = None  # The log's last date, for a calibrator that may have no clock.


def noted(
    calibrator: Saveable,
    columns: Columns | None,
    updates: State | None = None,
    until: float | None = None,
) -> State:
    """A state that `driftcal.load` reads like any other."""
    state = state_of(calibrator)
    if columns:
        state.parts[_COLUMNS] = State(_COLUMNS, columns.to_dict())
    if until is not None:
        state.parts[_UNTIL] = State(_UNTIL, {"time": until})
    if updates:
        state.parts[_UPDATES] = updates
    return state


def save_noted(calibrator: Saveable, path: Place, columns: Columns, *notes: Any) -> None:
    """Write such a state, whatever the path held."""
    save_state(noted(calibrator, columns, *notes), path)


def load_noted(path: Place) -> Saved:
    """Read a state with its notes."""
    with opened(path) as file:
        try:
            if file.peek().lstrip().startswith(b"{"):
                frozen = FrozenMap.from_json(file.read())
                return Saved(frozen, state_of(frozen))
            state = read_state(file)
            note, updates, until = (state.parts.pop(p, None) for p in (_COLUMNS, _UPDATES, _UNTIL))
            columns = Columns(**note.settings) if note else None
            time = until.settings.get("time") if until else None
            return Saved(restore(state), state, columns, updates, time)
        except (ValueError, TypeError) as error:
            raise StateError(f"cannot load {path}: {error}") from None


class Claim:
    """One job's right to replace a state, taken before it reads it.

    A file has a lock. An object has none that ends with a killed job, so it is replaced only if it
    is still the one that was read.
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
def claimed(state: Place) -> Iterator[Claim]:
    """Wait for any other update of a file. SQLite's lock is portable, and ends with its process."""
    if isinstance(state, Remote):
        yield Claim(state)
        return
    lock = (real := state.resolve()).with_name(f".{real.name}.lock")
    try:
        connection = sqlite3.connect(lock, timeout=_LONGEST_WAIT)
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        raise OSError(f"cannot lock {lock}: {error}") from None
    with closing(connection):
        yield Claim(state)
