"""Names for the array types that checked input has."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Indices = NDArray[np.uint32]  # Unsigned, so that indexing needs no test for negative positions.

Scale = Literal["logits", "probabilities"]
"""What the columns of a multiclass score hold."""

Inputs = Literal["binary", "logits", "probabilities"]
"""What a calibrator takes: one probability a row, or one column a class on a `Scale`."""
