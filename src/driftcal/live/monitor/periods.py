"""Sums of forecasts and outcomes by period of issue, for any subgroup of the stream.

They join the stored history of closed rows to the later rows in the ledger, whose early reports are
weighted by their exposure. `history` tabulates these sums, and `nowcast` starts from them.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.feed import Feed
from driftcal.live.ledger.archive import Archive
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import CLOSED, SILENT, SKIPPED
from driftcal.live.monitor.evidence import early_evidence
from driftcal.live.monitor.feed import FeedHealth
from driftcal.live.monitor.history import (
    N_SUMS,
    NOISE,
    RAW,
    REPORTED,
    SERVED,
    VOLUME,
    WEIGHT,
    History,
)
from driftcal.live.monitor.selection import Selection, select
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import wilson

# After the history's sums: the effective weight of the reports so far, their residual against
# `RAW`, the weight that is still unreported, and the part of that whose delays are not known.
EFFECTIVE, RESIDUAL, UNREPORTED, UNTIMED = range(N_SUMS, N_SUMS + 4)

_CHUNK = 2**18
_LEAST_COMPLETE = 0.02  # Below this, a period's observed rate is not given,
_MOST_UNSURE = 0.1  # nor above this.


class Sources(NamedTuple):
    """The parts of a stream that the sums are computed from."""

    ledger: Ledger
    archive: Archive
    subgroups: Subgroups
    settings: Settings
    history: History
    health: FeedHealth


class Progress(NamedTuple):
    """How complete the reporting of some ledger rows is.

    Attributes:
        outcomes: Those that count at the row's age.
        due: By class, the share of reports expected by now, and `variance` that of its log.
        to_come: For an unreported row, the probability that its outcome will ever be reported.
        is_in_outage: Whether an outage of the feed affects it.
        is_known: Whether the distribution of delays has been estimated.
        is_unsure: Whether it is open and the lack of a report is no evidence, for either reason.
    """

    outcomes: Floats
    sampling: Floats
    due: Floats
    variance: Floats
    to_come: Floats
    is_in_outage: NDArray[np.bool_]
    is_known: bool
    is_unsure: NDArray[np.bool_]


class PeriodSums(NamedTuple):
    """Sums by period and class."""

    spans: Ints
    sums: Floats
    chosen: Floats  # The part of them that was issued between two times.
    kept_since: int  # Earlier forecasts are missing.


def sum_by_period(
    sources: Sources,
    feed: Feed | None,
    chosen: Selection,
    span: tuple[int, int] = (UNSET, NEVER),
    has_finding: bool = False,
    stop: int | None = None,
) -> PeriodSums:
    """The sums of a subgroup. A closed period that is partly within the span counts in proportion.

    A subgroup that has a finding but no stored series is estimated from the archive's sample.
    """
    ledger, history, (since, until) = sources.ledger, sources.history, span
    is_kept, columns = chosen.series > 0, sources.subgroups.columns
    rows = members(sources, chosen, ledger.finished if is_kept else ledger.table.start, stop)
    kept_since = int(history.starts[chosen.series]) if is_kept else UNSET
    kept = history.sums[max(chosen.series, 0), : len(history.spans)]
    if not is_kept and ledger.count.issued > ledger.table.end - ledger.table.start:
        kept_since = int(ledger.rows["time"][ledger.table.start]) + 1
        if has_finding:
            rows = rows[ledger.rows["time"][rows] >= kept_since]
            kept, kept_since = _archived(sources, chosen, kept_since)
    times = ledger.rows["time"][rows]
    spans = history.spans_with(times)
    sums = np.zeros((2, len(spans), columns, UNTIMED + 1))  # Outside the span, and within.
    is_within = (times >= since) & (times < until)
    targets = is_within * len(spans) + spans[:, 0].searchsorted(times, "right") - 1
    flat = sums.reshape(-1, *sums.shape[2:])
    for start in range(0, rows.size, step := max(_CHUNK // columns, 1)):
        some = slice(start, start + step)
        _accumulate(flat, targets[some], _ledger_terms(sources, feed, rows[some]))
    starts, ends = history.spans.T
    overlap = np.minimum(ends, until).astype(float) - np.maximum(starts, since)
    share = (overlap / (ends - starts)).clip(0, 1)[:, None, None]
    own, kept = spans[:, 0].searchsorted(starts), np.concatenate([kept, _in_full(kept)], axis=-1)
    sums[0, own, :, :UNREPORTED] += (1 - share) * kept
    sums[1, own, :, :UNREPORTED] += share * kept
    is_over = sums[..., UNREPORTED] == 0
    sums[is_over, EFFECTIVE:UNREPORTED] = _in_full(sums[is_over])
    return PeriodSums(spans, sums.sum(axis=0), sums[1], kept_since)


def keep_history(sources: Sources, where: dict[str, str]) -> None:
    """Start a stored series for a finding's subgroup, from as far back as its rows are known."""
    with suppress(ValueError):  # Its value has been forgotten.
        chosen = select(where, sources.subgroups, sources.history)
        if chosen.cell and chosen.series <= 0:
            known = sum_by_period(
                sources, None, chosen, has_finding=True, stop=sources.ledger.finished
            )
            sources.history.begin(chosen.cell, known.sums[..., :N_SUMS], known.kept_since)


def members(sources: Sources, chosen: Selection, start: int, stop: int | None = None) -> Ints:
    """The positions of a subgroup's rows in a stretch of the ledger."""
    ledger = sources.ledger
    rows = slice(start, ledger.table.end if stop is None else stop)
    facts, context = ledger.rows[rows], ledger.context[rows]
    return start + np.flatnonzero(chosen.holds(facts["version"], facts["earlier"] > 0, context))


def progress_of(sources: Sources, feed: Feed | None, rows: Ints) -> Progress:
    """How complete the reporting of some ledger rows is."""
    facts, context = sources.ledger.rows.take(rows), sources.ledger.context.take(rows, axis=0)
    is_open, outcomes = facts["flags"] & CLOSED == 0, facts["outcome"]
    is_in_outage = sources.health.is_in_outage(facts["time"], context)
    due, to_come = np.ones((rows.size, max(sources.subgroups.columns, 2))), np.ones(rows.size)
    variance, is_unsure, is_known = np.zeros(due.shape), is_open, False
    if feed and feed.delays.is_complete:
        delays, windows = feed.delays, (facts["deadline"] - facts["time"]).astype(float)
        ages = (sources.health.as_of - facts["time"]) / windows
        ages = delays.edges.searchsorted(ages + 1e-7, "right") - 1
        states = feed.states_of(delays.channels.of_rows(context), ages)
        is_unsure, is_known = is_open & (is_in_outage | (ages < 0)), True
        is_timed, slots = is_open & ~is_unsure, delays.channels.slot_of
        due[is_timed] = feed.due[states[is_timed]][:, slots] / delays.coverage
        variance[is_timed] = delays.variance.T[ages[is_timed]][:, slots]
        is_early = facts["delay"] * 1e6 / windows > delays.edges[ages] + 1e-6
        outcomes = np.where(is_timed & is_early, SILENT, outcomes)
        if not sources.settings.is_negative:  # Leave out the outcomes that will never be reported.
            share = due.mean(axis=1).clip(0, 1) * is_timed
            to_come = (delays.coverage * (1 - share) + 1e-9) / (1 - delays.coverage * share + 1e-9)
    if sources.settings.is_negative:
        due[is_open, 0] = 0.0
    sampling = facts["sampling_weight"] / np.maximum(facts["propensity"], 1e-9)
    return Progress(outcomes, sampling, due, variance, to_come, is_in_outage, is_known, is_unsure)


def _archived(sources: Sources, chosen: Selection, before: int) -> tuple[Floats, int]:
    """The history's sums of the archive's rows before a time, and when those begin."""
    sample, spans = sources.archive.closed, sources.history.spans
    sums, rows = np.zeros((len(spans), sources.subgroups.columns, N_SUMS)), sample.rows
    start = min(int(rows["time"].min(initial=NEVER)), before)
    is_own = chosen.holds(rows["version"], rows["is_shadow"] > 0, sample.context)
    sample = sample.take(np.flatnonzero(is_own & (rows["time"] < before)))
    rows, raw = sample.rows, sources.subgroups.raw_of(sample.scores)
    counts = ~sources.health.is_in_outage(rows["time"], sample.context)
    counts &= (rows["outcome"] != SILENT) | sources.settings.is_negative
    weights = rows["weight"], rows["weight"] * counts, rows["sampling"]
    periods = spans[:, 0].searchsorted(rows["time"], "right") - 1
    _accumulate(sums, periods, _history_terms(*weights, raw, sample.served, rows["outcome"]))
    return sums, start


def _in_full(sums: Floats) -> Floats:
    """`EFFECTIVE` and `RESIDUAL` for periods whose outcomes have all arrived."""
    return np.stack([sums[..., WEIGHT], sums[..., REPORTED] - sums[..., RAW]], axis=-1)


def _ledger_terms(sources: Sources, feed: Feed | None, rows: Ints) -> list[Floats]:
    """What some ledger rows add to each sum. An open row counts as far as it will be reported."""
    ledger, is_negative = sources.ledger, sources.settings.is_negative
    facts, raw = ledger.rows.take(rows), sources.subgroups.raw_of(ledger.scores[rows])
    known, is_open = progress_of(sources, feed, rows), facts["flags"] & CLOSED == 0
    is_timed, is_silent = (is_open & ~known.is_unsure)[:, None], facts["outcome"] == SILENT
    effective, residual = early_evidence(raw, known.outcomes, known.due, is_negative, is_timed)
    is_lost = ~is_open & (known.is_in_outage | (is_silent & (not is_negative)))
    is_lost |= (facts["flags"] & SKIPPED > 0) | (facts["propensity"] == 0)
    weight = np.where(is_lost, 0.0, facts["repeats"] * known.sampling.astype(float))
    expected = weight * np.where(is_silent & is_open, known.to_come, 1.0)
    volume = facts["repeats"].astype(float) * facts["sampling_weight"]
    is_used, unreported = ~(known.is_unsure & is_negative), expected * (is_silent & is_open)
    forecasts = raw, ledger.served[rows]
    return [
        *_history_terms(volume, expected, known.sampling, *forecasts, facts["outcome"]),
        (expected * is_used)[:, None] * effective,
        (weight * is_used)[:, None] * residual,
        unreported[:, None],
        (unreported * known.is_unsure)[:, None],
    ]


def _history_terms(
    volume: Floats, weight: Floats, sampling: Floats, raw: Floats, served: Floats, outcomes: Floats
) -> list[Floats]:
    """What each row adds to each of the history's sums, by class."""
    w, noise, columns = weight[:, None], (weight * sampling)[:, None], raw.shape[1]
    y = outcomes[:, None].clip(0) if columns == 1 else outcomes[:, None] == np.arange(columns)
    return [volume[:, None], w, noise, w * raw, w * served, w * y, noise * y]


def _accumulate(sums: Floats, periods: Ints, terms: list[Floats]) -> None:
    """Add each row's terms to the sums of its period."""
    cells = periods[:, None] * sums.shape[1] + np.arange(sums.shape[1])
    for total, term in zip(np.moveaxis(sums, -1, 0), terms, strict=True):
        values = np.broadcast_to(term, cells.shape).ravel()
        total += np.bincount(cells.ravel(), values, total.size).reshape(total.shape)


def history_table(periods: PeriodSums, k: int | None) -> dict[str, NDArray[Any]]:
    """See `LiveCalibrator.history`."""
    is_shown = (periods.sums[:, 0, VOLUME] > 0) & (periods.spans[:, 0] >= periods.kept_since)
    classes = np.arange(periods.sums.shape[1]) if k is None else np.array([k])
    spans = periods.spans[is_shown].repeat(classes.size, axis=0) / SECOND
    sums = periods.sums[is_shown][:, classes].reshape(-1, UNTIMED + 1).T
    weight = np.where(sums[WEIGHT] > 0, sums[WEIGHT], np.nan)
    complete = np.nan_to_num(sums[EFFECTIVE] / weight).clip(0, 1)
    effective = np.maximum(sums[EFFECTIVE], 1e-9)
    least, most = sums[REPORTED] / weight, (sums[REPORTED] + sums[UNREPORTED]) / weight
    rate = (sums[RAW] / weight + sums[RESIDUAL] / effective).clip(least, most).clip(0, 1)
    low, high = wilson(rate, effective * weight / np.maximum(sums[NOISE], 1e-300))
    is_unsure = sums[UNTIMED] > 0
    table = {
        "start": spans[:, 0],
        "end": spans[:, 1],
        "class": np.tile(classes, is_shown.sum()),
        "forecasts": sums[VOLUME],
        "raw": sums[RAW] / weight,
        "served": sums[SERVED] / weight,
        "observed": np.where(
            (complete < _LEAST_COMPLETE) | (sums[UNTIMED] > _MOST_UNSURE * weight), np.nan, rate
        ),
        "low": np.where(is_unsure, np.minimum(low, least), low),
        "high": np.where(is_unsure, np.maximum(high, most).clip(0, 1), high),
        "complete": complete,
    }
    if classes.size == 1:
        del table["class"]
    return table
