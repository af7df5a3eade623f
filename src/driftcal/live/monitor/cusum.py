"""The one test that every subgroup gets: a multi-chart CUSUM of its error in log-odds.

A step has n events, of which o were observed where a share p was expected. An error d has the
log-likelihood  d·o - n·log(1 - p + p·exp(d)),  which is divided by the dispersion. There is a chart
for each size and sign of error beyond the tolerance:

    evidence = max(evidence, log prior of a change at this step) + log-likelihood ratio.

The priors sum to 1, so a chart ever passes h with a chance of at most exp(-h). Half of the prior is
on the first step: the error was there from the start. Where a chart last restarted is the most
probable change point. A chart that passes its threshold opens a *run*, and another chart ends it.
"""

import math

import numpy as np

from driftcal.core.kernels.jit import formula, loop_kernel
from driftcal.core.types import Floats

SCORES, FORECASTS = range(2)

EVENTS, OBSERVED, EXPECTED = range(3)
OWN, TESTED = range(2)
"""Sums come twice. The tested ones are as independent events, and against the parent if any."""

SIZES = np.array([0.14, 0.35, 0.8, 1.8])  # Beyond the tolerance.
N_CHARTS = 2 * SIZES.size
_RECOVERY = N_CHARTS  # One more chart, for the end of a run.

_STEP, _BATCH = range(2)  # The two time scales at which the dispersion is measured.

TEST = np.dtype(
    [
        ("n_steps", "i8"),
        ("first", "f8"),  # When its first and its last forecast were issued,
        ("last", "f8"),
        ("began", "f8"),  # and the first that is `pending`.
        ("pending", "f8", (2, 3)),  # Not yet enough for a step.
        ("evidence", "f8", N_CHARTS + 1),
        ("starts", "f8", N_CHARTS + 1),
        ("charted", "f8", (N_CHARTS + 1, 2, 3)),  # The sums since each start.
        ("sign", "i8"),  # Of the open run: 1 if too low, -1 if too high, or else 0.
        ("since", "f8"),
        ("raised", "f8"),
        ("sums", "f8", (2, 3)),
        ("dispersion", "f8"),
        ("usual", "f8"),  # Events in a step.
        ("batch", "f8", 3),  # The tested sums of about a window, from `batch_began` on.
        ("batch_began", "f8"),
        ("previous", "f8", (2, 3)),  # The last step's, and the last batch's.
        ("dispersions", "f8", (2, 2)),  # At each scale, a fading total and count.
    ]
)
RUN = np.dtype(
    [(name, "i8") for name in ("slot", "k", "about", "sign")]
    + [(name, "f8") for name in ("first", "since", "raised", "until", "dispersion")]
    + [("sums", "f8", (2, 3))]
)

_FEWEST = 8.0  # Of each outcome, seen or expected, that make a step.
_FIRST_STEP = 32  # The prior of a change is about even over this many.
_MUCH_WORSE = 0.4  # In log-odds.
_RECOVERED = 3.0  # The threshold of that chart. It has no rivals to share a chance with.
_MEMORY, _FAMILY_MEMORY = 64.0, 256.0
_PRIOR_WEIGHT = 4.0  # Of a family's dispersion in a subgroup's.
_OUTLIER = 6.0  # A squared difference counts for at most this many times the usual.


@formula
def error_of(events: float, observed: float, expected: float) -> float:
    """Observed less expected, in log-odds. Half an event more is taken to be as expected."""
    rate = min(max(expected / events, 1e-9), 1.0 - 1e-9)
    prior = 0.5 / min(rate, 1.0 - rate)
    seen = (min(max(observed, 0.0), events) + prior * rate) / (events + prior)
    return math.log(seen * (1.0 - rate) / (rate * (1.0 - seen)))


@formula
def is_enough(sums: Floats) -> bool:
    """Whether these sums make a step."""
    most, least = max(sums[OBSERVED], sums[EXPECTED]), min(sums[OBSERVED], sums[EXPECTED])
    return bool(min(most, sums[EVENTS] - least) >= _FEWEST)


@loop_kernel
def take_step(
    test: np.void, family: Floats, threshold: float, tolerance: float, window: float, run: np.void
) -> bool:
    """Test the pending sums. If that ends a run, write it and return True."""
    step, sign = test["pending"][TESTED], test["sign"]
    dispersion = _dispersion(test, family, window)
    n = test["n_steps"] + _FIRST_STEP
    prior = 0.5 * math.log(_FIRST_STEP) / (n * math.log(n) ** 2) if test["n_steps"] else 0.5
    error, best, lead = _error_of_run(test) if sign else 0.0, -1, 0.0
    for chart in range(N_CHARTS + (sign != 0)):
        side, null, size = _side_of(chart), error, -error
        if chart != _RECOVERY:
            null = error + side * _MUCH_WORSE if side == sign else side * tolerance
            size = side * SIZES[chart // 2]
        if not test["n_steps"] or test["evidence"][chart] < math.log(prior):
            test["evidence"][chart], test["starts"][chart] = math.log(prior), test["began"]
            _add(test["charted"][chart], test["pending"], 0.0, 1.0)
        else:
            _add(test["charted"][chart], test["pending"], 1.0, 1.0)
        gain = _log_likelihood(step, null + size) - _log_likelihood(step, null)
        test["evidence"][chart] += gain / dispersion
        excess = test["evidence"][chart] - (_RECOVERED if chart == _RECOVERY else threshold)
        if excess > lead:
            best, lead = chart, excess
    _add(test["sums"], test["pending"], 1.0, 1.0)
    _add(test["pending"], test["pending"], 0.0, 0.0)
    test["n_steps"], test["dispersion"] = test["n_steps"] + 1, dispersion
    return best >= 0 and _change(test, best, window, run)


@formula
def _change(test: np.void, chart: int, window: float, run: np.void) -> bool:
    """A chart has passed its threshold. An error that is worse within a window is still one run."""
    sign, side, start = test["sign"], _side_of(chart), test["starts"][chart]
    is_growing = side == sign and start - test["since"] < window
    has_ended = sign != 0 and not is_growing
    if has_ended:
        run["sign"], run["first"], run["dispersion"] = sign, test["first"], test["dispersion"]
        run["since"], run["raised"], run["until"] = test["since"], test["raised"], start
        _add(run["sums"], test["sums"], 0.0, 1.0)
        _add(run["sums"], test["charted"][chart], 1.0, -1.0)
    if not is_growing:
        test["sign"], test["since"], test["raised"] = side, start, test["last"]
        _add(test["sums"], test["charted"][chart], 0.0, 1.0)
    for other in range(N_CHARTS + 1):
        if side or _side_of(other) != -sign:
            test["evidence"][other] = -np.inf
            _add(test["charted"][other], test["pending"], 0.0, 0.0)
    return bool(has_ended)


@formula
def _side_of(chart: int) -> int:
    return 0 if chart == _RECOVERY else 1 - 2 * (chart % 2)


@formula
def _error_of_run(test: np.void) -> float:
    """Without the latest steps, if they look like its end."""
    run, tail = test["sums"][TESTED], test["charted"][_RECOVERY, TESTED]
    events, observed = run[EVENTS] - tail[EVENTS], run[OBSERVED] - tail[OBSERVED]
    return error_of(events, observed, run[EXPECTED] - tail[EXPECTED])


@formula
def _log_likelihood(step: Floats, error: float) -> float:
    rate = min(max(step[EXPECTED] / step[EVENTS], 1e-12), 1.0 - 1e-12)
    return float(error * step[OBSERVED] - step[EVENTS] * math.log1p(rate * math.expm1(error)))


@formula
def _add(sums: Floats, more: Floats, kept: float, factor: float) -> None:
    for i in range(2):
        for j in range(3):
            sums[i, j] = kept * sums[i, j] + factor * more[i, j]


@formula
def _dispersion(test: np.void, family: Floats, window: float) -> float:
    """The variance of the errors over that of independent events, at the worse of the two scales.

    It is learned from successive differences, which a lasting error leaves alone.
    """
    step, batch = test["pending"][TESTED], test["batch"]
    if not test["n_steps"]:
        test["usual"], test["batch_began"] = step[EVENTS], test["began"]
    dispersion = _learn(test, family, _STEP, step, 1.0)
    if test["began"] - test["batch_began"] >= window:
        _learn(test, family, _BATCH, batch, dispersion)
        test["batch_began"] = test["began"]
        batch[EVENTS] = batch[OBSERVED] = batch[EXPECTED] = 0.0
    for j in range(3):
        batch[j] += step[j]
    # What a step's events have in common counts for more when there are more of them.
    shared = (dispersion - 1.0) * max(step[EVENTS] / test["usual"] - 1.0, 0.0)
    test["usual"] += (step[EVENTS] - test["usual"]) / 8
    unsure = 1.0 + _PRIOR_WEIGHT / (1.0 + family[_STEP, 1])
    return float(unsure * (_estimate(test, family, _BATCH, dispersion) + shared))


@formula
def _learn(test: np.void, family: Floats, scale: int, sums: Floats, least: float) -> float:
    """Take in the next sums at one scale, and return the dispersion there."""
    previous = test["previous"][scale]
    if previous[EVENTS]:
        difference = error_of(sums[EVENTS], sums[OBSERVED], sums[EXPECTED])
        difference -= error_of(previous[EVENTS], previous[OBSERVED], previous[EXPECTED])
        square = difference**2 / (_variance(sums) + _variance(previous))
        if family[_STEP, 1] >= _PRIOR_WEIGHT:
            square = min(square, _OUTLIER * _estimate(test, family, scale, least))
        for own, memory in ((test["dispersions"][scale], _MEMORY), (family[scale], _FAMILY_MEMORY)):
            own[0], own[1] = own[0] + square - own[0] / memory, own[1] + 1.0 - own[1] / memory
    for j in range(3):
        previous[j] = sums[j]
    return _estimate(test, family, scale, least)


@formula
def _estimate(test: np.void, family: Floats, scale: int, least: float) -> float:
    """A subgroup's own mean, drawn towards its family's."""
    own, prior = test["dispersions"][scale], (family[scale, 0] + least) / (family[scale, 1] + 1.0)
    return float(max((own[0] + _PRIOR_WEIGHT * prior) / (own[1] + _PRIOR_WEIGHT), least))


@formula
def _variance(sums: Floats) -> float:
    """Of an error, if its events are independent."""
    return float(1.0 / (max(sums[OBSERVED] * (1.0 - sums[OBSERVED] / sums[EVENTS]), 0.0) + 0.5))
