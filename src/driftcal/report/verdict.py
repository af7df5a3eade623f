"""The verdict of a report: whether the model is calibrated, and whether calibration helped."""

from typing import Literal, NamedTuple

from driftcal.evaluate.comparison import compare
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.live import Finding
from driftcal.live.monitor.finding import off_by, place_in_words
from driftcal.metrics import Estimate, RunningSummary, calibration_slope
from driftcal.report import words
from driftcal.report.breakdown import minimum_error, rankings, significant_errors
from driftcal.report.decisions import saving
from driftcal.report.findings import clock_of, when_of
from driftcal.report.words import count, number, percent, points, span

Effect = Literal["helped", "no clear change", "harmed", "too few rows"]

_FEWEST_ROWS = 100
_FEWEST_EVENTS = 10
_TRIVIAL_CUT = 0.001
_NOTABLE_CUT = 0.01
_TRIVIAL_BIAS = 0.02
_TRIVIAL_SLOPE_ERROR = 0.1
_MOST_NAMED = 2
_LEVELS = ("too low", "too high")


class Verdict(NamedTuple):
    """One sentence on the model, one on calibration, and answers to a reader's questions.

    Attributes:
        is_calibrated: The answer that the headline gives, or None if it cannot be told.
    """

    effect: Effect
    is_calibrated: bool | None
    headline: str
    gain: str
    answers: dict[str, str]


def verdict(record: ReplayRecord) -> Verdict:
    """Judge the raw score, and the replay's first method against it."""
    if shortage := _shortage(record.summaries[RAW]):
        headline = "There are too few rows to say whether the model is calibrated."
        return Verdict("too few rows", None, headline, shortage, {})
    effect, gain = _effect(compare(record, record.headline).log_loss_cut)
    fault, shape, decisions = _main_error(record), _slope_error(record, RAW), record.decisions
    if effect == "helped" and not fault:
        fault = "could be improved on, though no one error stands out"
    caveats = record.caveats + [f.text for f in record.findings if f.kind == "positives only"]
    headline = "The model is calibrated, as far as these rows can tell."
    if caveats:
        headline = "This log cannot tell whether the model is calibrated."
    elif fault:
        headline = f"The model is not calibrated: its scores {fault}."
    answers = {
        "Why not?": caveats,
        "On average?": [_rates(record), f"Its scores {shape}." * bool(shape and shape != fault)],
        "When and where?": [] if caveats else [_incidents(record), _worst_values(record, fault)],
        "What is the gain?": [
            gain,
            _brier_caveat(record, effect),
            saving(decisions, record.summaries[RAW].weight) if decisions else "",
            _remaining(record),
        ],
    }
    joined = {question: " ".join(filter(None, parts)) for question, parts in answers.items()}
    joined = {question: text for question, text in joined.items() if text}
    return Verdict(effect, None if caveats else not fault, headline, gain, joined)


def _shortage(raw: RunningSummary) -> str:
    """Why the log is too small for a verdict, or an empty string if it is not."""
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


def _effect(cut: Estimate) -> tuple[Effect, str]:
    rise = words.negated(cut)
    if cut.low > 0 and cut.value >= _TRIVIAL_CUT:
        return "helped", f"Calibration cut log loss by {_amount(cut)}."
    if rise.low > 0 and rise.value >= _TRIVIAL_CUT:
        return "harmed", f"Calibration did not help, and raised log loss by {_amount(rise)}."
    if cut.value >= _NOTABLE_CUT:
        return "no clear change", f"Log loss fell by {_amount(cut)}, too unevenly to count on."
    if max(cut.high, rise.high) < _TRIVIAL_CUT:
        return "no clear change", "Calibration did not help, and moved log loss by under 0.1%."
    change = f"fell by {_amount(cut)}" if cut.value > 0 else f"rose by {_amount(rise)}"
    return "no clear change", f"Calibration did not help measurably: log loss {change}."


def _amount(share: Estimate) -> str:
    return f"{percent(share.value)} ({span(share, points)})"


def _main_error(record: ReplayRecord) -> str:
    """What was clearly wrong with the raw scores, if anything, as in "were 1.22 times too low"."""
    found = _findings_of(record, RAW)
    if found and found[0].where and found[0].kind in _LEVELS:
        return _by_subgroup(record, found)
    passing = f"were at times {found[0].kind}" if found else ""
    overall = (
        _bias(record, RAW)
        or _transient_error(record, found)
        or _slope_error(record, RAW)
        or passing
    )
    return overall or "".join(f"were {error}" for error in _value_errors(record)[:1])


def _error_of(record: ReplayRecord, finding: Finding) -> str:
    """A finding's error in words. That of a wrong slope has no single ratio."""
    error = off_by(finding.ratio.value) if finding.kind in _LEVELS else finding.kind
    return error + _place(record, finding.where)


def _place(record: ReplayRecord, where: dict[str, str]) -> str:
    shown = {
        words.shortened(record.label_of(c), 40): words.shortened(v, 40) for c, v in where.items()
    }
    return place_in_words(shown)


def _value_errors(record: ReplayRecord) -> list[str]:
    """The worst value of each column over the whole log, if it is clearly off. Worst first."""
    worst = []
    for column, groups, *_ in rankings(record):
        worst += [(group, column) for group in groups if group.is_off][:1]
    worst.sort(key=lambda each: -minimum_error(each[0].raw))
    return [off_by(group.raw.value) + _place(record, {c: group.name}) for group, c in worst]


def _worst_values(record: ReplayRecord, fault: str) -> str:
    errors = [error for error in _value_errors(record) if error not in fault][:_MOST_NAMED]
    return f"Over the whole log they were {', and '.join(errors)}." if errors else ""


def _remaining(record: ReplayRecord) -> str:
    """The errors that remain after calibration."""
    method, sentences = record.headline, []
    if fault := _bias(record, method) or _slope_error(record, method):
        sentences.append(f"After calibration, forecasts {fault}.")
    if found := _findings_of(record, method):
        sentences.append(f"The calibrated forecasts have {_count_of_findings(found)}.")
    return " ".join(sentences)


def _count_of_findings(found: list[Finding]) -> str:
    n_open = sum(each.until is None for each in found)
    if len(found) == 1:
        return f"one finding, which {'is still open' if n_open else 'has ended'}"
    return f"{len(found):,} findings, {n_open or 'none'} still open"


def _findings_of(record: ReplayRecord, method: str) -> list[Finding]:
    """The findings that are based on outcomes, costliest first."""
    about = "scores" if method == RAW else "forecasts"
    found = (each for each in record.findings if each.about == about and each.kind != "moved")
    return sorted(found, key=lambda each: -each.loss)


def _by_subgroup(record: ReplayRecord, found: list[Finding]) -> str:
    """As in "were 2.0 times too high where shop is a, and 1.34 times too low where shop is b"."""
    worst: dict[str, Finding] = {}
    for each in found:
        worst.setdefault(str(each.where), each)
    named = list(worst.values())[:_MOST_NAMED]
    errors = (f"{'at times ' * (f.until is not None)}{_error_of(record, f)}" for f in named)
    return f"were {', and '.join(errors)}"


def _transient_error(record: ReplayRecord, found: list[Finding]) -> str:
    """The costliest error that came and went, and so may cancel over the whole log."""
    ratios = [each.ratio.value for each in found if not each.where and each.kind in _LEVELS]
    ratios = ratios or sorted(significant_errors(record), key=lambda r: min(r, 1 / (r + 1e-300)))
    too_low, too_high = [r for r in ratios if r > 1], [r for r in ratios if r < 1]
    if too_low and too_high:
        return f"swung between {off_by(too_low[0])} and {off_by(too_high[0])}"
    return f"were at times {off_by(ratios[0])}" if ratios else ""


def _bias(record: ReplayRecord, method: str) -> str:
    summary = record.summaries[method]
    ratio, low, high = compare(record, method).observed_over_expected
    excess = abs(summary.observed - summary.expected)
    if (low > 1 or high < 1) and excess >= _TRIVIAL_BIAS * _rarer(summary.observed, summary):
        if summary.n_classes:
            gap = number(100 * excess / summary.weight, 2)
            return f"were {'under' if ratio > 1 else 'over'}confident by {gap} points"
        return f"were {off_by(ratio)}"
    return ""


def _slope_error(record: ReplayRecord, method: str) -> str:
    slope = record.summaries[method].measure(calibration_slope)
    if slope.high < 1 - _TRIVIAL_SLOPE_ERROR:
        return "were too extreme"
    return "were too timid" if slope.low > 1 + _TRIVIAL_SLOPE_ERROR else ""


def _rates(record: ReplayRecord) -> str:
    summary = record.summaries[RAW]
    forecast = percent(summary.expected / summary.weight)
    observed = percent(summary.observed / summary.weight)
    if summary.n_classes:
        return f"The model gave its top label {forecast} on average, and {observed} were right."
    return f"The model forecast {forecast}, and the event happened {observed} of the time."


def _incidents(record: ReplayRecord) -> str:
    if not (found := _findings_of(record, RAW)):
        return ""
    what = f"{_error_of(record, found[0])}, {when_of(found[0], clock_of(record))}"
    if len(found) == 1:
        return f"The scores were {what}."
    return f"The scores have {_count_of_findings(found)}. In the costliest they were {what}."


def _brier_caveat(record: ReplayRecord, effect: Effect) -> str:
    """A few confident mistakes can dominate log loss, but not the Brier score."""
    if effect == "helped" and compare(record, record.headline).brier.high >= 0:
        return "The Brier score did not clearly improve, so the gain may rest on a few rows."
    return ""


def better_method(record: ReplayRecord) -> str | None:
    """The method with the lowest log loss, if it beat the first one and the raw score."""
    losses = {name: summary.log_loss for name, summary in record.summaries.items()}
    best = min(losses, key=losses.__getitem__)
    is_better = best != RAW and losses[best] <= losses[record.headline] * (1 - _TRIVIAL_CUT)
    return best if is_better else None
