"""A cut-off that meets a goal, with a guarantee that holds in finite samples.

Each goal asks that good / (good + bad) be at least some share. Cut-offs are tested one after
another, from the safest, and the last to pass is taken: fixed-sequence testing, as in Learn then
Test (Angelopoulos and others, 2021). Each test is Clopper and Pearson's. The order and the levels
never depend on the labels, and the levels add up to 1 - confidence.
"""

import bisect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, betaincinv, logit

from driftcal.core import checks
from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.mathematics import weight_at
from driftcal.core.sampling import check_sampling
from driftcal.core.types import Floats, Ints
from driftcal.metrics.intervals import UPPER_QUANTILE, Estimate
from driftcal.metrics.rows import check_rows

__all__ = ["threshold"]

MEASURES = ("precision", "recall", "false_positive_rate", "alert_rate")
TINY = 1e-300  # Keeps a share of nothing at 0.

_HITS, _ALARMS, _MISSES, _PASSES = range(4)
_GOOD_AND_BAD = {
    "precision": ([_HITS], [_ALARMS]),
    "recall": ([_HITS], [_MISSES]),
    "false_positive_rate": ([_PASSES], [_ALARMS]),
    "alert_rate": ([_MISSES, _PASSES], [_HITS, _ALARMS]),
}
_BUCKETS, _WIDEST_ODDS = 2**14, 2.0**56
_POSITIVES, _NEGATIVES, _POSITIVE_VARIANCE, _NEGATIVE_VARIANCE, _LEAST_SCORE, _HEAVIEST = range(6)
_CUTS_PER_LOGIT = 64  # Of the share of rows that are acted on.
_MAIN_LEVEL = 0.9  # The share of 1 - confidence that goes to the likeliest start.
_MOST_MORE = 1000  # Times the labels that there are.


class Goal(NamedTuple):
    """At least so much precision or recall, or at most so high a rate."""

    measure: str
    target: float
    confidence: float

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Goal":
        """From one of `MEASURES` and perhaps a "confidence". None is not given."""
        asked = {name: value for name, value in given.items() if value is not None}
        confidence = checks.check_real(asked.pop("confidence", 0.95), "confidence", 0.5, 1 - 1e-9)
        if len(asked) != 1 or not asked.keys() <= set(MEASURES):
            raise ValueError(f"a goal has one of {', '.join(MEASURES)}, and not {sorted(asked)}")
        ((measure, target),) = asked.items()
        return cls(measure, checks.check_real(target, measure, 1e-12, 1 - 1e-12), confidence)

    @classmethod
    def asked(cls, *given: float | None) -> "Goal":
        """From a value or None for each of `MEASURES`, and then the confidence."""
        return cls.of(dict(zip((*MEASURES, "confidence"), given, strict=True)))

    @property
    def is_floor(self) -> bool:
        """Whether more is better."""
        return self.measure in MEASURES[:2]

    @property
    def share(self) -> float:
        """The least that good / (good + bad) may be."""
        return self.target if self.is_floor else 1 - self.target

    def __str__(self) -> str:
        limit = "least" if self.is_floor else "most"
        return f"{self.measure.replace('_', ' ')} of at {limit} {100 * self.target:.6g}%"


class Performance(NamedTuple):
    """What acting from some cut-off gives. A rate of no events is NaN."""

    precision: Estimate
    recall: Estimate
    false_positive_rate: Estimate
    alert_rate: Estimate


class Threshold(NamedTuple):
    """A cut-off, and what acting on `p >= value` gives.

    Attributes:
        value: Infinite if no cut-off is known to meet the goal. For recall it is then 0.
        labels_needed: In that case, how many more labels would be likely to give one; None if the
            goal seems out of reach. Otherwise 0.
        note: What the result rests on, or why there is none.
    """

    value: float
    precision: Estimate
    recall: Estimate
    false_positive_rate: Estimate
    alert_rate: Estimate
    labels_needed: int | None
    note: str


class Counts(NamedTuple):
    """By cut-off: the weight of some rows, its variance, and the most that one more may weigh.

    A confusion matrix has a line of each for true and false positives, and false and true
    negatives.
    """

    total: Floats
    variance: Floats
    largest: Floats

    def at(self, cuts: Any) -> "Counts":
        """For some of the cut-offs."""
        return Counts._make(each[..., cuts] for each in self)

    def sides(self, measure: str) -> tuple["Counts", "Counts"]:
        """The cells of a confusion matrix that are good for a measure, and those that are bad."""
        good, bad = (
            Counts(self.total[own].sum(0), self.variance[own].sum(0), self.largest[own].max(0))
            for own in _GOOD_AND_BAD[measure]
        )
        return good, bad


def threshold(
    y: ArrayLike,
    p: ArrayLike,
    *,
    precision: float | None = None,
    recall: float | None = None,
    false_positive_rate: float | None = None,
    alert_rate: float | None = None,
    confidence: float = 0.95,
    sample_weight: ArrayLike | None = None,
    sampling_weight: ArrayLike | None = None,
) -> Threshold:
    """The cut-off on `p` that meets one goal with some confidence, from labelled rows.

    The rows must be a random sample of those to be decided, and `p` need not be calibrated. With a
    column for each class, the decision is to accept the top label. With unequal sampling weights
    the confidence is approximate.

    >>> y, p = [0, 1] * 100 + [1] * 100, [0.6] * 200 + [0.9] * 100
    >>> threshold(y, p, precision=0.95).value
    0.9
    >>> threshold(y[-30:], p[-30:], precision=0.95).labels_needed
    29
    """
    goal = Goal.asked(precision, recall, false_positive_rate, alert_rate, confidence)
    outcomes, scores, repeats = check_rows(y, p, sample_weight)
    if not len(scores):
        raise ValueError("y and p are empty: a threshold needs labelled rows")
    if scores.ndim == 2:
        top, scores = scores.argmax(axis=1), scores.max(axis=1)
        outcomes = 1.0 * (outcomes == top if outcomes.ndim == 1 else outcomes[range(top.size), top])
    weights, sampling = check_sampling(sampling_weight, repeats, scores.size)
    cuts, matrix = _by_cut(outcomes, scores, weights, sampling)
    needed: int | None = 0
    if chosen := _last_to_pass(goal, cuts, matrix):
        value = float(cuts[chosen])
        note = f"It holds with {100 * goal.confidence:.9g}% confidence for rows like these."
    else:
        value, chosen = (0.0, -1) if goal.measure == "recall" else (math.inf, 0)
        needed = _labels_needed(goal, cuts, matrix, repeats.sum() if repeats.size else scores.size)
        note = shortfall(goal, needed)
    return Threshold(value, *performance_at(*[matrix.at([chosen])] * 3), needed, note)


def confusion(acted: Floats, rest: Floats) -> Floats:
    """The four cells by cut-off, from the positives and negatives that each adds to the last.

    Rows count as in `acted` where they are acted on, and elsewhere as in `rest`.
    """
    below = np.pad(rest[:, :0:-1].cumsum(axis=1)[:, ::-1], [(0, 0), (0, 1)])
    return np.vstack([acted.cumsum(axis=1), below])


def thinned(weights: Floats) -> Ints:
    """Where runs of falling scores start, so that cut-offs are few, and finest at the two ends."""
    above = weights.cumsum()
    steps = np.floor(_CUTS_PER_LOGIT * logit((above / above[-1]).clip(1e-15, 1 - 1e-15)))
    return np.flatnonzero(np.diff(steps, prepend=-np.inf))


def p_value(good: Counts, bad: Counts, share: float) -> Floats:
    """Of the hypothesis that good / (good + bad) is under a share."""
    shapes, ratio = _as_gammas(good, bad)
    return np.where(good.total > 0, betainc(*shapes, share / (share + (1 - share) * ratio)), 1.0)


def performance_at(middle: Counts, worst: Counts, best: Counts) -> Performance:
    """From confusion matrices at one cut-off: for the values, and for each end of the intervals."""

    def lower_bound(good: Counts, bad: Counts) -> float:
        shapes, ratio = _as_gammas(good, bad)
        share = betaincinv(*shapes, 1 - UPPER_QUANTILE) * (good.total > 0)
        return float((share * ratio / (share * ratio + (1 - share)))[0])

    def estimate(measure: str) -> Estimate:
        good, bad = (float(side.total[0]) for side in middle.sides(measure))
        if not good + bad:
            return Estimate(math.nan, 0.0, 1.0)
        low, rest = lower_bound(*worst.sides(measure)), lower_bound(*best.sides(measure)[::-1])
        if measure in MEASURES[:2]:
            return Estimate(good / (good + bad), low, 1 - rest)
        return Estimate(bad / (good + bad), rest, 1 - low)

    return Performance(*map(estimate, MEASURES))


def shortfall(goal: Goal, needed: int | None) -> str:
    """Why there is no cut-off."""
    if needed is None:
        return f"On what is known so far, no cut-off reaches the {goal}."
    return f"There are too few labels to show the {goal}. About {needed:,} more may be enough."


def _as_gammas(good: Counts, bad: Counts) -> tuple[tuple[Floats, Floats], Floats]:
    """The shapes of two gamma variables with these means and variances, and their scales' ratio.

    One more bad row of the largest weight is added first (Fay and Feuer, 1997). With equal weights
    that gives Clopper and Pearson's test exactly.
    """
    total = bad.total + bad.largest
    good_scale = np.divide(good.variance, good.total, out=np.ones(total.size), where=good.total > 0)
    good_scale, bad_scale = good_scale + TINY, (bad.variance + bad.largest**2) / total
    return (good.total / good_scale + TINY, total / bad_scale), good_scale / bad_scale


def _by_cut(
    outcomes: Any, scores: Floats, weights: Floats, sampling: Floats
) -> tuple[Floats, Counts]:
    """Falling cut-offs from infinity, and the confusion matrix at each.

    Scores are pooled in buckets that are even in log-odds, so ties stay together with no sort.
    """
    ends = np.array([scores.min(), scores.max()])
    keys = np.clip(ends / (1 - ends + 1 / _WIDEST_ODDS), 1 / _WIDEST_ODDS, None).view(np.int64)
    shift = (int(keys[1] - keys[0]) // _BUCKETS).bit_length()
    buckets = np.zeros((_BUCKETS + 1, 6))
    buckets[:, _LEAST_SCORE] = np.inf
    _pool(buckets, outcomes, scores, weights, sampling, int(keys[1]), shift)
    buckets = buckets.compress(buckets[:, _LEAST_SCORE] < np.inf, axis=0)
    if not buckets.size:
        raise ValueError("every row has a weight of 0")
    starts = thinned(buckets[:, _POSITIVES] + buckets[:, _NEGATIVES])
    cuts = np.append(np.inf, np.minimum.reduceat(buckets[:, _LEAST_SCORE], starts))
    sums = np.pad(np.add.reduceat(buckets[:, :_LEAST_SCORE], starts).T, [(0, 0), (1, 0)])
    totals, variances = (confusion(each, each) for each in np.split(sums, 2))
    heaviest = np.maximum.reduceat(buckets[:, _HEAVIEST], starts)
    heaviest = np.append(1, np.maximum.accumulate(heaviest))
    # Sampling may depend on the outcome, so a missing row may be as heavy as the first of its kind.
    firsts = [heaviest[(cell > 0).argmax() or -1] for cell in totals[:_MISSES]]
    largest = np.maximum.outer([*firsts, heaviest[-1], heaviest[-1]], heaviest)
    return cuts, Counts(totals, variances, largest)


def _last_to_pass(goal: Goal, cuts: Floats, matrix: Counts) -> int:
    """The index of a cut-off, or 0 if none passes.

    A test that passes hands its level on to the next. After one that fails, testing starts again
    wherever some level was set aside: the fallback procedure (Wiens, 2003).
    """
    order = np.arange(1, cuts.size)[:: -1 if goal.measure == "recall" else 1]
    good, bad = matrix.at(order).sides(goal.measure)
    levels = np.zeros(order.size)
    if goal.measure == "precision":
        np.add.at(levels, *_starts(goal, cuts[order], good, bad))
    else:
        levels[0] = 1 - goal.confidence
    chosen, level = 0, 0.0
    tests = order.tolist(), levels.tolist(), p_value(good, bad, goal.share).tolist()
    for place, own, p in zip(*tests, strict=True):
        chosen, level = (place, level + own) if p < level + own else (chosen, 0.0)
    return chosen


def _starts(goal: Goal, cuts: Floats, good: Counts, bad: Counts) -> tuple[Ints, Floats]:
    """Where tests of precision start, and their levels. The top few rows are too few to pass.

    The main start has rows enough to forgive two errors, as far as the scores claim to be that
    precise, and a quarter of all those that do. In case they mislead, there is another wherever the
    rows have grown fourfold.
    """
    rows = (good.total + bad.total) / bad.largest  # Counted in errors of the largest weight.
    alpha, claimed = 1 - goal.confidence, rows[cuts >= goal.target].max(initial=0)
    enough = [_fewest(goal.share, _MAIN_LEVEL * alpha, errors) for errors in range(3)]
    main = max(enough[0], float(claimed) / 4, *(n for n in enough if n <= claimed))
    others = 2.0 * enough[0] * 4.0 ** np.arange(32)
    sizes = np.append(main, others[: max((others <= rows.max()).sum(), 1)])
    places = np.maximum.accumulate(rows).searchsorted(sizes - 1e-6).clip(0, rows.size - 1)
    shares = np.append(_MAIN_LEVEL, np.full(sizes.size - 1, (1 - _MAIN_LEVEL) / (sizes.size - 1)))
    return places, alpha * shares


def _fewest(share: float, level: float, errors: int) -> int:
    """The fewest rows in which so many errors still pass."""

    def passes(n: int) -> bool:
        return bool(betainc(n - errors, errors + 1, share) < level)

    sizes = range(errors + 1, int(100 / (1 - share)))
    return sizes[bisect.bisect(sizes, False, key=passes)]


def _labels_needed(goal: Goal, cuts: Floats, matrix: Counts, n_labels: float) -> int | None:
    """If further labels had the same shares. The top few rows may be all right by luck."""
    good, bad = matrix.sides(goal.measure)
    rows = (good.total + bad.total) / bad.largest
    fewest = _fewest(goal.share, 1 - goal.confidence, 0)
    is_fair = (rows >= min(fewest, rows.max() / 4)) | (cuts == np.inf)
    cuts, (total, variance, largest) = cuts[is_fair], matrix.at(is_fair)

    def passes(more: int) -> bool:
        growth = 1 + more / n_labels
        return _last_to_pass(goal, cuts, Counts(growth * total, growth * variance, largest)) > 0

    sizes = np.unique(np.geomspace(1, _MOST_MORE * max(n_labels, fewest), 1024).round()).tolist()
    return int(sizes[bisect.bisect(sizes, False, key=passes)]) if passes(sizes[-1]) else None


@loop_kernel
def _pool(
    buckets: Floats,
    outcomes: Floats,
    scores: Floats,
    weights: Floats,
    sampling: Floats,
    top: int,
    shift: int,
) -> None:
    """Add each row to its bucket. The bits of a positive float rise with its logarithm."""
    for row in range(scores.size):
        p, y = scores[row], outcomes[row]
        weight, stands_for = weight_at(weights, row), weight_at(sampling, row)
        odds = np.float64(max(p / (1.0 - p + 1.0 / _WIDEST_ODDS), 1.0 / _WIDEST_ODDS))
        own = min(max(top - int(odds.view(np.int64)), 0) >> shift, _BUCKETS)
        if weight:
            buckets[own, _POSITIVES] += weight * y
            buckets[own, _NEGATIVES] += weight * (1.0 - y)
            buckets[own, _POSITIVE_VARIANCE] += weight * stands_for * y
            buckets[own, _NEGATIVE_VARIANCE] += weight * stands_for * (1.0 - y)
            buckets[own, _LEAST_SCORE] = min(buckets[own, _LEAST_SCORE], p)
            buckets[own, _HEAVIEST] = max(buckets[own, _HEAVIEST], stands_for)
