"""Rows by the size of their forecasts, which shows whether those spread as they should.

Errors in the higher and the lower forecasts can cancel in the whole. So each half is a place of its
own, which like a cell is off only by what it does not share with the other.
"""

import math

import numpy as np

from driftcal.core.jit import formula, loop_kernel
from driftcal.core.mathematics import scale_odds
from driftcal.core.types import Floats
from driftcal.live.monitor.runs import EVENTS, EXPECTED, OBSERVED, SHARED, TIME

_SIDE = 12  # Bands on each side of a half. Each has twice the odds of the last.
CENTRES = np.log(2) * (np.arange(-_SIDE, _SIDE) + 0.5)
"""Of the bands, in log-odds."""

_MEMORY = 0.9  # Of the pivot, for each step.


@formula
def band_of(q: float) -> int:
    """A forecast's band, from the binary exponent of its odds."""
    odds = min(max(q / (1.0 - q + 1e-30), 0.5**_SIDE), 2.0 ** (_SIDE - 1))
    return int((np.float64(odds).view(np.int64) >> 52) - 1023 + _SIDE)


@loop_kernel
def pay_halves(halves: Floats, pivots: Floats, bands: Floats, time: float) -> None:
    """Add a step's bands to the lower and the higher half, parted at their mean log-odds."""
    for k in range(len(bands)):
        for about in range(2):
            own, pivot = bands[k, about], pivots[k, about]
            odds = shared_odds(own)
            pivot[0], pivot[1] = _MEMORY * pivot[0], _MEMORY * pivot[1]
            for band in range(len(own)):
                if own[band, EVENTS] > 0.0:
                    variance = own[band, EXPECTED] * (1.0 - own[band, EXPECTED] / own[band, EVENTS])
                    pivot[0], pivot[1] = pivot[0] + variance * CENTRES[band], pivot[1] + variance
            for band in range(len(own)):
                events = own[band, EVENTS]
                if events > 0.0:
                    half = halves[1 if CENTRES[band] * pivot[1] > pivot[0] else 0, k, about]
                    for column in range(SHARED):
                        half[column] += own[band, column]
                    half[SHARED] += events * scale_odds(own[band, EXPECTED] / events, odds)
                    half[TIME] += events * time


@formula
def shared_odds(bands: Floats) -> float:
    """The factor on all the odds that brings the expected count near the observed."""
    odds = 1.0
    for _ in range(4):
        surprise, information = 0.0, 1e-9
        for band in bands:
            if band[EVENTS] > 0.0:
                q = scale_odds(band[EXPECTED] / band[EVENTS], odds)
                surprise += band[OBSERVED] - band[EVENTS] * q
                information += band[EVENTS] * q * (1.0 - q)
        odds *= math.exp(min(max(surprise / information, -1.5), 1.5))
    return odds
