"""Turning kernels into machine code. Only this module, the cache and the lowerings import numba."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import extending, types

from driftcal.core.kernels import lanes_lowering, pipeline, plain_lowering
from driftcal.core.kernels.cache import KernelCache
from driftcal.core.kernels.source import Source

# A callee that stayed a function would run as whichever copy of it was loaded first. Copies round
# differently, so a restart would not reproduce a state bit for bit.
_OPTIONS = {"forceinline": True, "no_cfunc_wrapper": True, "nogil": True, "error_model": "numpy"}
_CODE_GENERATORS = (
    lanes_lowering.register,
    plain_lowering.register,
    pipeline.with_inline_builtins,
    pipeline.EntryPoint.define_pipelines,
)
_HINTED = {float: numba.float64, object: plain_lowering.OBJECT}
_KEPT_ALIVE: list[Any] = []  # A dispatcher owns the code that its entry points run.

lanes_lowering.register()
plain_lowering.register()


def entry_point(kernel: Source, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """What Python should call from now on, given the first call's arguments."""
    if numba.config.DISABLE_JIT:
        return np.errstate(all="ignore")(kernel.py_func)  # Machine code does not warn either.
    dispatcher = _dispatcher(kernel, pipeline_class=pipeline.EntryPoint)
    dispatcher._cache = KernelCache(kernel, (repr(_OPTIONS), _CODE_GENERATORS))
    if kernel.has_fixed_types:
        hints = kernel.py_func.__annotations__.values()
        signature = (
            _HINTED[hint] if hint is float or hint is object else numba.typeof(argument)
            for argument, hint in zip(arguments, hints, strict=False)
        )
        dispatcher = dispatcher.compile(tuple(signature))
    return dispatcher  # type: ignore[no-any-return]


@functools.cache
def callee_type(kernel: Source) -> Any:
    """The kernel for other kernels to inline. It needs no wrapper for Python, and no cache."""
    return _Callee(_dispatcher(kernel, pipeline_class=pipeline.Inlined, no_cpython_wrapper=True))


def _dispatcher(kernel: Source, **options: Any) -> Any:
    function = pipeline.with_inline_builtins(kernel.py_func)
    _KEPT_ALIVE.append(numba.njit(**_OPTIONS | kernel.options | options)(function))
    return _KEPT_ALIVE[-1]


class _Callee(types.Dispatcher):  # type: ignore[misc]
    """numba would compile a callee again for each constant that it is passed."""

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        return super().get_call_type(context, tuple(map(types.unliteral, arguments)), keywords)


extending.register_model(_Callee)(extending.models.OpaqueModel)
