"""One offset for each of many groups, from a single table of sums, shrunk by empirical Bayes.

A group's true offset is 0, or drawn with one of a few spreads. How common each spread is comes from
all the groups together. So where groups are alike none is corrected, and one that truly differs is
corrected even among thousands that do not.
"""

import numpy as np

from driftcal.core.jit import loop_kernel
from driftcal.core.types import Floats
from driftcal.integrations.spark.shrinkage import shrink

_SPREADS = np.array([0.0, 0.1, 0.25, 0.5, 1.2])
_PRIOR_COUNTS = np.array([3.0, 0.3, 0.3, 0.2, 0.1])
_ITERATIONS = 10


def odds_from(pools: Floats) -> Floats:
    """The factor on each group's odds, from its pool of the positive class."""
    events, expected, variance, surprise = pools.T
    negatives = np.stack([events, events - expected, variance, -surprise], axis=1)
    both = np.ascontiguousarray(np.stack([negatives, pools], axis=1))
    shifts, evidence = np.zeros((2, len(pools), 2, _SPREADS.size))
    _shrink_each(shifts, evidence, both)
    likelihoods = np.exp(evidence - evidence.max(axis=2, keepdims=True))

    def posterior(prevalence: Floats) -> Floats:
        joint: Floats = prevalence * likelihoods
        joint /= joint.sum(axis=2, keepdims=True)
        return joint

    counts = _PRIOR_COUNTS
    for _ in range(_ITERATIONS):  # EM. A group's two classes tell no more than one.
        counts = _PRIOR_COUNTS + posterior(counts).sum(axis=(0, 1)) / 2
    mean_shifts = (posterior(counts) * shifts).sum(axis=2)
    odds: Floats = np.exp(mean_shifts[:, 1] - mean_shifts[:, 0])
    return odds


@loop_kernel
def _shrink_each(shifts: Floats, evidence: Floats, pools: Floats) -> None:
    for group in range(len(pools)):
        for k in range(2):
            for i in range(1, _SPREADS.size):
                shifts[group, k, i], evidence[group, k, i] = shrink(pools[group, k], _SPREADS[i])
