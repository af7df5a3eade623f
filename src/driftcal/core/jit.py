"""The decorators that compile kernels.

Kernels do not check array bounds, so they must only ever see checked input and checked state.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

Function = TypeVar("Function", bound=Callable[..., Any])


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's disk cache, less the half second it spends importing a compiler it will not use."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk costs a recompile, never a forecast.
            super().save_overload(sig, data)


def _compile(function: Function, **options: Any) -> Function:
    if numba.config.DISABLE_JIT:
        return function
    # A callee that stayed a function would run as whichever copy of it was loaded first. Copies
    # round differently, so a restart would not reproduce a state bit for bit.
    shared = {"forceinline": True, "no_cfunc_wrapper": True, "nogil": True, "error_model": "numpy"}
    compiled = numba.njit(**shared, **options)(function)
    with suppress(RuntimeError):  # No folder is writable: compile afresh in each process.
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def kernel(function: Function) -> Function:
    """Compile on first call, with strict IEEE arithmetic."""
    return _compile(function, fastmath=False, _nrt=True)


def loop_kernel(function: Function) -> Function:
    """Compile a hot loop that allocates nothing, so that its arrays need no reference counts.

    Sums may be reordered and fused, which lets them vectorise. NaN and infinity keep their meaning.
    """
    return _compile(function, fastmath={"reassoc", "contract", "nsz"}, _nrt=False)


def formula(function: Function) -> Function:
    """Compile a few lines of arithmetic, in the order written, for kernels to call."""
    return _compile(function, fastmath={"contract"}, _nrt=False)


def with_fixed_types(compiled: Function) -> Function:
    """Skip numba's search for the matching version of a kernel, which can cost more than it does.

    Only for kernels called from Python, whose arrays always have the types they had at first.
    """

    dispatcher: Any = compiled
    entry: Any = None

    def call(*arguments: Any) -> Any:
        nonlocal entry
        if entry is None:
            hints = dispatcher.py_func.__annotations__.values()
            types = (
                numba.float64 if hint is float else numba.typeof(argument)
                for argument, hint in zip(arguments, hints, strict=False)
            )
            entry = dispatcher.compile(tuple(types))
        return entry(*arguments)

    return compiled if numba.config.DISABLE_JIT else cast(Function, call)
