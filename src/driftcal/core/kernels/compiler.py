"""Turning kernels into machine code. Only this module and the cache import numba."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.compiler import Compiler

from driftcal.core.kernels import lanes_lowering, plain_lowering
from driftcal.core.kernels.cache import KernelCache
from driftcal.core.kernels.source import Source

# A callee that stayed a function would run as whichever copy of it was loaded first. Copies round
# differently, so a restart would not reproduce a state bit for bit.
_OPTIONS = {"forceinline": True, "no_cfunc_wrapper": True, "nogil": True, "error_model": "numpy"}
_LOWERINGS = lanes_lowering.register, plain_lowering.register
_HINTED = {float: numba.float64, object: plain_lowering.OBJECT}

lanes_lowering.register()
plain_lowering.register()


def entry_point(kernel: Source, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """What Python should call from now on, given the first call's arguments."""
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(kernel.py_func)  # Machine code does not warn either.
    dispatcher: Any = numba.njit(**_OPTIONS | kernel.options)(kernel.py_func)
    dispatcher._cache = KernelCache(kernel, (repr(_OPTIONS), _LOWERINGS))
    if kernel.has_fixed_types:
        hints = kernel.py_func.__annotations__.values()
        types = (
            _HINTED[hint] if hint is float or hint is object else numba.typeof(argument)
            for argument, hint in zip(arguments, hints, strict=False)
        )
        _KEPT_ALIVE.append(dispatcher)
        dispatcher = dispatcher.compile(tuple(types))
    return dispatcher  # type: ignore[no-any-return]


_KEPT_ALIVE: list[Any] = []  # A dispatcher owns the code that its entry points run.


@functools.cache
def callee_type(kernel: Source) -> Any:
    """The kernel for other kernels to inline. It needs no wrapper for Python, and no cache."""
    options = {**_OPTIONS, **kernel.options, "no_cpython_wrapper": True}
    _KEPT_ALIVE.append(callee := numba.njit(**options, pipeline_class=_Inlined)(kernel.py_func))
    return numba.typeof(callee)


class _Inlined(Compiler):  # type: ignore[misc]
    """Leaves a callee to be optimised as part of its caller, which saves a third of the time.

    numba would optimise it and emit its code, and then again for each caller above it. A release
    of numba without the method replaced here compiles as usual.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        library = self.state.library = self.state.targetctx.codegen().create_library("callee")

        def emit_nothing() -> None:
            for function in library.get_defined_functions():
                if any(b"alwaysinline" in attribute for attribute in function.attributes):
                    function.linkage = "available_externally"

        library._optimize_final_module = emit_nothing
