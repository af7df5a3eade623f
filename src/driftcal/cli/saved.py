"""A saved state, with a note of the columns that it learned from."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from driftcal.cli.options import ScoreScale
from driftcal.core import checks
from driftcal.core.frozen import FrozenMap
from driftcal.core.state import Saveable, State, StateError, restore, state_of
from driftcal.core.storage import read_state, save_state

_PART = "columns"


@dataclass(frozen=True)
class Source:
    """What `apply` reads when it is not told."""

    score: list[str]
    scale: ScoreScale
    segment: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        checks.check_choice(self.scale, "scale", get_args(ScoreScale))
        names = [*self.score, self.segment or "", self.model or ""]
        if not (self.score and all(isinstance(name, str) for name in names)):
            raise ValueError("a column's name is not text")

    def reads(self, columns: Sequence[str]) -> bool:
        """Whether these are its score columns, as a file's header would match them."""
        from driftcal.cli.files.table import folded

        return list(map(folded, columns)) == list(map(folded, self.score))


def save_with_source(calibrator: Saveable, source: Source, path: Path) -> None:
    """Write a state that `driftcal.load` reads like any other."""
    state = state_of(calibrator)
    state.parts[_PART] = State(_PART, asdict(source))
    save_state(state, path)


def load_with_source(path: Path) -> tuple[Any, State, Source | None]:
    """The saved object or exported JSON map, its state, and its source if a replay saved it."""
    with path.open("rb") as file:
        try:
            if file.peek().lstrip().startswith(b"{"):
                frozen = FrozenMap.from_json(file.read())
                return frozen, state_of(frozen), None
            state = read_state(file)
            note = state.parts.pop(_PART, None)
            return restore(state), state, Source(**note.settings) if note else None
        except (ValueError, TypeError) as error:
            raise StateError(f"cannot load {path}: {error}") from None
