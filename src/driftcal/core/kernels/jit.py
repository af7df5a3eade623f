"""The decorators that make kernels. numba is imported when the first of them runs.

Kernels do not check array bounds, so they must only ever see checked input and checked state.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

from driftcal.core.kernels.source import Source

Function = TypeVar("Function", bound=Callable[..., Any])

_MANY = 100_000  # Below this many numbers, NumPy is done before a kernel is read from disk.
_MAY_COMPILE = ContextVar("may_compile", default=True)


class Kernel(Source):
    """A function that is compiled on its first call.

    A `partial` can be pointed at the machine code then, so later calls pass through no Python.
    """

    def __new__(cls, function: Callable[..., Any], **options: Any) -> Self:
        def first_call(*arguments: Any, **keywords: Any) -> Any:
            from driftcal.core.kernels import compiler

            compiled = compiler.entry_point(self, arguments)
            self.__setstate__((compiled, (), None, vars(self)))  # type: ignore[attr-defined]
            return compiled(*arguments, **keywords)

        self = super().__new__(cls, first_call)
        self.py_func, self.options = function, options
        functools.update_wrapper(self, function)
        return self

    @property
    def _numba_type_(self) -> Any:
        """What numba takes this for when another kernel calls it."""
        from driftcal.core.kernels import compiler

        return compiler.callee_type(self)

    def __reduce__(self) -> str:
        return self.py_func.__qualname__


def kernel(function: Function) -> Function:
    """Compile on first call, with strict IEEE arithmetic."""
    return cast(Function, Kernel(function, fastmath=False, _nrt=True))


def loop_kernel(function: Function) -> Function:
    """Compile a hot loop that allocates nothing, so that its arrays need no reference counts.

    Sums may be reordered and fused, which lets them vectorise. NaN and infinity keep their meaning.
    """
    return cast(Function, Kernel(function, fastmath={"reassoc", "contract", "nsz"}, _nrt=False))


def formula(function: Function) -> Function:
    """Compile a few lines of arithmetic, in the order written, for kernels to call."""
    return cast(Function, Kernel(function, fastmath={"contract"}, _nrt=False))


def with_fixed_types(compiled: Function) -> Function:
    """Skip numba's search for the matching version of a kernel, which can cost more than it does.

    Only for kernels called from Python, whose arrays always have the types they had at first.
    """
    cast(Kernel, compiled).has_fixed_types = True
    return compiled


def indivisible(compiled: Function) -> Function:
    """Keep the GIL while a kernel runs, so that no other thread does. See `locking`."""
    cast(Kernel, compiled).options["nogil"] = False
    return compiled


def is_worthwhile(size: int) -> bool:
    """Whether work on `size` numbers that NumPy can also do should go to a kernel.

    A process that only applies frozen maps never pays for importing numba.
    """
    is_at_hand = "driftcal.core.kernels.compiler" in sys.modules
    return (is_at_hand or (size >= _MANY and "numba" in sys.modules)) and _MAY_COMPILE.get()


@contextmanager
def numpy_only() -> Iterator[None]:
    """Leave such work to NumPy, so that its last bit is the same in every process."""
    token = _MAY_COMPILE.set(False)
    try:
        yield
    finally:
        _MAY_COMPILE.reset(token)
