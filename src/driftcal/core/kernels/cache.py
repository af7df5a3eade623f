"""Compiled kernels on disk: one file for each kernel, argument types and processor.

numba's own cache misses a change in a callee or a constant from another file, fails on a damaged
file, and ignores a folder that it cannot write to. Here a file starts with a hash of its contents
and of all that went into the kernel, and a file whose hash is wrong is compiled again.
"""

import functools
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numba
import numpy as np

from driftcal.core.kernels.source import Source
from driftcal.core.state.atomic import writing

_HASH_BYTES = hashlib.sha256().digest_size


def folders() -> list[Path]:
    """Where kernels are looked for. They are written to the first folder that allows it."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "driftcal")]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    beside_package = Path(__file__).parents[2] / "__pycache__"
    return [beside_package, *([Path(users, "driftcal")] if Path(users).is_absolute() else [])]


class KernelCache:
    """Takes the place of a dispatcher's cache.

    It leans on numba's internals to pack and unpack code. Whatever goes wrong there, or with the
    disk, costs a compilation and never a forecast.
    """

    cache_path = None
    unsaved: list[str] = []  # noqa: RUF012
    """Why kernels compiled by this process are not on disk."""

    def __init__(self, kernel: Source, compiler: Any) -> None:
        """`compiler` is whatever else shapes the machine code: values and functions."""
        self._name = f"{kernel.py_func.__module__}.{kernel.py_func.__name__}"
        tools = numba.__version__, np.__version__, numba.config.BOUNDSCHECK, numba.config.OPT
        self._recipe = _as_bytes((kernel, repr(tools), compiler))

    def load_overload(self, signature: Any, context: Any) -> Any:
        for folder in folders():
            with suppress(Exception):
                content = (folder / self._file_name(signature, context)).read_bytes()
                packed = content[_HASH_BYTES:]
                if content[:_HASH_BYTES] == _hash(self._recipe, packed):
                    # Refreshing the whole context, as numba does, would take half a second.
                    numba.core.runtime.rtsys.initialize(context)
                    return numba.core.compiler.CompileResult._rebuild(
                        context, *pickle.loads(packed)
                    )
        _say_it_is_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        for folder in folders():
            try:
                if compiled.library.has_dynamic_globals:
                    raise ValueError("its code holds an address in this process")
                packed = numba.core.serialize.dumps(compiled._reduce())
                folder.mkdir(parents=True, exist_ok=True)
                with writing(folder / self._file_name(signature, compiled.target_context)) as file:
                    file.write(_hash(self._recipe, packed) + packed)
                return
            except Exception as error:
                reason = f"{self._name}: {error}"
        self.unsaved.append(reason)

    def _file_name(self, signature: Any, context: Any) -> str:
        variant = list(map(_describe, signature)), context.codegen().magic_tuple()
        code = _hash(repr(variant).encode()).hex()[:16]
        return f"{self._name}-{code}.{sys.implementation.cache_tag}.nbc"


@functools.cache
def _say_it_is_compiling() -> None:
    with suppress(AttributeError, OSError, ValueError):  # There may be no stderr.
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            print("driftcal: compiling for this machine; later runs start at once", file=sys.stderr)


def _describe(numba_type: Any) -> Any:
    """A type's name leaves out the order of a named tuple's fields."""
    if isinstance(numba_type, numba.types.BaseTuple):
        return str(numba_type), getattr(numba_type, "fields", ()), list(map(_describe, numba_type))
    return str(numba_type)


def _hash(*pieces: bytes) -> bytes:
    return hashlib.sha256(b"".join(b"%d:%b" % (len(piece), piece) for piece in pieces)).digest()


@functools.cache
def _fingerprint(function: Any) -> bytes:
    """A hash of a function's code, and of every function and constant that it names."""
    options = function.options if isinstance(function, Source) else {}
    function = inspect.unwrap(function)
    codes = list(_codes_in(function.__code__))
    names = [name for code in codes for name in code.co_names]
    spaces = [function.__globals__]
    for space in spaces:  # It grows, since `grid.EDGES` names something in another module.
        modules = (space[name] for name in names if isinstance(space.get(name), ModuleType))
        ours = (vars(module) for module in modules if module.__name__.startswith("driftcal"))
        spaces.extend(each for each in ours if not any(each is known for known in spaces))
    named = [space[name] for space in spaces for name in names if name in space]
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    others = [value for value in named if getattr(value, "__wrapped__", value) is not function]
    return _as_bytes((codes, others, enclosed, function.__defaults__, list(options.items())))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _as_bytes(value: Any) -> bytes:
    """The same bytes for the same value, in any process and wherever the package is installed."""
    if isinstance(value, tuple | list):
        return _hash(repr(getattr(value, "_fields", ())).encode(), *map(_as_bytes, value))
    if isinstance(value, set | frozenset):
        return _hash(*sorted(map(_as_bytes, value)))
    if isinstance(value, np.ndarray):
        return _hash(repr((value.dtype, value.shape)).encode(), value.tobytes())
    if isinstance(value, CodeType):
        return _hash(value.co_code, _as_bytes((value.co_consts, value.co_names, value.co_varnames)))
    if isinstance(value, ModuleType | type):
        return repr((value.__name__, getattr(value, "_fields", ()))).encode()
    if callable(value) and inspect.isroutine(function := inspect.unwrap(value)):
        is_library = str(getattr(function, "__module__", "")).partition(".")[0] in (
            "numba",
            "numpy",
        )
        is_python = inspect.isfunction(function) and not is_library
        return _fingerprint(value) if is_python else function.__name__.encode()
    return repr(value).encode()
