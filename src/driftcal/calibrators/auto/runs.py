"""Keeping a passing run of one class out of what the slower multiclass experts learn.

During a run a bias toward its class lowers the loss, but by the time late outcomes show that, the
run is over. Bayes' rule says just what a change in class shares does: it multiplies each class's
odds by its present share over its usual one. An expert that is granted this tilt while it learns
has only the model's own errors left to explain, and those outlast the run. It forecasts untilted.
"""

from typing import NamedTuple

import numpy as np

from driftcal.calibrators.auto.hedging import RUN
from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.mathematics import exp
from driftcal.core.types import Floats

_USUAL = 10 * RUN  # A change in shares that lasts for about this many events becomes the usual.
_MOST_TILT = 0.99  # So that a run never rules a class out.


class Runs(NamedTuple):
    """Fading counts of each class, over a run's length and over many runs."""

    recent: Floats
    usual: Floats


def new_runs(n_classes: int) -> Runs:
    """The counts before any row."""
    return Runs(np.zeros(n_classes), np.zeros(n_classes))


@loop_kernel
def count_class(runs: Runs, true_class: int, weight: float) -> None:
    """Count one outcome."""
    recent_kept, usual_kept = exp(-weight / RUN), exp(-weight / _USUAL)
    for k in range(runs.recent.size):
        runs.recent[k] *= recent_kept
        runs.usual[k] *= usual_kept
    runs.recent[true_class] += RUN * (1.0 - recent_kept)
    runs.usual[true_class] += _USUAL * (1.0 - usual_kept)


@loop_kernel
def tilt_into(tilt: Floats, runs: Runs, burstiness: float) -> None:
    """tilt = 1 - b + b·(recent share / usual share), with b the burstiness.

    The usual shares start from one run of each class, so that a stream's first run is a run too.
    """
    recent, usual, strength = 1e-300, RUN * tilt.size, min(burstiness, _MOST_TILT)
    for k in range(tilt.size):
        recent, usual = recent + runs.recent[k], usual + runs.usual[k]
    for k in range(tilt.size):
        ratio = (runs.recent[k] / recent) / ((runs.usual[k] + RUN) / usual)
        tilt[k] = 1.0 - strength + strength * ratio
