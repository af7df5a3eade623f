"""Binary maps as tables of pieces, the form in which SQL and ONNX look them up."""

from typing import NamedTuple

import numpy as np

from driftcal.core import maps
from driftcal.core.frozen import FrozenMap
from driftcal.core.types import Floats


class Lines(NamedTuple):
    """low + rise·(p - start) / width, in the last piece that starts at or below p.

    A slope, rise / width, would overflow between knots that nearly touch.
    """

    starts: Floats
    widths: Floats
    lows: Floats
    rises: Floats


def lines_of(frozen: maps.LinearMap | maps.BucketRateMap) -> Lines:
    """The pieces of a map that is straight within each. The first starts at 0."""
    if isinstance(frozen, maps.BucketRateMap):
        starts, is_unseen = bucket_starts(frozen.rates.size), frozen.rates < 0
        lows = np.where(is_unseen, starts, frozen.rates)
        return Lines(starts, np.ones(starts.size), lows, is_unseen.astype(np.float64))
    starts = np.union1d([0.0], frozen.knots)
    lows = frozen.calibrate(starts)
    return Lines(starts, np.append(np.diff(starts), 1.0), lows, np.append(np.diff(lows), 0.0))


def bucket_starts(n_buckets: int) -> Floats:
    """The lower edge of each bucket."""
    return np.linspace(0.0, 1.0, n_buckets + 1)[:-1]


def check_frozen(frozen: object) -> None:
    """Refuse anything but a frozen map."""
    if not isinstance(frozen, FrozenMap):
        raise TypeError(
            f"frozen is a {type(frozen).__name__}, not a frozen map: pass calibrator.freeze()"
        )
