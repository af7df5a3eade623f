"""What the page of one stream shows. The stream waits for `look_at`, but not for `parts_of`."""

import heapq
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from driftcal.core.context import MODEL, SEGMENT
from driftcal.core.maps.frozen import FrozenMap
from driftcal.evaluate.record import map_curve
from driftcal.live import Finding
from driftcal.live.monitor.finding import CLASS
from driftcal.live.status import SegmentStatus
from driftcal.metrics import Estimate, RunningSummary, observed_over_expected
from driftcal.report import plot_reliability
from driftcal.report.axes import as_dates
from driftcal.report.findings import entry_of, place_of
from driftcal.report.history import History, draw_rates, draw_volume
from driftcal.report.markup import picture
from driftcal.report.page import main_figures
from driftcal.report.plots import draw_maps
from driftcal.report.words import Cell, count, number, percent, points, span
from driftcal.serve.overview import state_of
from driftcal.serve.publishing import conflict_of
from driftcal.serve.remedies import Steered, setting_in_words
from driftcal.serve.schemas import Status
from driftcal.serve.stream import Stream

_MOST_ROWS = 20
_MOST_VERSIONS = 8
_MOST_MAPS = 4
_STEERED = "#6b3fa0"
_LARGE = 250_000  # Open windows. Each history and nowcast reads them all, while the stream waits.
_LARGE_RELOAD = 120
_RECENT = {"Last hour": 3600, "Last day": 86_400, "Last week": 604_800, "Last 30 days": 2_592_000}


class Seen(NamedTuple):
    """Copies of all that the page needs."""

    now: float
    status: Status
    n_classes: int | None
    columns: Mapping[str, str]
    findings: list[Finding]
    where: dict[str, str]
    history: History | None
    problem: str  # Why there is no history.
    recent: dict[str, Estimate]
    versions: dict[str, History | None]
    maps: dict[str, FrozenMap]
    segments: dict[str, SegmentStatus]
    summaries: dict[str, RunningSummary]
    steered: Steered


def parameters_of(stream: Stream) -> set[str]:
    """What a query may narrow the history by."""
    return {*stream.live.columns, MODEL, *([CLASS] if stream.live.n_classes else [])}


def look_at(stream: Stream, where: dict[str, str]) -> Seen:
    """Read a stream."""
    live, status, now = stream.live, stream.status(), stream.clock.now
    findings = live.findings(ended=True, time=now)
    if live.n_classes:
        named = (each.where[CLASS] for each in findings if CLASS in each.where)
        where.setdefault(CLASS, next(named, "0"))
    is_large = status.remembered > _LARGE
    history, problem, recent = None, "No forecasts are on record for this", {}
    try:
        history = _history(stream, where)
        for name, seconds in ({"Last day": _RECENT["Last day"]} if is_large else _RECENT).items():
            if history is None or now - seconds > history["end"][-1]:
                continue
            recent[name] = live.nowcast(now - seconds, where=where)
            if now - seconds <= history["start"][0]:
                break
    except ValueError as error:  # An unknown value, or one whose older forecasts are not kept.
        problem = str(error)
    latest, (term, pinned) = list(status.models)[-_MOST_VERSIONS:], stream.in_force
    has_means = not (live.n_classes or is_large)
    return Seen(
        now,
        status,
        live.n_classes,
        live.columns,
        findings,
        where,
        history,
        problem,
        recent,
        {name: _history(stream, {MODEL: name}) if has_means else None for name in latest},
        {
            name: pinned.select(model=name) if term.pinned else live.freeze(model=name)
            for name in latest[-_MOST_MAPS:]
        },
        live.segments(),
        live.summaries(),
        Steered(live.changes(), live.exclusions(), live.settled, conflict_of(stream)),
    )


def _history(stream: Stream, where: dict[str, str]) -> History | None:
    history = stream.live.history(where)
    return history if history["forecasts"].any() else None


def parts_of(seen: Seen) -> dict[str, Any]:
    """The values of the template."""
    current = [each for each in seen.findings if each.until is None]
    ended = sorted(
        (each for each in seen.findings if each.until is not None), key=lambda each: -each.since
    )
    state = state_of(current, bool(seen.status.scores))
    current.sort(key=lambda each: each.about != state)
    is_caught_up = state == "scores" and any(each.kind != "moved" for each in current)
    pace = {"reload_seconds": _LARGE_RELOAD} if seen.status.remembered > _LARGE else {}
    return pace | {
        "seen": seen,
        "status": seen.status,
        "state": state,
        "is_caught_up": is_caught_up,
        "kinds": {each.kind for each in current if each.about == state},
        "settings": {name: setting_in_words(name, v) for name, v in seen.status.settings.items()},
        "n_current": len(current),
        "current": [entry_of(each) for each in current[:_MOST_ROWS]],
        "ended": [entry_of(each) for each in ended[:_MOST_ROWS]],
        "place": place_of(seen.where),
        "history": _history_plots(seen),
        "recent": {
            name: Cell(percent(rate.value), span(rate, points))
            for name, rate in seen.recent.items()
            if math.isfinite(rate.value)
        },
        "evidence": _evidence(seen) if seen.status.scores else None,
        "versions": _versions(seen),
        "segments": _segments(seen.segments, current),
    }


def _history_plots(seen: Seen) -> dict[str, str] | None:
    if not (history := seen.history):
        return None
    own = [each for each in seen.findings if _overlap(seen.where, each.where)]

    def marked(draw: Callable[[Axes], None]) -> str:
        def draw_both(ax: Axes) -> None:
            draw(ax)
            _mark_changes(ax, seen, history["start"][0])

        return picture(draw_both)

    return {
        "rates": marked(lambda ax: draw_rates(ax, history, own, seen.now)),
        "volume": marked(lambda ax: draw_volume(ax, history, seen.now)),
    }


def _overlap(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return all(one.get(column, value) == value for column, value in other.items())


def _mark_changes(ax: Axes, seen: Seen, start: float) -> None:
    """A line at each change, and a band over what is excluded."""
    for change in seen.steered.changes[-_MOST_ROWS:]:
        if start <= change.time <= seen.now + 1:  # The latest may lie on the plot's edge.
            style: dict[str, Any] = {"linestyle": ":", "linewidth": 1.5, "clip_on": False}
            ax.axvline(as_dates(np.array([change.time]))[0], color=_STEERED, **style)
    for each in seen.steered.exclusions[-_MOST_ROWS:]:
        since, until = as_dates(np.clip(each.span, start, seen.now))
        if since < until and _overlap(seen.where, each.where):
            ax.axvspan(since, until, color=_STEERED, alpha=0.13, linewidth=0)


def _evidence(seen: Seen) -> dict[str, Any]:
    raw, issued = seen.summaries["raw"], seen.summaries["issued"]
    curves = {
        f"version {name}" if name else "unnamed version": map_curve(frozen, seen.n_classes or 0)
        for name, frozen in seen.maps.items()
    }
    compared = {"raw": raw, "calibrated": issued}
    sides = [main_figures(each, each.measure(observed_over_expected)) for each in (raw, issued)]
    return {
        "figures": list(zip(*sides, strict=True)),
        "reliability": picture(lambda ax: plot_reliability(compared, ax=ax), 4.2),
        "map": picture(lambda ax: draw_maps(ax, curves, raw), 4.2),
    }


def _versions(seen: Seen) -> list[list[str]]:
    """Newest first: its name, outcomes learned, and its mean score, forecast and outcome."""
    table = []
    for name, history in reversed(seen.versions.items()):
        means = [math.nan] * 3
        if (
            history
            and (used := np.isfinite(history["observed"]) & (history["forecasts"] > 0)).any()
        ):
            weights = history["forecasts"][used]
            means = [
                float(np.average(history[column][used], weights=weights))
                for column in ("raw", "served", "observed")
            ]
        table.append([name, count(seen.status.models[name]), *map(percent, means)])
    return table


def _segments(segments: dict[str, SegmentStatus], current: list[Finding]) -> list[list[str]]:
    """Those with findings first, and then those that need the largest correction."""
    named = dict.fromkeys(each.where[SEGMENT] for each in current if SEGMENT in each.where)
    ranks = {name: rank for rank, name in enumerate(named)}

    def need(name: str) -> tuple[int, float]:
        odds = segments[name].odds
        factors = odds if isinstance(odds, tuple) else (odds,)
        return ranks.get(name, len(ranks)), -max(max(factors), 1 / min(factors))

    return [
        [name, count(segments[name].events), _odds(segments[name].odds), "yes" * (name in ranks)]
        for name in heapq.nsmallest(_MOST_ROWS, segments, key=need)
    ]


def _odds(odds: float | tuple[float, ...]) -> str:
    if isinstance(odds, tuple):
        return f"× {number(min(odds))} to {number(max(odds))}"
    return f"× {number(odds)}"
