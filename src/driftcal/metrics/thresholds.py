"""A cut-off that meets a goal, with a guarantee that holds in finite samples.

Each goal asks that good / (good + bad) be at least some share. Cut-offs are tested one after
another, from the safest, and the last to pass is taken: fixed-sequence testing, as in Learn then
Test (Angelopoulos and others, 2021). The order never depends on the labels, so the chance that the
result misses its goal is at most that of one test. Each test is Clopper and Pearson's.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

from driftcal.core import checks
from driftcal.core.jit import loop_kernel
from driftcal.core.mathematics import weight_at
from driftcal.core.sampling import check_sampling
from driftcal.core.types import Floats
from driftcal.metrics.intervals import UPPER_QUANTILE, Estimate
from driftcal.metrics.rows import check_rows

MEASURES = ("precision", "recall", "false_positive_rate", "alert_rate")

_BUCKETS, _MOST_CUTS = 2**15, 1000
_WIDEST_ODDS = 2.0**56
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
    """For each cut-off: the weights of some rows, their squares, and the largest that may be."""

    total: Floats
    squares: Floats
    largest: Floats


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
    column for each class, the decision is to accept the top label.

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
    cuts, sums, largest = _by_cut(outcomes, scores, weights, sampling)
    parts = confusion(sums[0], sums[1]), confusion(sums[2], sums[3])
    # Among the rows that are acted on, and among the rest.
    most = np.maximum.accumulate(largest), np.append(np.maximum.accumulate(largest[:0:-1])[::-1], 1)

    def counts(measure: str) -> tuple[Counts, Counts]:
        heaviest = most[0] if measure == "precision" else np.maximum(*most)
        totals, squares = (each[measure] for each in parts)
        return Counts(totals[0], squares[0], heaviest), Counts(totals[1], squares[1], heaviest)

    good, bad = counts(goal.measure)
    order = _order(goal, cuts, good, bad)
    fails = np.append(lower_bound(good, bad, goal.confidence)[order] < goal.share, True)
    needed: int | None
    if n_passed := int(fails.argmax()):
        chosen, needed = int(order[n_passed - 1]), 0
        note = f"It holds with {goal.confidence:.0%} confidence for rows that are like these."
    else:
        chosen, needed = -(goal.measure == "recall"), _needed(goal, good, bad, scores.size)
        note = shortfall(goal, needed)
    value = float(cuts[chosen]) if n_passed or not chosen else 0.0
    estimates = [estimate(measure, *counts(measure), chosen) for measure in MEASURES]
    return Threshold(value, *Performance(*estimates), needed, note)


def confusion(positives: Floats, negatives: Floats) -> dict[str, tuple[Floats, Floats]]:
    """Each measure's good and bad by cut-off, from what each cut-off adds to the one before."""
    hits, alarms = positives.cumsum(), negatives.cumsum()
    misses, passes = (hits[-1] - hits).clip(0), (alarms[-1] - alarms).clip(0)
    pairs = (hits, alarms), (hits, misses), (passes, alarms), (misses + passes, hits + alarms)
    return dict(zip(MEASURES, pairs, strict=True))


def lower_bound(good: Counts, bad: Counts, confidence: float) -> Floats:
    """Of good / (good + bad). With equal weights it is Clopper and Pearson's.

    Otherwise each total is taken for a gamma variable with its mean and variance, after one more
    bad row of the largest weight (Fay and Feuer, 1997).
    """
    total, squares = bad.total + bad.largest, bad.squares + bad.largest**2
    scales = (good.squares + 1e-300) / (good.total + 1e-300), squares / total
    share = betaincinv(good.total / scales[0] + 1e-300, total / scales[1], 1 - confidence)
    bound: Floats = share * scales[0] / (share * scales[0] + (1 - share) * scales[1])
    return np.where(good.total > 0, bound, 0.0)


def estimate(measure: str, good: Counts, bad: Counts, cut: int) -> Estimate:
    """A measure at one cut-off."""
    good, bad = (Counts(*(column[[cut]] for column in each)) for each in (good, bad))
    if measure not in MEASURES[:2]:
        good, bad = bad, good
    if not (total := good.total[0] + bad.total[0]):
        return Estimate(math.nan, 0.0, 1.0)
    low, rest = (lower_bound(*pair, UPPER_QUANTILE).item() for pair in ((good, bad), (bad, good)))
    return Estimate(float(good.total[0] / total), low, 1 - rest)


def shortfall(goal: Goal, needed: int | None) -> str:
    """Why there is no cut-off."""
    if needed is None:
        return f"No cut-off reaches a {goal}, and more labels are unlikely to change that."
    return f"Too few labels show a {goal}. About {needed:,} more would be likely to."


def _by_cut(
    outcomes: Any, scores: Floats, weights: Floats, sampling: Floats
) -> tuple[Floats, Floats, Floats]:
    """Falling cut-offs from infinity, what each adds to four sums, and its largest weight.

    Scores are pooled in buckets that are even in log-odds, so ties stay together with no sort.
    """
    ends = np.array([scores.min(), scores.max()])
    keys = np.clip(ends / (1 - ends + 1 / _WIDEST_ODDS), 1 / _WIDEST_ODDS, None).view(np.int64)
    shift = (int(keys[1] - keys[0]) // _BUCKETS).bit_length()
    buckets = np.zeros((_BUCKETS + 1, 6))
    buckets[:, 4] = np.inf
    _pool(buckets, outcomes, scores, weights, sampling, int(keys[1]), shift)
    buckets = buckets[buckets[:, 0] + buckets[:, 1] > 0]
    if not buckets.size:
        raise ValueError("every row has a weight of 0")
    if len(buckets) > _MOST_CUTS:  # Finest at the two ends.
        half = np.geomspace(1, len(buckets) / 2, _MOST_CUTS // 2).astype(int) - 1
        starts = np.unique(np.append(half, len(buckets) - 1 - half))
        joins = (*[np.add] * 4, np.minimum, np.maximum)
        buckets = np.array([f.reduceat(c, starts) for f, c in zip(joins, buckets.T, strict=True)]).T
    columns = np.vstack([[0, 0, 0, 0, np.inf, 1], buckets]).T
    return columns[4], columns[:4], columns[5]


def _order(goal: Goal, cuts: Floats, good: Counts, bad: Counts) -> NDArray[np.intp]:
    """The cut-offs to test. Only precision can fail at a safer one, for want of rows.

    Its first has rows enough to forgive two errors, as far as the scores claim to be that precise,
    and a quarter of all those that do.
    """
    places = np.arange(1, cuts.size)
    if goal.measure != "precision":
        return places[::-1] if goal.measure == "recall" else places
    rows = (good.total + bad.total) ** 2 / (good.squares + bad.squares + 1e-300)
    claimed, enough = rows[(cuts >= goal.target).sum() - 1], [_fewest(goal, k) for k in range(3)]
    first: Any = np.max([enough[0], claimed / 4, *(n for n in enough if n <= claimed)])
    return places[places >= min(np.append(rows >= first - 1e-6, True).argmax(), cuts.size - 1)]


def _fewest(goal: Goal, errors: int) -> int:
    """The fewest rows in which so many errors still pass."""
    low, high = errors, int(100 / (1 - goal.share))
    while high - low > 1:
        middle = (low + high) // 2
        passes = betaincinv(middle - errors, errors + 1, 1 - goal.confidence) >= goal.share
        low, high = (low, middle) if passes else (middle, high)
    return high


def _needed(goal: Goal, good: Counts, bad: Counts, n_rows: int) -> int | None:
    """If further labels had the same shares. The top few rows may be all right by luck."""
    rows = good.total + bad.total
    is_fair = rows >= min(_fewest(goal, 0), rows.max() / 4)
    good, bad = (Counts(*(column[is_fair] for column in each)) for each in (good, bad))

    def passes(n: int) -> bool:
        more = (
            Counts(c.total * n / n_rows, c.squares * n / n_rows, c.largest) for c in (good, bad)
        )
        return bool(lower_bound(next(more), next(more), goal.confidence).max() >= goal.share)

    low, high = n_rows, _MOST_MORE * max(n_rows, _fewest(goal, 0))
    if not passes(high):
        return None
    while high - low > max(1, low // 100):
        middle = int(math.sqrt(low * high) + 0.5) if high > low + 2 else low + 1
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high - n_rows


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
    for row in range(scores.size):
        p, y, weight, each = (
            scores[row],
            outcomes[row],
            weight_at(weights, row),
            weight_at(sampling, row),
        )
        odds = np.float64(max(p / (1.0 - p + 1.0 / _WIDEST_ODDS), 1.0 / _WIDEST_ODDS))
        own = buckets[min(max(top - int(odds.view(np.int64)), 0) >> shift, _BUCKETS)]
        own[0] += weight * y
        own[1] += weight * (1.0 - y)
        own[2] += weight * each * y
        own[3] += weight * each * (1.0 - y)
        if weight:
            own[4], own[5] = min(own[4], p), max(own[5], each)
