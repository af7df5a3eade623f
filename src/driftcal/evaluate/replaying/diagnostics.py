"""Diagnoses mistakes in a log, such as swapped columns, which would pass for miscalibration."""

import math

import numpy as np

from driftcal.core.pairing import look_swapped
from driftcal.core.types import Floats
from driftcal.evaluate.replaying.log import Events, LogProfile

_FEWEST = 20  # Rows of a kind, for a normal approximation.
_CRITICAL_Z = 3.5  # Standard errors.
_MANY_PENDING = 0.05
_SIGMOID_OF_1 = 0.7311
_SMALL_EFFECT = 0.1  # Standard deviations.


def diagnose(
    log: LogProfile, wait: float | None, is_silence_negative: bool, keep_rate: float
) -> list[str]:
    """A sentence for each suspected mistake. Rows younger than `wait` are ignored."""
    if log.has_only_positives and not is_silence_negative:
        return [
            "Every outcome is positive or pending, so only positives are scored and learned: "
            'if negatives go unreported, pass --unreported negative (unreported="negative").'
        ]
    rows = log.sample
    if rows is None:
        return []
    if wait is not None and rows.times is not None:
        rows = rows[rows.times + rows.windows_within(wait) < log.end]
    rows = rows[rows.repeats > 0]
    if rows.observed is not None:
        rows = rows[rows.observed]
    p = rows.scores if rows.unscaled is None else rows.unscaled
    y = np.nan_to_num(rows.outcomes) if is_silence_negative else rows.outcomes
    known = ~np.isnan(y)
    if not known.any():
        return []
    weights = (rows.repeats * rows.sampling)[known]
    if p.ndim == 2:
        bias, meaning = 0.0, _check_class_order(p[known], y[known], weights)
    else:
        corrected = keep_rate * p / (keep_rate * p + (1 - p))
        bias = _z(y[known] - corrected[known], weights)
        meaning = _check_scale(p[known], y[known], weights, log, bias)
        meaning = meaning or _check_ranking(p[known], y[known], weights)
    found = [meaning, _check_censoring(rows, log, is_silence_negative, bias)]
    if log.forecasts_per_outcome > 1.5 and abs(bias) < _CRITICAL_Z * log.forecasts_per_outcome**0.5:
        found.append(
            f"Each outcome is shared by {log.forecasts_per_outcome:.3g} forecasts on average, "
            "so the intervals are too narrow, and chance may pass for bias."
        )
    return list(filter(None, found))


def _mean(values: Floats, weights: Floats) -> tuple[float, float]:
    """A weighted mean, and its standard error."""
    shares = weights / weights.sum()
    mean = float((shares * values).sum())
    return mean, float(np.sqrt(((shares * (values - mean)) ** 2).sum()))


def _z(values: Floats, weights: Floats) -> float:
    """By how many standard errors the mean is above 0."""
    mean, error = _mean(values, weights)
    return mean / max(error, 1e-12) if values.size >= _FEWEST else 0.0


def _check_scale(p: Floats, y: Floats, weights: Floats, log: LogProfile, bias: float) -> str:
    """Detect scores on a wrong scale. A range that the outcomes support raises no warning."""
    if look_swapped(p, y):
        return "{} holds only 0 and 1, and {} holds fractions: are they swapped?".format(*log.names)
    low, high = p.min(), p.max()
    if p.size < _FEWEST or low == high:
        return ""
    if np.isin(p, (0, 1)).all() and (p != y).any():
        return (
            "Every score is 0 or 1, as a predicted label is: "
            "name the column of probabilities with --score."
        )
    (expected, _), (rate, error) = _mean(p, weights), _mean(y, weights)
    is_squashed = max(0.5 - low, high - 0.5) <= _SIGMOID_OF_1 - 0.5
    if is_squashed and _z((y - rate - 2 * (p - expected)) * (p - expected), weights) > _CRITICAL_Z:
        return (
            f"The scores run only from {low:.2f} to {high:.2f}, as probabilities do after a second "
            "sigmoid or softmax: take them from before it, and leave out --logits."
        )
    if 0.5 <= low < 0.55 and bias < -_CRITICAL_Z and not log.is_top_label and np.unique(p).size > 5:
        return (
            "No score is below 0.5, as if each were the confidence in a predicted label: "
            "if so, name that label's column with --predicted."
        )
    if log.is_from_logits and high <= 0.5 and bias > 2 and abs(_z(y - p / (1 - p), weights)) < bias:
        return (
            "No logit is above 0, and the outcomes suit them better as log-probabilities: "
            "if they are, pass --log-probs in place of --logits."
        )
    for factor, cure in ((0.01, "pass"), (100, "leave out")):
        if abs(bias) > _CRITICAL_Z and abs(rate - factor * expected) < _CRITICAL_Z * error < rate:
            return f"The scores are off by a factor of 100: you may need to {cure} --percent."
    return ""


def _check_ranking(p: Floats, y: Floats, weights: Floats) -> str:
    """Detect inverted or unrelated scores, from the slope of outcomes on scores."""
    if min(y.sum(), (1 - y).sum()) < _FEWEST or np.ptp(p) < 1e-9:
        return ""
    (expected, _), (rate, _) = _mean(p, weights), _mean(y, weights)
    covariance, error = _mean((p - expected) * (y - rate), weights)
    level = min(rate / expected, (1 - rate) / (1 - expected))
    if_true = _mean((p - expected) ** 2, weights)[0] * level
    if covariance < -_CRITICAL_Z * error:
        return (
            "Higher scores have fewer positives, as if they were the chance of the other class: "
            "name that class with --positive, or take the other --score."
        )
    if covariance < _CRITICAL_Z * error < if_true / 2 - covariance:
        return (
            "The scores do not rank the outcomes at all: check that --score and --outcome belong "
            "together, and if the score is the confidence in a predicted label, pass --predicted."
        )
    return ""


def _check_class_order(scores: Floats, y: Floats, weights: Floats) -> str:
    """Detect columns in the wrong order, where the top class is not the usual outcome."""
    likeliest, classes = scores.argmax(axis=1), y.astype(np.int64)
    for k in np.unique(likeliest):
        own = likeliest == k
        usual = np.bincount(classes[own], weights[own]).argmax()
        lead = (classes[own] == usual) * 1.0 - (classes[own] == k)
        # A shift in the classes' shares does that too, but each score still favours its class.
        if _z(lead, weights[own]) > _CRITICAL_Z and np.average(classes == k, weights=weights) > (
            np.average(classes[own] == k, weights=weights[own])
        ):
            return (
                "A class is rarer where its score is the highest, as if the columns were in "
                "another order than the labels: give each --score its label with --class."
            )
    return ""


def _check_censoring(rows: Events, log: LogProfile, is_silence_negative: bool, bias: float) -> str:
    """Detect outcomes that are not missing at random, and so leave a biased sample."""
    times = rows.rows.astype(float) if rows.times is None else rows.times
    is_blank = np.isnan(rows.outcomes)
    if is_silence_negative:
        if rows.outcome_times is None:
            return ""
        is_blank &= rows.outcome_times < log.end
    # Those after the last known outcome are only where the sample ends.
    is_pending = is_blank & (times <= times[~np.isnan(rows.outcomes)].max(initial=-math.inf))
    share = is_pending.sum() / max(1, (is_pending | ~is_blank).sum())
    if is_pending.sum() < _FEWEST or (share < _MANY_PENDING and not _may_explain(rows, bias)):
        return ""
    scores = rows.scores if rows.scores.ndim == 1 else rows.scores.max(axis=1)
    signs = {
        "differ from the rest in score": _differ(scores[is_pending], scores[~is_blank]),
        "differ from the rest in time": _differ(times[is_pending], times[~is_blank]),
    }
    if rows.outcome_times is not None:
        delays, first = rows.outcome_times - times, rows.outcomes == 0
        is_timed = ~np.isnan(delays)
        slowest = delays[is_timed & ~is_blank].max(initial=0)
        has_left = (rows.outcome_times < log.end) & (delays < 0.99 * slowest)
        signs = {
            "have an early end time": (is_pending & has_left).sum() >= _FEWEST,
            "may be the slow ones, since the delay depends on the outcome": _differ(
                delays[is_timed & first], delays[is_timed & ~first & ~is_blank]
            ),
        } | signs
    for sign in filter(signs.get, signs):
        return (
            f"Rows with no outcome ({share:.0%}) {sign}, so censoring may bias the known outcomes, "
            "which the verdict cannot allow for: give a --window that outcomes come within, "
            "or --observed and --propensity."
        )
    return ""


def _may_explain(rows: Events, bias: float) -> bool:
    """Whether there is a bias, and some outcomes of the pending rows would remove it."""
    if abs(bias) < 2:
        return False
    weights = rows.repeats * rows.sampling
    missing = (weights * (rows.scores - np.nan_to_num(rows.outcomes))).sum()
    noise = 2 * np.sqrt((weights**2 * rows.scores * (1 - rows.scores)).sum())
    return bool(-noise <= missing <= weights[np.isnan(rows.outcomes)].sum() + noise)


def _differ(some: Floats, others: Floats) -> bool:
    """Whether two means differ, surely and by more than a little."""
    if min(some.size, others.size) < _FEWEST:
        return False
    error = math.sqrt(some.var() / some.size + others.var() / others.size)
    least = max(_CRITICAL_Z * error, _SMALL_EFFECT * others.std(), 1e-9)
    return bool(abs(some.mean() - others.mean()) > least)
