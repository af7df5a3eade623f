"""Checking inside a kernel whether an argument is an array that needs no conversion.

Asking the same from Python takes longer than most one-row steps. A kernel with fixed types takes an
argument hinted as `object` just as it came: see `plain_lowering`. It must be `indivisible`.
"""

import numpy as np

from driftcal.core.types import Floats


def if_plain(given: object) -> Floats:
    """A contiguous, writeable float64 array of one axis as it is, and anything else as empty."""
    if type(given) is np.ndarray and given.dtype is np.dtype(np.float64) and given.ndim == 1:
        return given if given.flags.carray else np.empty(0)
    return np.empty(0)
