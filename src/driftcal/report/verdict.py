"""What a replay showed, in plain words."""

import math
from typing import Literal, NamedTuple

from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics import Estimate, RunningSummary, calibration_slope
from driftcal.report import words
from driftcal.report.breakdown import periods, ratios
from driftcal.report.words import count, number, percent, points, span

Finding = Literal["helped", "no clear change", "harmed", "too few rows"]

_FEWEST_ROWS = 100
_FEWEST_EVENTS = 10
_TRIVIAL_CUT = 0.001
_NOTABLE_CUT = 0.01
_TRIVIAL_BIAS = 0.01
_TRIVIAL_SLOPE_ERROR = 0.1
_CLEAR_SWING = 1.15


class Verdict(NamedTuple):
    """One sentence for a reader in a hurry, and a few more behind it."""

    finding: Finding
    headline: str
    sentences: list[str]


def verdict(record: ReplayRecord) -> Verdict:
    """Judge the replay's first method against the raw score."""
    raw = record.summaries[RAW]
    if shortage := _shortage(raw):
        return Verdict("too few rows", "Too few rows to say whether calibration helps.", [shortage])
    finding, effect = _effect(compare(record, record.headline).log_loss_cut)
    fault = _fault(record, RAW) or "showed no clear bias"
    remaining = _fault(record, record.headline)
    sentences = [
        _rates(record, RAW, "The raw forecasts"),
        _rates(record, record.headline, "The calibrated ones"),
        f"After calibration, forecasts {remaining}." if remaining else "",
        _brier_dissent(record, finding),
        _better_method(record),
        _alarms(record.n_alarms),
    ]
    return Verdict(finding, f"Forecasts {fault}; {effect}.", list(filter(None, sentences)))


def _shortage(raw: RunningSummary) -> str:
    """Why no interval can be trusted, or nothing if there are rows enough."""
    if raw.n_rows < _FEWEST_ROWS:
        return f"A verdict needs {_FEWEST_ROWS} scored rows, and this log has {raw.n_rows}."
    if not raw.weight:
        return "Every row has a weight of 0."
    rarer = max(_rarer(raw.observed, raw), _rarer(raw.expected, raw))
    if rarer * max(1, raw.n_rows / raw.weight) >= _FEWEST_EVENTS:
        return ""
    return (
        f"The rarer outcome came up {count(_rarer(raw.observed, raw))} times in "
        f"{raw.n_rows:,} rows. A verdict needs {_FEWEST_EVENTS}, seen or forecast."
    )


def _rarer(positives: float, summary: RunningSummary) -> float:
    return min(positives, summary.weight - positives)


def _effect(cut: Estimate) -> tuple[Finding, str]:
    rise = words.negated(cut)
    if cut.low > 0 and cut.value >= _TRIVIAL_CUT:
        return "helped", f"calibration cut log loss by {_amount(cut)}"
    if rise.low > 0 and rise.value >= _TRIVIAL_CUT:
        return "harmed", f"calibration did not help, and raised log loss by {_amount(rise)}"
    if cut.value >= _NOTABLE_CUT:
        return "no clear change", f"log loss fell by {_amount(cut)}, too unevenly to count on"
    if max(cut.high, rise.high) < _TRIVIAL_CUT:
        return "no clear change", "calibration did not help, and moved log loss by under 0.1%"
    change = f"fell by {_amount(cut)}" if cut.value > 0 else f"rose by {_amount(rise)}"
    return "no clear change", f"calibration did not help measurably: log loss {change}"


def _amount(share: Estimate) -> str:
    return f"{percent(share.value)} ({span(share, points)})"


def _fault(record: ReplayRecord, method: str) -> str:
    """What was clearly wrong with a method's forecasts, if anything, as in "were 18% too low"."""
    summary = record.summaries[method]
    ratio, low, high = compare(record, method).observed_over_expected
    excess = abs(summary.observed - summary.expected)
    if (low > 1 or high < 1) and excess >= _TRIVIAL_BIAS * _rarer(summary.observed, summary):
        if summary.n_classes:
            gap = number(100 * excess / summary.weight, 2)
            return f"were {'under' if ratio > 1 else 'over'}confident by {gap} points"
        return f"were {_off_by(ratio)}"
    if swings := _swings(record, method):
        return swings
    slope = calibration_slope(*summary.pooled())
    if slope.high < 1 - _TRIVIAL_SLOPE_ERROR:
        return "were too extreme"
    if slope.low > 1 + _TRIVIAL_SLOPE_ERROR:
        return "were too timid"
    return ""


def _swings(record: ReplayRecord, method: str) -> str:
    """Errors that come and go can cancel over the whole log."""
    by_period = ratios(periods(record, method))
    too_low = [ratio for ratio, low, _ in by_period if low > _CLEAR_SWING]
    too_high = [ratio for ratio, _, high in by_period if high < 1 / _CLEAR_SWING]
    if too_low and too_high:
        return f"swung between {_off_by(max(too_low))} and {_off_by(min(too_high))}"
    if too_low or too_high:
        return f"were at times {_off_by(max(too_low) if too_low else min(too_high))}"
    return ""


def _off_by(ratio: float) -> str:
    """An observed over expected as the forecasts' error, measured against what happened."""
    direction = "too low" if ratio > 1 else "too high"
    if not 0 < ratio < math.inf:
        return f"far {direction}"
    if not 0.5 < ratio < 2:
        return f"{number(max(ratio, 1 / ratio), 2)} times {direction}"
    return f"{number(100 * abs(1 / ratio - 1), 2)}% {direction}"


def _rates(record: ReplayRecord, method: str, subject: str) -> str:
    summary = record.summaries[method]
    forecast = percent(summary.expected / summary.weight)
    observed = percent(summary.observed / summary.weight)
    if summary.n_classes:
        return f"{subject} gave their top label {forecast} on average, and {observed} were right."
    event = f", and the event happened {observed} of the time" if method == RAW else ""
    return f"{subject} averaged {forecast}{event}."


def _brier_dissent(record: ReplayRecord, finding: Finding) -> str:
    """A few wrong certainties can decide log loss, but not the Brier score."""
    if finding == "helped" and compare(record, record.headline).brier.high >= 0:
        return "The Brier score did not clearly improve, so the gain may rest on a few rows."
    return ""


def _alarms(n_alarms: int) -> str:
    times = "once" if n_alarms == 1 else f"{n_alarms:,} times"
    return f"The alarm was raised {times}." if n_alarms else ""


def _better_method(record: ReplayRecord) -> str:
    losses = {name: summary.log_loss for name, summary in record.summaries.items()}
    best = min(losses, key=losses.__getitem__)
    if best == RAW or losses[best] > losses[record.headline] * (1 - _TRIVIAL_CUT):
        return ""
    return f"In hindsight, “{words.shortened(best)}” had the lowest log loss of the methods tried."
