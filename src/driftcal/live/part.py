"""Saving and restoring the pieces that a live calibrator is made of."""

from typing import ClassVar

import numpy as np

from driftcal.core.state import State, restore, state_of


class Part:
    """A piece whose state is a few attributes. Its owner builds it afresh, then restores it."""

    _arrays: ClassVar[tuple[str, ...]] = ()
    """Numbers and arrays, each of the shape and type that a new part gives it."""

    _parts: ClassVar[tuple[str, ...]] = ()
    """Other parts, and objects that save themselves."""

    def to_state(self) -> State:
        """A snapshot that shares no memory with the part."""
        arrays = {name.lstrip("_"): np.array(getattr(self, name)) for name in self._arrays}
        parts = {}
        for name in self._parts:
            part = getattr(self, name)
            parts[name.lstrip("_")] = part.to_state() if isinstance(part, Part) else state_of(part)
        return State("part", {}, arrays, parts)

    def restore(self, state: State) -> None:
        """Take on a snapshot, raising `ValueError`, `TypeError` or `KeyError` on a misfit."""
        for name in self._arrays:
            fresh = np.asarray(getattr(self, name))
            saved = state.array(name.lstrip("_"), fresh.dtype, fresh.shape)
            setattr(self, name, saved if saved.ndim else saved.item())
        for name in self._parts:
            part, snapshot = getattr(self, name), state.parts[name.lstrip("_")]
            if isinstance(part, Part):
                part.restore(snapshot)
            else:
                require(snapshot.kind == part._kind, f"{name} is of the wrong kind")
                setattr(self, name, restore(snapshot))


def require(holds: object, complaint: str) -> None:
    """Refuse a saved state unless something that kernels rely on holds."""
    if not holds:
        raise ValueError(complaint)
