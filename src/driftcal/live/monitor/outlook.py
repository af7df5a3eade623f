"""What is known so far of each period's forecasts, for any part of the stream.

This only reads. It joins the history to the later rows, whose early reports are weighed by their
exposure.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MODEL, bins_of
from driftcal.core.jit import loop_kernel
from driftcal.core.names import name_of
from driftcal.core.types import Floats, Ints
from driftcal.live.exposure.feed import Feed
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.monitor.evidence import early_evidence
from driftcal.live.monitor.feed import FeedHealth
from driftcal.live.monitor.finding import CLASS
from driftcal.live.monitor.history import (
    N_SUMS,
    NOISE,
    OF_WHOLE,
    RAW,
    REPORTED,
    SERVED,
    VOLUME,
    WEIGHT,
    History,
    sums_of_row,
)
from driftcal.live.monitor.places import Places, class_of
from driftcal.live.monitor.sources import Sources
from driftcal.live.table import Records
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import wilson

# After the history's sums: the events that the reports so far are worth, their surprise over
# `RAW`, the weight that is silent, and the part of that whose delays are not yet known.
TOLD, SURPRISE, SILENCE, UNSURE = range(N_SUMS, N_SUMS + 4)

_AT_ONCE = 2**18
_LEAST_COMPLETE = 0.02  # Below this, a period's observed rate is not given,
_MOST_UNSURE = 0.1  # nor above this.


class Selection(NamedTuple):
    """A checked `where`."""

    k: int | None
    serial: int | None
    codes: dict[int, tuple[int, int]]  # By column: an axis, and a code on it.
    series: int  # Of the history, if above 0.


class Outlook(NamedTuple):
    """Sums by period and class."""

    spans: Ints
    sums: Floats
    chosen: Floats  # The part of them that was issued between two times.
    kept_since: int  # Earlier forecasts are missing.


def select(where: Any, sources: Sources, places: Places, history: History) -> Selection:
    """Check a `where`, and look up its values."""
    if not isinstance(where, Mapping | None):
        raise TypeError(f'where is {where!r}: it must be a dict such as {{"model": "v2"}}')
    k, serial, codes, series = None, None, {}, [OF_WHOLE]
    cells, columns = sources.cells, list(sources.vocabulary.kinds)
    for column, value in (where or {}).items():
        name = name_of(value, f"where[{column!r}]")
        if column == CLASS and sources.columns > 1:
            k = _position(name, list(map(str, range(sources.columns))), column)
        elif column == MODEL:
            versions = sources.versions.by_name
            serial = list(versions.values())[_position(name, list(versions), column)].serial
            is_own = places.known_serials == serial
            series.append(int(history.of_version[: is_own.size][is_own].sum()))
        elif column in columns:
            place, group = columns.index(column), cells.group_of(column)
            axis, code = _code_of(column, name, sources)
            codes[place] = axis, code
            groups, firsts, _ = cells.parts_of(slice(1, cells.table.end))
            is_own = (groups == group) & (firsts == code) & (cells.groups["first"][group] == axis)
            series.append(int(history.of_cell[1 : cells.table.end][is_own].sum()))
        else:
            known = [MODEL, *[CLASS] * (sources.columns > 1), *columns]
            raise ValueError(f"where names {column!r}: this stream has only {', '.join(known)}")
    return Selection(k, serial, codes, series[-1] if len(series) <= 2 else 0)


def _position(name: str, names: list[Any], column: str) -> int:
    if name not in names:
        some = ", ".join(repr(each) for each in names[:20] if each is not None) or "none yet"
        raise ValueError(
            f"{column} has no value {name!r}: it has {some}{', …' * (len(names) > 20)}"
        )
    return names.index(name)


def _code_of(column: str, name: str, sources: Sources) -> tuple[int, int]:
    cells = sources.cells
    axis = int(cells.groups["first"][cells.group_of(column)])
    if column in sources.vocabulary.categories:
        return axis, _position(name, sources.vocabulary.categories[column].names, column)
    ranges = [(a, code) for a in (axis, axis + 1) for code in range(cells.edges_of(a).size + 2)]
    return ranges[_position(name, [sources.name_of(column, *each) for each in ranges], column)]


def look(
    sources: Sources,
    history: History,
    health: FeedHealth,
    feed: Feed | None,
    chosen: Selection,
    since: int,
    until: int,
) -> Outlook:
    """A finished period that lies partly between the times is chosen in proportion."""
    ledger, is_kept = sources.ledger, chosen.series > 0
    rows = _members(sources, chosen, ledger.finished if is_kept else ledger.table.start)
    times = ledger.rows["time"][rows]
    spans = history.spans_with(times)
    sums = np.zeros((2, len(spans), sources.columns, UNSURE + 1))  # Outside the times, and within.
    periods = spans[:, 0].searchsorted(times, "right") - 1
    is_within = (times >= since) & (times < until)
    flat = sums.reshape(-1, *sums.shape[2:])
    targets = is_within * len(spans) + periods
    for start in range(0, rows.size, step := max(_AT_ONCE // sources.columns, 1)):
        _add(flat, targets[start : start + step], rows[start : start + step], sources, health, feed)
    if is_kept:
        starts, ends = history.spans.T
        overlap = np.minimum(ends, until).astype(float) - np.maximum(starts, since)
        share = (overlap / (ends - starts)).clip(0, 1)[:, None, None]
        own, kept = spans[:, 0].searchsorted(starts), history.sums[chosen.series, : len(starts)]
        sums[0, own, :, :N_SUMS] += (1 - share) * kept
        sums[1, own, :, :N_SUMS] += share * kept
        sums[0, own, :, TOLD:SILENCE] += (1 - share) * _in_full(kept)
        sums[1, own, :, TOLD:SILENCE] += share * _in_full(kept)
    is_over = sums[..., SILENCE] == 0
    sums[is_over, TOLD:SILENCE] = _in_full(sums[is_over])
    n_remembered = ledger.table.end - ledger.table.start
    is_whole = is_kept or ledger.counts[0]["issued"] <= n_remembered
    kept_since = UNSET if is_whole else int(ledger.rows["time"][ledger.table.start]) + 1
    return Outlook(spans, sums.sum(axis=0), sums[1], kept_since)


def _members(sources: Sources, chosen: Selection, start: int) -> Ints:
    ledger = sources.ledger
    facts = ledger.rows[start : ledger.table.end]
    is_own = facts["earlier"] == 0 if chosen.serial is None else facts["version"] == chosen.serial
    for column, (axis, code) in chosen.codes.items():
        values = ledger.context[start : ledger.table.end, column]
        if sources.cells.axes["n_bins"][axis]:
            is_own &= (bins_of(values, sources.cells.edges_of(axis)) == code) & (
                values != NOT_GIVEN
            )
        else:
            is_own &= values == code
    return start + np.flatnonzero(is_own)


def _in_full(sums: Floats) -> Floats:
    """`TOLD` and `SURPRISE`, where every outcome is in."""
    return np.stack([sums[..., WEIGHT], sums[..., REPORTED] - sums[..., RAW]], axis=-1)


def _add(
    sums: Floats, targets: Ints, rows: Ints, sources: Sources, health: FeedHealth, feed: Feed | None
) -> None:
    """Until the delays are known, or while its feed is out, a row's silence tells nothing."""
    ledger, raw = sources.ledger, sources.raw_of(rows)
    facts, context = ledger.rows.take(rows), ledger.context.take(rows, axis=0)
    is_open, is_unheard = facts["flags"] & CLOSED == 0, health.is_unheard(facts["time"], context)
    outcomes, to_come = facts["outcome"], np.ones(rows.size)
    due = np.ones((rows.size, max(sources.columns, 2)))
    is_unsure, is_timed = is_open.copy(), np.zeros(rows.size, bool)
    if feed and feed.delays.is_complete:
        delays, windows = feed.delays, (facts["deadline"] - facts["time"]).astype(float)
        ages = (health.as_of - facts["time"]) / windows
        ages = delays.edges.searchsorted(ages + 1e-7, "right") - 1
        states = feed.states_of(delays.channels.places_of(context), ages)
        is_unsure &= is_unheard | (ages < 0)
        is_timed = is_open & ~is_unsure
        due[is_timed] = feed.due[states[is_timed]][:, delays.channels.slot_of] / delays.coverage
        is_early = facts["delay"] * 1e6 / windows > delays.edges[ages] + 1e-6
        outcomes = np.where(is_timed & is_early, SILENT, outcomes)
        if not sources.is_negative:  # Leave out the outcomes that will never be reported.
            heard = due.mean(axis=1).clip(0, 1) * is_timed
            to_come = (delays.coverage * (1 - heard) + 1e-9) / (1 - delays.coverage * heard + 1e-9)
    told, surprise = early_evidence(raw, outcomes, due, sources.is_negative, is_timed[:, None])
    if sources.is_negative:
        told[is_unsure] = surprise[is_unsure] = 0.0
    early = np.stack([told, surprise], axis=-1)
    doubts = np.column_stack([is_unheard & ~is_open, is_unsure])
    forecasts = raw, ledger.served[rows]
    _add_rows(sums, targets, facts, doubts, to_come, early, *forecasts, sources.is_negative)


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
            part = sums_of_row(
                row, is_lost, raw[i, k], served[i, k], class_of(k, len(own)), is_negative
            )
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
