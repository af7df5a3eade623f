"""What is known so far of each period's forecasts, for any part of the stream.

This only reads. It joins the history to the rows that are still in play, whose early reports are
weighed as the level weighs them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from driftcal.core.context import MODEL, bins_of
from driftcal.core.jit import kernel, loop_kernel
from driftcal.core.names import name_of
from driftcal.core.types import Floats, Ints
from driftcal.live.evidence import cohorts as sums_of
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.rows import CLOSED, SILENT
from driftcal.live.ledger.vocabulary import NOT_GIVEN
from driftcal.live.model import shrinkage
from driftcal.live.model.level import surprise_of
from driftcal.live.monitor.finding import CLASS
from driftcal.live.monitor.history import (
    BASE,
    N_SUMS,
    NOISE,
    OF_WHOLE,
    RAW,
    REPORTED,
    SERVED,
    VOLUME,
    WEIGHT,
    History,
    add_to,
    sums_of_row,
)
from driftcal.live.monitor.places import Places, class_of
from driftcal.live.monitor.sources import Sources
from driftcal.live.table import Records
from driftcal.live.times import SECOND
from driftcal.metrics.intervals import wilson

# After the history's sums: the events that the reports so far are worth, their surprise over
# `BASE`, the weight that is silent, and the part of that whose delays are not yet known.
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
            versions = sources.model.versions.by_name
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


def look(sources: Sources, history: History, chosen: Selection, since: int, until: int) -> Outlook:
    """A finished period that lies partly between the times is chosen in proportion."""
    ledger, is_kept = sources.ledger, chosen.series > 0
    rows = _members(sources, chosen, ledger.settled if is_kept else ledger.table.start)
    times = ledger.rows["time"][rows]
    spans = history.spans_with(times)
    sums = np.zeros((2, len(spans), sources.columns, UNSURE + 1))  # Outside the times, and within.
    periods = spans[:, 0].searchsorted(times, "right") - 1
    is_within = (times >= since) & (times < until)
    is_open = ledger.rows["flags"][rows] & CLOSED == 0
    flat = sums.reshape(-1, *sums.shape[2:])
    targets = is_within * len(spans) + periods
    _add(flat, targets[~is_open], rows[~is_open], sources, history)
    if is_kept:
        starts, ends = history.spans.T
        overlap = np.minimum(ends, until).astype(float) - np.maximum(starts, since)
        share = (overlap / (ends - starts)).clip(0, 1)[:, None, None]
        own, kept = spans[:, 0].searchsorted(starts), history.sums[chosen.series, : len(starts)]
        sums[0, own, :, :N_SUMS] += (1 - share) * kept
        sums[1, own, :, :N_SUMS] += share * kept
    sums[..., TOLD], sums[..., SURPRISE] = sums[..., WEIGHT], sums[..., REPORTED] - sums[..., BASE]
    _add_open(flat, targets[is_open], rows[is_open], sources, history)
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


def _add(sums: Floats, targets: Ints, rows: Ints, sources: Sources, history: History) -> None:
    ledger = sources.ledger
    for start in range(0, rows.size, step := max(_AT_ONCE // sources.columns, 1)):
        some = rows[start : start + step]
        served = ledger.served[some]
        is_unheard = history.is_unheard[some]
        base = sources.model.expected[some]
        facts, raw, own = ledger.rows[some], sources.raw_of(some), targets[start : start + step]
        _add_rows(sums, own, facts, is_unheard, raw, served, base, sources.is_negative)


@loop_kernel
def _add_rows(
    sums: Floats,
    targets: Ints,
    rows: Records,
    is_unheard: NDArray[np.bool_],
    raw: Floats,
    served: Floats,
    base: Floats,
    is_negative: bool,
) -> None:
    for i in range(rows.size):
        row, own = rows[i], sums[targets[i]]
        is_silent = row["outcome"] == SILENT and not row["flags"] & CLOSED
        for k in range(len(own)):
            forecasts = raw[i, k], served[i, k], base[i, k]
            part = sums_of_row(row, is_unheard[i], *forecasts, class_of(k, len(own)), is_negative)
            add_to(own[k], part)
            own[k, SILENCE] += is_silent * part[WEIGHT]


def _add_open(sums: Floats, targets: Ints, rows: Ints, sources: Sources, history: History) -> None:
    """Sum the rows by target and cohort, and weigh each group's reports by its age."""
    if not rows.size:
        return
    cohorts, feed, n_slots = sources.cohorts, sources.model.feed, sources.cohorts.table.end
    slots = np.where(rows < sources.ledger.in_play.stop, cohorts.slot_of[rows], n_slots)
    keys = targets * (n_slots + 1) + slots
    distinct = np.unique(keys[np.diff(keys, prepend=-1) != 0])
    groups = np.zeros((distinct.size, *sums.shape[1:]))
    _add(groups, distinct.searchsorted(keys), rows, sources, history)
    targets, slots = np.divmod(distinct, n_slots + 1)
    # Rows that are not yet counted have a slot of their own, of which nothing is due.
    due, trust = (
        np.zeros((n_slots + 1, feed.due.shape[1])),
        np.zeros((n_slots + 1, feed.trusted.shape[1])),
    )
    due[:-1] = feed.due[:n_slots] / np.maximum(cohorts.records["rows"][:n_slots, None], 1)
    reported = cohorts.sums[:n_slots, :, sums_of.REPORTED]
    trust[:-1] = np.where(reported > 0, feed.trusted[:n_slots] / np.maximum(reported, 1e-300), 1)
    trust[~due.any(axis=1)] = 0.0  # Such a reading may be from before the delays were known.
    _weigh(groups, due[slots], trust[slots], sources.knows_delays, sources.is_negative)
    # Leave out the outcomes that will never be reported.
    final = np.maximum(sources.coverage * groups[..., WEIGHT], groups[..., TOLD])
    final = np.maximum(final, groups[..., WEIGHT] - groups[..., SILENCE])
    kept = final / np.maximum(groups[..., WEIGHT], 1e-300)
    groups[..., SILENCE] -= groups[..., WEIGHT] - final
    groups[..., [WEIGHT, NOISE, RAW, SERVED, BASE]] *= kept[..., None]
    np.add.at(sums, targets, groups)


@kernel
def _weigh(
    groups: Floats, due: Floats, trust: Floats, knows_delays: bool, is_negative: bool
) -> None:
    """Write what each group's reports tell. With no delays, silence tells nothing."""
    columns, n_classes = groups.shape[1], trust.shape[1]
    pools = np.zeros((n_classes, shrinkage.POOL + 1))
    expected, reported = np.empty(n_classes), np.empty(n_classes)
    for g, own in enumerate(groups):
        events, silent = own[0, WEIGHT], own[0, SILENCE]
        if not (knows_delays and silent > 0.0):
            heard = 0.0 if is_negative and silent > 0.0 else events - silent
            for k in range(columns if events > 0.0 else 0):
                own[k, TOLD], own[k, UNSURE] = heard, silent
                own[k, SURPRISE] = (
                    own[k, REPORTED] - own[k, BASE] * heard / events if heard else 0.0
                )
            continue
        expected[0], reported[0] = events - own[0, BASE], events - silent - own[0, REPORTED]
        for k in range(columns):
            expected[class_of(k, columns)] = own[k, BASE]
            reported[class_of(k, columns)] = own[k, REPORTED]
        for k in range(n_classes):
            reported[k] *= trust[g, k]
        surprise_of(pools, events, expected, reported, due[g])
        for k in range(columns):
            pool = pools[class_of(k, columns)]
            own[k, TOLD], own[k, SURPRISE] = pool[shrinkage.EVENTS], pool[shrinkage.SURPRISE]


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
    rate = (sums[BASE] / weight + sums[SURPRISE] / told).clip(least, most).clip(0, 1)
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
