"""What is known so far of each period's forecasts, for any part of the stream.

This only reads. It joins the history to the later rows, whose early reports are weighed by their
exposure.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.kernels.jit import loop_kernel
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.feed import Feed
from driftcal.live.ledger.archive import Archive
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.deadlines import NEVER
from driftcal.live.ledger.ledger import Ledger
from driftcal.live.ledger.rows import CLOSED, SILENT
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
    sums_of_row,
)
from driftcal.live.monitor.selection import Selection, select
from driftcal.live.monitor.subgroups import Subgroups
from driftcal.live.settings import Settings
from driftcal.live.table import Records
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import wilson

# After the history's sums: the events that the reports so far are worth, their surprise over
# `RAW`, the weight that is silent, and the part of that whose delays are not yet known.
TOLD, SURPRISE, SILENCE, UNSURE = range(N_SUMS, N_SUMS + 4)

_AT_ONCE = 2**18
_LEAST_COMPLETE = 0.02  # Below this, a period's observed rate is not given,
_MOST_UNSURE = 0.1  # nor above this.


class Sources(NamedTuple):
    """What an outlook is made from."""

    ledger: Ledger
    archive: Archive
    subgroups: Subgroups
    settings: Settings
    history: History
    health: FeedHealth


class Progress(NamedTuple):
    """How far along some ledger rows' reports are.

    Attributes:
        outcomes: Those that count at the row's age.
        due: By class, the share of reports that should have come, and `variance` that of its log.
        to_come: For a silent row, the chance that its outcome will ever be reported.
        is_in_doubt: Whether its feed is or was out.
        is_known: Whether the delays are.
        is_unsure: Whether it is open and its silence tells nothing, for either reason.
    """

    outcomes: Floats
    sampling: Floats
    due: Floats
    variance: Floats
    to_come: Floats
    is_in_doubt: NDArray[np.bool_]
    is_known: bool
    is_unsure: NDArray[np.bool_]


class Outlook(NamedTuple):
    """Sums by period and class."""

    spans: Ints
    sums: Floats
    chosen: Floats  # The part of them that was issued between two times.
    kept_since: int  # Earlier forecasts are missing.


def look(
    sources: Sources,
    feed: Feed | None,
    chosen: Selection,
    span: tuple[int, int] = (UNSET, NEVER),
    has_finding: bool = False,
    stop: int | None = None,
) -> Outlook:
    """A finished period that lies partly within the span is chosen in proportion.

    A subgroup that has a finding but no series is traced back through the archive's sample.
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
    sums = np.zeros((2, len(spans), columns, UNSURE + 1))  # Outside the span, and within.
    is_within = (times >= since) & (times < until)
    targets = is_within * len(spans) + spans[:, 0].searchsorted(times, "right") - 1
    flat = sums.reshape(-1, *sums.shape[2:])
    for start in range(0, rows.size, step := max(_AT_ONCE // columns, 1)):
        _add(flat, targets[start : start + step], rows[start : start + step], sources, feed)
    starts, ends = history.spans.T
    overlap = np.minimum(ends, until).astype(float) - np.maximum(starts, since)
    share = (overlap / (ends - starts)).clip(0, 1)[:, None, None]
    own, kept = spans[:, 0].searchsorted(starts), np.concatenate([kept, _in_full(kept)], axis=-1)
    sums[0, own, :, :SILENCE] += (1 - share) * kept
    sums[1, own, :, :SILENCE] += share * kept
    is_over = sums[..., SILENCE] == 0
    sums[is_over, TOLD:SILENCE] = _in_full(sums[is_over])
    return Outlook(spans, sums.sum(axis=0), sums[1], kept_since)


def keep_history(sources: Sources, where: dict[str, str]) -> None:
    """Give a finding's subgroup a series, from as far back as its rows are known."""
    with suppress(ValueError):  # Its value has been forgotten.
        chosen = select(where, sources.subgroups, sources.history)
        if chosen.cell and chosen.series <= 0:
            known = look(sources, None, chosen, has_finding=True, stop=sources.ledger.finished)
            sources.history.begin(chosen.cell, known.sums[..., :N_SUMS], known.kept_since)


def members(sources: Sources, chosen: Selection, start: int, stop: int | None = None) -> Ints:
    """The chosen rows of a stretch of the ledger."""
    ledger = sources.ledger
    rows = slice(start, ledger.table.end if stop is None else stop)
    facts, context = ledger.rows[rows], ledger.context[rows]
    return start + np.flatnonzero(chosen.holds(facts["version"], facts["earlier"] > 0, context))


def progress_of(sources: Sources, feed: Feed | None, rows: Ints) -> Progress:
    """For some ledger rows."""
    facts, context = sources.ledger.rows.take(rows), sources.ledger.context.take(rows, axis=0)
    is_open, outcomes = facts["flags"] & CLOSED == 0, facts["outcome"]
    is_in_doubt = sources.health.is_in_doubt(facts["time"], context)
    due, to_come = np.ones((rows.size, max(sources.subgroups.columns, 2))), np.ones(rows.size)
    variance, is_unsure, is_known = np.zeros(due.shape), is_open, False
    if feed and feed.delays.is_complete:
        delays, windows = feed.delays, (facts["deadline"] - facts["time"]).astype(float)
        ages = (sources.health.as_of - facts["time"]) / windows
        ages = delays.edges.searchsorted(ages + 1e-7, "right") - 1
        states = feed.states_of(delays.channels.places_of(context), ages)
        is_unsure, is_known = is_open & (is_in_doubt | (ages < 0)), True
        is_timed, slots = is_open & ~is_unsure, delays.channels.slot_of
        due[is_timed] = feed.due[states[is_timed]][:, slots] / delays.coverage
        variance[is_timed] = delays.variance.T[ages[is_timed]][:, slots]
        is_early = facts["delay"] * 1e6 / windows > delays.edges[ages] + 1e-6
        outcomes = np.where(is_timed & is_early, SILENT, outcomes)
        if not sources.settings.is_negative:  # Leave out the outcomes that will never be reported.
            heard = due.mean(axis=1).clip(0, 1) * is_timed
            to_come = (delays.coverage * (1 - heard) + 1e-9) / (1 - delays.coverage * heard + 1e-9)
    if sources.settings.is_negative:
        due[is_open, 0] = 0.0
    sampling = facts["sampling_weight"] / np.maximum(facts["propensity"], 1e-9)
    return Progress(outcomes, sampling, due, variance, to_come, is_in_doubt, is_known, is_unsure)


def _archived(sources: Sources, chosen: Selection, before: int) -> tuple[Floats, int]:
    """The history's sums of the archive's rows before a time, and when those begin."""
    sample, spans, columns = (
        sources.archive.closed,
        sources.history.spans,
        sources.subgroups.columns,
    )
    sums, rows = np.zeros((len(spans), columns, N_SUMS)), sample.rows
    start = min(int(rows["time"].min(initial=NEVER)), before)
    is_own = chosen.holds(rows["version"], rows["is_shadow"] > 0, sample.context)
    sample = sample.take(np.flatnonzero(is_own & (rows["time"] < before)))
    rows, outcomes = sample.rows, sample.rows["outcome"][:, None]
    counts = ~sources.health.is_in_doubt(rows["time"], sample.context)
    counts &= (rows["outcome"] != SILENT) | sources.settings.is_negative
    seen = outcomes.clip(0) if columns == 1 else outcomes == np.arange(columns)
    each = 1.0, 1.0, rows["sampling"][:, None], sources.subgroups.raw_of(sample.scores)
    added = np.stack(np.broadcast_arrays(*each, sample.served, seen, seen * each[2]), axis=-1)
    added[~counts, :, WEIGHT:] = 0.0
    periods = spans[:, 0].searchsorted(rows["time"], "right") - 1
    np.add.at(sums, periods, added * rows["weight"][:, None, None])
    return sums, start


def _in_full(sums: Floats) -> Floats:
    """`TOLD` and `SURPRISE`, where every outcome is in."""
    return np.stack([sums[..., WEIGHT], sums[..., REPORTED] - sums[..., RAW]], axis=-1)


def _add(sums: Floats, targets: Ints, rows: Ints, sources: Sources, feed: Feed | None) -> None:
    ledger, is_negative = sources.ledger, sources.settings.is_negative
    facts, raw = ledger.rows.take(rows), sources.subgroups.raw_of(ledger.scores[rows])
    known, is_open = progress_of(sources, feed, rows), facts["flags"] & CLOSED == 0
    is_timed = (is_open & ~known.is_unsure)[:, None]
    early = np.stack(early_evidence(raw, known.outcomes, known.due, is_negative, is_timed), axis=-1)
    early[known.is_unsure & is_negative] = 0.0
    doubts = np.column_stack([known.is_in_doubt & ~is_open, known.is_unsure])
    forecasts = raw, ledger.served[rows]
    _add_rows(sums, targets, facts, doubts, known.to_come, early, *forecasts, is_negative)


@loop_kernel
def _add_rows(
    sums: Floats,
    targets: Ints,
    rows: Records,
    doubts: NDArray[np.bool_],
    to_come: Floats,
    early: Floats,
    raw: Floats,
    served: Floats,
    is_negative: bool,
) -> None:
    for i in range(rows.size):
        row, own, is_lost, is_unsure = rows[i], sums[targets[i]], doubts[i, 0], doubts[i, 1]
        is_silent = row["outcome"] == SILENT and not row["flags"] & CLOSED
        share = to_come[i] if is_silent else 1.0
        for k in range(len(own)):
            column = k + (len(own) == 1)
            part = sums_of_row(row, is_lost, raw[i, k], served[i, k], column, is_negative)
            for column in range(N_SUMS):
                own[k, column] += part[column] * (1.0 if column == VOLUME else share)
            own[k, TOLD] += share * part[WEIGHT] * early[i, k, 0]
            own[k, SURPRISE] += part[WEIGHT] * early[i, k, 1]
            own[k, SILENCE] += is_silent * share * part[WEIGHT]
            own[k, UNSURE] += (is_silent and is_unsure) * share * part[WEIGHT]


def tabulate(outlook: Outlook, k: int | None) -> dict[str, NDArray[Any]]:
    """See `LiveCalibrator.history`."""
    is_shown = (outlook.sums[:, 0, VOLUME] > 0) & (outlook.spans[:, 0] >= outlook.kept_since)
    classes = np.arange(outlook.sums.shape[1]) if k is None else np.array([k])
    spans = outlook.spans[is_shown].repeat(classes.size, axis=0) / SECOND
    sums = outlook.sums[is_shown][:, classes].reshape(-1, UNSURE + 1).T
    weight = np.where(sums[WEIGHT] > 0, sums[WEIGHT], np.nan)
    complete = np.nan_to_num(sums[TOLD] / weight).clip(0, 1)
    told = np.maximum(sums[TOLD], 1e-9)
    least, most = sums[REPORTED] / weight, (sums[REPORTED] + sums[SILENCE]) / weight
    rate = (sums[RAW] / weight + sums[SURPRISE] / told).clip(least, most).clip(0, 1)
    low, high = wilson(rate, told * weight / np.maximum(sums[NOISE], 1e-300))
    is_unsure = sums[UNSURE] > 0
    table = {
        "start": spans[:, 0],
        "end": spans[:, 1],
        "class": np.tile(classes, is_shown.sum()),
        "forecasts": sums[VOLUME],
        "raw": sums[RAW] / weight,
        "served": sums[SERVED] / weight,
        "observed": np.where(
            (complete < _LEAST_COMPLETE) | (sums[UNSURE] > _MOST_UNSURE * weight), np.nan, rate
        ),
        "low": np.where(is_unsure, np.minimum(low, least), low),
        "high": np.where(is_unsure, np.maximum(high, most).clip(0, 1), high),
        "complete": complete,
    }
    if classes.size == 1:
        del table["class"]
    return table
