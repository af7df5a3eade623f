"""What the compiler and the cache need to know of a kernel."""

import functools
from collections.abc import Callable
from typing import Any


class Source(functools.partial[Any]):
    """A Python function, and how to compile it."""

    py_func: Callable[..., Any]
    options: dict[str, Any]
    has_fixed_types = False
