"""Saving and restoring the parts that a live calibrator is made of."""

from typing import Any, ClassVar, TypeVar, get_type_hints

import numpy as np

from driftcal.core.state.saveable import State, restore, state_of

Tuple = TypeVar("Tuple", bound=tuple[Any, ...])


class Stored:
    """A part whose state is a few attributes. Its owner builds it afresh, then restores it.

    The names below are those of the stored format, which a test holds to its written schema.
    """

    _arrays: ClassVar[tuple[str, ...]] = ()
    """Numbers and arrays, each of the shape and type that a new part gives it."""

    _parts: ClassVar[tuple[str, ...]] = ()
    """Other parts, and objects that save themselves, in the order in which they are restored."""

    _optional: ClassVar[tuple[str, ...]] = ()
    """Those of them that an earlier version did not have. They start empty."""

    def to_state(self) -> State:
        """A snapshot that shares no memory with the part."""
        arrays = {name: np.array(getattr(self, name)) for name in self._arrays}
        parts: dict[str, Any] = {name: getattr(self, name) for name in self._parts}
        for name, part in parts.items():
            parts[name] = part.to_state() if isinstance(part, Stored) else state_of(part)
        return State("part", {}, arrays, parts)

    def restore(self, state: State) -> None:
        """Take on a snapshot, raising `ValueError`, `TypeError` or `KeyError` on a misfit."""
        for name in self._arrays:
            fresh = np.asarray(getattr(self, name))
            saved = state.array(name, fresh.dtype, fresh.shape)
            setattr(self, name, saved if saved.ndim else saved.item())
        for name in self._parts:
            if name in self._optional and name not in state.parts:
                continue
            part, snapshot = getattr(self, name), state.parts[name]
            if isinstance(part, Stored):
                part.restore(snapshot)
            else:
                require(snapshot.kind == part._kind, f"{name} is of the wrong kind")
                setattr(self, name, restore(snapshot))


def arrays_of(values: Any) -> State:
    """A snapshot of a named tuple of numbers, arrays and other such tuples."""
    fields = values._asdict().items()
    arrays = {name: np.array(value) for name, value in fields if not isinstance(value, tuple)}
    parts = {name: arrays_of(value) for name, value in fields if isinstance(value, tuple)}
    return State("part", {}, arrays, parts)


def tuple_from(kind: type[Tuple], state: State) -> Tuple:
    """The named tuple that `arrays_of` was given."""
    hints = get_type_hints(kind)
    fields: dict[str, Any] = {
        name: tuple_from(hints[name], part) for name, part in state.parts.items()
    }
    fields |= {name: a.copy() if a.ndim else a.item() for name, a in state.arrays.items()}
    return kind(**fields)


def require(holds: object, complaint: str) -> None:
    """Reject a saved state unless a condition that kernels rely on holds."""
    if not holds:
        raise ValueError(complaint)


def require_between(values: Any, low: float, high: float, name: str) -> None:
    """Refuse saved numbers outside a range, or NaN."""
    require(np.all((values >= low) & (values <= high)), f"{name} is invalid")
