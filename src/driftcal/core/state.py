"""State as plain data, and the objects that can be rebuilt from it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

FORMAT = 1
"""Covers the file layout, every kind's settings and arrays, and the tally's grid."""


class StateError(ValueError):
    """A saved state is damaged, is not driftcal's, or comes from a newer release."""


@dataclass(frozen=True)
class State:
    """A snapshot that shares no memory with the object it describes."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values only
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    parts: dict[str, "State"] = field(default_factory=dict)

    def array(self, name: str, dtype: Any, shape: tuple[int | None, ...]) -> NDArray[Any]:
        """A copy of one array, proved safe for kernels. None in `shape` allows any length."""
        if name not in self.arrays:
            raise ValueError(f"array {name!r} is missing")
        array = self.arrays[name]
        fits = array.ndim == len(shape) and all(
            wanted in (None, found) for wanted, found in zip(shape, array.shape, strict=True)
        )
        if not fits or not np.can_cast(array.dtype, dtype, casting="safe"):
            raise ValueError(
                f"array {name!r} is {array.dtype} of shape {array.shape}, "
                f"not {np.dtype(dtype)} of shape {shape}"
            )
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(f"array {name!r} holds NaN")
        return np.array(array, dtype=dtype, order="C")


_KINDS: dict[str, type["Saveable"]] = {}

MODULES_OF_KINDS: dict[str, str] = {}
"""Where to find the kinds that `import driftcal` does not load."""


class Saveable(ABC):
    """Saves, pickles and copies through its `State`. Declared as `class A(Saveable, kind="a")`."""

    __slots__ = ()
    _kind: ClassVar[str]
    _declarer: ClassVar[type["Saveable"]]
    """The class that named the kind, if any did. A user's subclass saves as that one."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None or not hasattr(cls, "_kind"):
            cls._declarer = cls
        if kind is not None:
            cls._kind = kind
            _KINDS[kind] = cls

    @abstractmethod
    def _to_state(self) -> State: ...

    @classmethod
    @abstractmethod
    def _from_state(cls, state: State) -> Self:
        """Rebuild, raising `ValueError`, `TypeError` or `KeyError` on anything amiss."""

    def __reduce__(self) -> tuple[Callable[[State], Self], tuple[State]]:
        return type(self)._from_state, (self._to_state(),)


def state_of(saveable: Saveable) -> State:
    """Snapshot a calibrator, a frozen map or anything else that saves."""
    if not isinstance(saveable, Saveable):
        raise TypeError(f"cannot save a {type(saveable).__name__}: it is not a driftcal object")
    return saveable._to_state()


def restore(state: State) -> Any:
    """Rebuild the object that a state describes."""
    if state.kind in MODULES_OF_KINDS:
        importlib.import_module(MODULES_OF_KINDS[state.kind])
    if state.kind not in _KINDS:
        raise StateError(f"it holds a {state.kind!r}, which needs a newer driftcal")
    try:
        return _KINDS[state.kind]._from_state(state)
    except StateError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise StateError(f"its {state.kind!r} state is damaged: {error}") from error


def check_format(document: Any) -> None:
    """Refuse a manifest that this release cannot read."""
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is not int or number < 1:
        raise StateError("it is not a driftcal state: it has no format number")
    if number > FORMAT:
        raise StateError(
            f"it has format {number}, which is newer than this release reads ({FORMAT}): "
            "upgrade driftcal"
        )
