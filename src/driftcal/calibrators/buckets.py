"""The bucket methods of streamcal 0.1.0. One call is one step."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core import checks
from driftcal.core.calibrator import BinaryCalibrator
from driftcal.core.checks import UNWEIGHTED, all_within, are_plain
from driftcal.core.kernels.jit import formula, indivisible, kernel, with_fixed_types
from driftcal.core.kernels.lanes import WIDTH, add_to, fetch, load, look_up, store
from driftcal.core.kernels.locking import InRecord, VisibleLock
from driftcal.core.kernels.plain import if_plain
from driftcal.core.kernels.records import Record
from driftcal.core.maps import shapes
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.shapes import between
from driftcal.core.mathematics import bucket_of, buckets_of, exp, headroom, scale_odds, weight_at
from driftcal.core.types import Floats, Indices, Ints

MAX_BUCKETS = 1_000_000
_ROWS_IN_CACHE = 256
_ERROR, _WEIGHT = range(2)  # The columns of the buckets' sums.
_ARRAY, _NUMBERS, _empty = np.ndarray, (float, int, bool), np.empty
_RULE = np.dtype(
    [(name, "f8") for name in ("eta", "c_min", "c_max", "mu")]
    + [("t", "i8"), ("n_seen", "i8"), ("diminishing_lr", "?")],
    align=True,
)


def _read_only(derived: Floats) -> Floats:
    """Writing into a derived array would change nothing, so make it an error."""
    derived.flags.writeable = False
    return derived


class _Bucketed(BinaryCalibrator):
    def __init__(self, n_buckets: int) -> None:
        self.n_buckets = checks.check_count(n_buckets, "n_buckets", 1, MAX_BUCKETS)

    @property
    def bins(self) -> Floats:
        """The edges of the buckets."""
        return np.linspace(0, 1, self.n_buckets + 1)


class _OddsMultipliers(_Bucketed):
    """MWU and SGD are one rule, written in c and in log c."""

    _learned: ClassVar = {"multipliers": "_multipliers", "t": "t"}
    _scratch = ("_sums", "_buckets")
    _checks_range = True
    _new_lock = VisibleLock
    _record: Record

    eta, c_min, c_max, mu, diminishing_lr = (InRecord() for _ in range(5))
    t = InRecord()
    _n_seen: Any = InRecord()

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        self = super().__new__(cls)
        self._record = np.zeros(1, _RULE)
        self.mu = 1.0
        return self

    def __init__(self, n_buckets: int, eta: float, c_min: float, c_max: float) -> None:
        super().__init__(n_buckets)
        self.eta = checks.check_real(eta, "eta")
        self.c_min = checks.check_real(c_min, "c_min", above=True)
        self.c_max = checks.check_real(c_max, "c_max", self.c_min)
        self.reset()

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self._multipliers: Floats = np.ones(self.n_buckets)
        # Scratch space, kept because allocating it costs more than a one-row step.
        self._sums: Floats = np.empty((self.n_buckets, 2))
        self._buckets: Indices = np.empty(_ROWS_IN_CACHE, np.uint32)
        self.t = 0

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return shapes.BucketOddsMap(self._multipliers)

    def _checked(self, multipliers: ArrayLike) -> Floats:
        checked = shapes.BucketOddsMap(checks.as_floats(multipliers, "weights")).multipliers.copy()
        if checked.size != self.n_buckets:
            raise ValueError(f"got {checked.size} values for {self.n_buckets} buckets")
        return checked

    def _forecast(self, scores: Floats) -> Floats:
        return shapes.scale_bucket_odds(scores, self._multipliers)

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        self._forecast_and_learn(scores, outcomes, weights, as_of)

    def _forecast_and_learn(
        self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None
    ) -> Floats:
        forecasts, state = np.empty(len(scores)), (self._record, self._multipliers)
        if not _step(*state, self._sums, self._buckets, forecasts, scores, outcomes, weights):
            checks.check_scores_and_outcomes(scores, outcomes)
        return forecasts

    if not TYPE_CHECKING:  # Type checkers see the base's overloads.

        @functools.wraps(BinaryCalibrator.update)
        def update(
            self,
            p_raw,
            y,
            sample_weight=None,
            as_of=None,
            *,
            sampling_weight=None,
            ignore_index=None,
        ):
            # Plain input goes straight to a kernel: the general path takes longer than the step.
            if (
                sample_weight is None
                and as_of is None
                and sampling_weight is None
                and ignore_index is None
                and self._checks_range
            ):
                if type(p_raw) is _ARRAY:
                    forecasts = _empty(p_raw.size)
                    if _update_rows(
                        self._learning.holds,
                        self._record,
                        self._multipliers,
                        self._sums,
                        self._buckets,
                        forecasts,
                        p_raw,
                        y,
                    ):
                        return forecasts
                    if type(y) is _ARRAY and y.dtype.kind in "ib":
                        return _OddsMultipliers.update(self, p_raw, y.astype(float))
                elif type(p_raw) is float and type(y) in _NUMBERS and 0 <= y <= 1:
                    holds = self._learning.holds
                    forecast = _update_number(holds, self._record, self._multipliers, p_raw, y)
                    if forecast >= 0.0:
                        return forecast
            return self._take(True, p_raw, y, sample_weight, as_of, sampling_weight, ignore_index)


class MWUCalibrator(_OddsMultipliers, kind="mwu"):
    """Multiplicative weights: each bucket multiplies the odds by its own c, held in `weights`.

    A step is c ← clip(c·exp(-eta·e), c_min, c_max), where e is the bucket's mean forecast less its
    mean outcome. With `diminishing_lr`, step t uses eta / (mu·t). Neighbouring buckets learn
    apart, so scores either side of an edge can swap order. A score on an edge is in the upper
    bucket, and there may be up to a million buckets.

    >>> mwu = MWUCalibrator(n_buckets=2, eta=1.0)
    >>> mwu.update([0.2, 0.8], [0, 1])
    array([0.2, 0.8])
    >>> mwu.weights.round(3)
    array([0.819, 1.221])
    """

    def __init__(
        self,
        n_buckets: int = 100,
        eta: float = 0.1,
        c_min: float = 0.1,
        c_max: float = 10.0,
        diminishing_lr: bool = False,
        mu: float = 0.1,
    ) -> None:
        super().__init__(n_buckets, eta, c_min, c_max)
        self.diminishing_lr = bool(diminishing_lr)
        self.mu = checks.check_real(mu, "mu", above=self.diminishing_lr)

    @property
    def weights(self) -> Floats:
        """Each bucket's multiplier of the odds, which learning changes in place."""
        return self._multipliers

    @weights.setter
    def weights(self, multipliers: ArrayLike) -> None:
        self._multipliers = self._checked(multipliers)

    def get_bucket_errors(self, p_raw: ArrayLike, y: ArrayLike) -> tuple[Floats, Ints]:
        """Each bucket's mean forecast less mean outcome, and its rows. Learns nothing."""
        scores, outcomes = checks.check_scores_and_outcomes(p_raw, y)
        forecasts = np.empty(scores.size)
        sums, buckets = self._sums, self._buckets
        _bucket_errors(sums, buckets, self._multipliers, forecasts, scores, outcomes, UNWEIGHTED)
        return sums[:, _ERROR].copy(), sums[:, _WEIGHT].astype(np.int64)


class OnlineSGD(_OddsMultipliers, kind="sgd"):
    """Gradient descent on each bucket's log-odds shift: `MWUCalibrator` with c = e^theta."""

    def __init__(
        self, n_buckets: int = 100, eta: float = 0.1, c_min: float = 0.1, c_max: float = 10.0
    ) -> None:
        super().__init__(n_buckets, eta, c_min, c_max)

    @property
    def theta(self) -> Floats:
        """Each bucket's shift in log-odds."""
        return _read_only(np.log(self._multipliers))

    @theta.setter
    def theta(self, shifts: ArrayLike) -> None:
        self._multipliers = self._checked(np.exp(checks.as_floats(shifts, "theta")))


@formula
def _bucket_errors(
    sums: Floats,
    buckets: Indices,
    multipliers: Floats,
    forecasts: Floats,
    scores: Floats,
    outcomes: Floats,
    weights: Floats,
) -> bool:
    """Write the forecasts, and each bucket's mean of forecast - outcome, and its weight.

    Returns False, unfinished, if a score or an outcome is not from 0 to 1.
    """
    for bucket in range(multipliers.size):
        sums[bucket, _ERROR] = sums[bucket, _WEIGHT] = 0.0
    for start in range(0, scores.size, buckets.size):
        p, y, q = scores[start : start + buckets.size], outcomes[start:], forecasts[start:]
        signs, in_lanes = 0, p.size // WIDTH * WIDTH
        for row in range(p.size):  # In a loop of its own this vectorises.
            buckets[row] = bucket_of(p[row], multipliers.size)
            signs |= headroom(p[row], 1.0)
        if signs < 0:
            return False
        for row in range(0, in_lanes, WIDTH):
            for line in range(0, WIDTH, 8):  # The next rows arrive during the divisions.
                fetch(p, row + buckets.size + line)
                fetch(y, row + buckets.size + line)
            store(q[row:], scale_odds(load(p[row:]), look_up(multipliers, buckets[row:])))  # type: ignore[arg-type]
        for row in range(in_lanes, p.size):
            q[row] = scale_odds(p[row], multipliers[buckets[row]])
        w = weights[start:]
        for row in range(p.size):
            weight = weight_at(w, row)
            add_to(sums, buckets[row], (weight * (q[row] - y[row]), weight))
        if not all_within(y[: p.size], 1.0):  # Last, since reading them overlapped with the sums.
            return False
    for bucket in range(multipliers.size):
        error, weight = sums[bucket, _ERROR], sums[bucket, _WEIGHT]
        sums[bucket, _ERROR] = error / weight if weight > 0.0 else 0.0
    return True


@formula
def _moved(rule: Any, multiplier: float, error: float) -> float:
    """c ← clip(c·exp(-rate·e), c_min, c_max), in the step after step t."""
    rate = rule["eta"] / (rule["mu"] * (rule["t"] + 1)) if rule["diminishing_lr"] else rule["eta"]
    return _clipped(rule, multiplier * exp(-rate * error))


@formula
def _clipped(rule: Any, multiplier: float) -> float:
    return float(min(max(multiplier, rule["c_min"]), rule["c_max"]))


@with_fixed_types
@formula
def _step(
    record: Record,
    multipliers: Floats,
    sums: Floats,
    buckets: Indices,
    forecasts: Floats,
    scores: Floats,
    outcomes: Floats,
    weights: Floats,
) -> bool:
    """Forecast a batch and learn it, unless a row is out of range."""
    if not _bucket_errors(sums, buckets, multipliers, forecasts, scores, outcomes, weights):
        return False
    for bucket in range(multipliers.size):
        multipliers[bucket] = _moved(record[0], multipliers[bucket], sums[bucket, _ERROR])
    record[0]["t"] += 1
    return True


@indivisible
@with_fixed_types
@formula
def _update_rows(
    holds: Ints,
    record: Record,
    multipliers: Floats,
    sums: Floats,
    buckets: Indices,
    forecasts: Floats,
    p_raw: object,
    y: object,
) -> bool:
    """A whole `update`, or False with nothing changed."""
    scores, outcomes = if_plain(p_raw), if_plain(y)
    if holds[0] or not are_plain(scores, outcomes):
        return False
    if scores.size == 1:
        forecasts[0] = _update_number(holds, record, multipliers, scores[0], outcomes[0])
        return bool(forecasts[0] >= 0.0)
    if not _step(record, multipliers, sums, buckets, forecasts, scores, outcomes, forecasts[:0]):
        return False
    record[0]["n_seen"] += scores.size
    return True


@indivisible
@with_fixed_types
@formula
def _update_number(
    holds: Ints, record: Record, multipliers: Floats, score: float, outcome: float
) -> float:
    """A whole `update` of one row. Returns its forecast, or -1 with nothing changed."""
    if holds[0] or not (0.0 < score < 1.0 and 0.0 <= outcome <= 1.0):
        return -1.0
    rule, bucket = record[0], bucket_of(score, multipliers.size)
    forecast = scale_odds(score, multipliers[bucket])
    moved = _moved(rule, multipliers[bucket], forecast - outcome)
    for other in range(multipliers.size):
        multipliers[other] = _clipped(rule, multipliers[other])
    multipliers[bucket] = moved
    rule["t"] += 1
    rule["n_seen"] += 1
    return forecast


class PerBucketEMA(_Bucketed, kind="ema"):
    """Forecasts each bucket's moving rate: rate ← (1 - alpha)·rate + alpha·(the batch's rate).

    A bucket's first batch sets its rate. Until then the raw score passes through.

    >>> ema = PerBucketEMA(n_buckets=2)
    >>> ema.learn([0.1, 0.2, 0.3, 0.4], [1, 0, 0, 0])
    >>> ema.calibrate([0.1, 0.9])
    array([0.25, 0.9 ])
    """

    _learned: ClassVar = {"rates": "_rates"}

    def __init__(self, n_buckets: int = 100, alpha: float = 0.3) -> None:
        super().__init__(n_buckets)
        self.alpha = checks.check_real(alpha, "alpha", 0, 1)
        self.reset()

    @property
    def ema_rates(self) -> Floats:
        """Each bucket's rate. As in streamcal, an unseen bucket shows 0.5."""
        return _read_only(np.where(self.has_seen, self._rates, 0.5))

    @property
    def has_seen(self) -> NDArray[np.bool_]:
        """Which buckets have had a row."""
        return self._rates > shapes.UNSEEN

    def reset(self) -> None:
        """Forget everything learned, and keep the settings."""
        super().reset()
        self._rates = np.full(self.n_buckets, shapes.UNSEEN)

    def freeze(self) -> FrozenMap:
        """The present forecasts as an immutable map."""
        return shapes.BucketRateMap(self._rates)

    def _forecast(self, scores: Floats) -> Floats:
        return shapes.look_up_rates(scores, self._rates)

    def _learn(self, scores: Floats, outcomes: Floats, weights: Floats, as_of: Ints | None) -> None:
        _step_rates(self._rates, scores, outcomes, weights, self.alpha)


@kernel
def add_to_buckets(
    totals: Floats, positives: Floats, scores: Floats, outcomes: Floats, weights: Floats
) -> None:
    """Add each row's weight and weighted outcome to its bucket."""
    buckets = buckets_of(scores, totals.size)
    for row in range(scores.size):
        bucket, weight = buckets[row], weight_at(weights, row)
        totals[bucket] += weight
        positives[bucket] += weight * outcomes[row]


@kernel
def _step_rates(
    rates: Floats, scores: Floats, outcomes: Floats, weights: Floats, alpha: float
) -> None:
    totals, positives = np.zeros(rates.size), np.zeros(rates.size)
    add_to_buckets(totals, positives, scores, outcomes, weights)
    for bucket in range(rates.size):
        if totals[bucket] > 0.0:
            rate = positives[bucket] / totals[bucket]
            seen = rates[bucket] >= 0.0
            rates[bucket] = between(rates[bucket], rate, alpha) if seen else rate
