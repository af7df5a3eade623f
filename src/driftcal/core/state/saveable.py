"""State as plain data, and the objects that can be rebuilt from it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray


class StateError(ValueError):
    """A saved state is damaged, is not driftcal's, or comes from a newer release."""


@dataclass(frozen=True)
class State:
    """A snapshot that shares no memory with the object it describes."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)  # JSON values only
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)
    parts: dict[str, "State"] = field(default_factory=dict)
    version: int = 1  # Of this kind's schema. Each part has its own.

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
    """Saves, pickles and copies through its `State`.

    Declared as `class A(Saveable, kind="a", version=2)`. The version is 1 unless given. A subclass
    does not inherit the right to save, since it would load as its base.
    """

    __slots__ = ()
    _kind: ClassVar[str]
    _version: ClassVar[int] = 1
    _migrations: ClassVar[dict[int, Callable[[State], State]]] = {}
    """Key n turns a state of version n into version n + 1, or into a later one that it names."""
    _constants: ClassVar[dict[str, NDArray[Any]]] = {}
    """Tables that give the state its meaning. They are saved with it, and must match on loading."""

    def __init_subclass__(cls, kind: str | None = None, version: int = 1) -> None:
        super().__init_subclass__()
        if kind is None:
            return
        # A class may be declared again, as in a notebook, but may not take another's kind.
        owner = _KINDS.get(kind, cls)
        is_reserved = not cls.__module__.startswith(MODULES_OF_KINDS.get(kind, ""))
        if is_reserved or owner.__qualname__ != cls.__qualname__ or is_ours(owner) != is_ours(cls):
            raise ValueError(f"kind {kind!r} is taken: give {cls.__name__} another")
        cls._kind, cls._version, _KINDS[kind] = kind, version, cls
        cls._migrations = vars(cls).get("_migrations", {})

    @abstractmethod
    def _to_state(self) -> State: ...

    @classmethod
    @abstractmethod
    def _from_state(cls, state: State) -> Self:
        """Rebuild, raising `ValueError`, `TypeError` or `KeyError` on anything amiss."""

    @classmethod
    def _upgraded(cls, state: State) -> State:
        """A state of any earlier version as one of this version."""
        if state.version > cls._version:
            raise StateError(
                f"its {state.kind!r} state has version {state.version}, which is newer than this "
                f"release reads ({cls._version}): upgrade driftcal"
            )
        while (version := state.version) < cls._version:
            if version not in cls._migrations:
                raise StateError(f"{cls.__name__} has no migration from version {version}")
            state = cls._migrations[version](state)
            state = replace(state, version=max(state.version, version + 1))
        for name, constant in cls._constants.items():
            saved = state.array(name, constant.dtype, constant.shape)
            if not np.allclose(saved, constant, rtol=1e-12, atol=0):
                raise StateError(f"its {state.kind!r} state was made with other {name}")
        return state

    def _snapshot(self) -> State:
        state = self._to_state()
        return replace(state, arrays=state.arrays | self._constants, version=self._version)

    def _prove_saved(self, state: State) -> None:
        """For a user's class: raise unless the state holds all of this object."""
        restore(state)

    def __reduce__(self) -> Any:
        return type(self)._unpickle, (self._snapshot(),)

    @classmethod
    def _unpickle(cls, state: State) -> Self:
        return cls._from_state(cls._upgraded(state))


def is_ours(cls: type) -> bool:
    """Whether a class is driftcal's own, rather than a user's."""
    return cls.__module__.startswith("driftcal.")


def adding(**constants: Any) -> Callable[[State], State]:
    """A migration that writes down what the earlier version took for granted."""
    arrays = {name: np.array(values) for name, values in constants.items()}
    return lambda state: replace(state, arrays=state.arrays | arrays)


def state_of(saveable: Saveable) -> State:
    """Snapshot a calibrator, a frozen map or anything else that saves."""
    cls = type(saveable)
    if not isinstance(saveable, Saveable):
        raise TypeError(f"cannot save a {cls.__name__}: it is not a driftcal object")
    if is_ours(cls):
        return saveable._snapshot()
    if "_kind" not in vars(cls):
        raise TypeError(
            f"cannot save a {cls.__name__}: it has no kind of its own, so it could not load as "
            f'itself. Declare it as `class {cls.__name__}(..., kind="a_name")`'
        )
    state = saveable._snapshot()
    saveable._prove_saved(state)
    return state


def restore(state: State) -> Any:
    """Rebuild the object that a state describes."""
    if state.kind in MODULES_OF_KINDS:
        importlib.import_module(MODULES_OF_KINDS[state.kind])
    if state.kind not in _KINDS:
        raise StateError(
            f"it holds a {state.kind!r}, a kind that no imported class declares: import the module "
            "that defines it, or upgrade driftcal if a later release wrote it"
        )
    try:
        cls = _KINDS[state.kind]
        return cls._from_state(cls._upgraded(state))
    except StateError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise StateError(f"its {state.kind!r} state is damaged: {error}") from error


def check_format(document: Any, newest: int) -> None:
    """Refuse a manifest that this release cannot read."""
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is not int or number < 1:
        raise StateError("it is not a driftcal state: it has no format number")
    if number > newest:
        raise StateError(
            f"it has format {number}, which is newer than this release reads ({newest}): "
            "upgrade driftcal"
        )
