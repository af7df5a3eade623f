"""The page of one stream. Its requests wait while it is read, but not while plots are drawn."""

import heapq
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from driftcal.core.context import MODEL, SEGMENT
from driftcal.evaluate.record import map_curve
from driftcal.evaluate.replaying.plan import format_duration
from driftcal.live import Finding
from driftcal.live.monitor.finding import CLASS
from driftcal.live.status import SegmentStatus
from driftcal.metrics import Estimate, observed_over_expected
from driftcal.report import plot_reliability
from driftcal.report.axes import as_dates
from driftcal.report.findings import entry_of, place_of
from driftcal.report.history import History, draw_rates, draw_volume
from driftcal.report.markup import picture
from driftcal.report.page import main_figures
from driftcal.report.plots import draw_maps
from driftcal.report.words import Cell, count, number, percent, points, span
from driftcal.serve.overview import state_of
from driftcal.serve.publishing import pin_conflict
from driftcal.serve.stream import Stream

_MAX_ROWS = 20
_MAX_VERSIONS = 8
_MAX_MAPS = 4
_CHANGE_COLOR = "#6b3fa0"
_LARGE = 250_000  # Open windows. Each history and nowcast reads them all, while the stream waits.
_LARGE_RELOAD = 120
_RECENT = {"Last hour": 3600, "Last day": 86_400, "Last week": 604_800, "Last 30 days": 2_592_000}


def query_parameters(stream: Stream) -> set[str]:
    """The columns by which the history can be filtered."""
    return {*stream.live.columns, MODEL, *([CLASS] if stream.live.n_classes else [])}


class StreamView:
    """A copy of all that the page shows. The history and nowcasts are of the subgroup `where`."""

    def __init__(self, stream: Stream, where: dict[str, str]) -> None:
        live, (activation, pinned) = stream.live, stream.in_force
        self.now, self.status, self.where = stream.clock.now, stream.status(), where
        self.n_classes, self.columns = live.n_classes, live.columns
        self.is_large = self.status.remembered > _LARGE
        self.findings = live.findings(ended=True, time=self.now)
        self.segments, self.summaries = live.segments(), live.summaries()
        self.changes, self.exclusions = live.changes(), live.exclusions()
        self.settled, self.conflict = live.settled, pin_conflict(stream)
        if live.n_classes:
            named = (each.where[CLASS] for each in self.findings if CLASS in each.where)
            where.setdefault(CLASS, next(named, "0"))

        self.history, self.no_history_reason = None, "No forecasts are on record for this"
        self.nowcasts: dict[str, Estimate] = {}
        try:
            self.history = _history(stream, where)
            if self.history:
                self._add_nowcasts(stream, self.history["start"][0], self.history["end"][-1])
        except ValueError as error:  # An unknown value, or one whose older forecasts are not kept.
            self.no_history_reason = str(error)

        models = list(self.status.models)[-_MAX_VERSIONS:]
        has_means = not (live.n_classes or self.is_large)
        self.versions = {m: _history(stream, {MODEL: m}) if has_means else None for m in models}
        freeze = pinned.select if activation.pinned else live.freeze
        self.maps = {name: freeze(model=name) for name in models[-_MAX_MAPS:]}

    def _add_nowcasts(self, stream: Stream, start: float, end: float) -> None:
        """One for each recent period with forecasts, up to the first that covers the history."""
        for period in ["Last day"] if self.is_large else _RECENT:
            if (since := self.now - _RECENT[period]) <= end:
                self.nowcasts[period] = stream.live.nowcast(since, where=self.where)
                if since <= start:
                    break


def _history(stream: Stream, where: dict[str, str]) -> History | None:
    history = stream.live.history(where)
    return history if history["forecasts"].any() else None


def template_values(view: StreamView) -> dict[str, Any]:
    """The variables of stream.html."""
    current = [each for each in view.findings if each.until is None]
    ended = [each for each in view.findings if each.until is not None]
    ended.sort(key=lambda each: -each.since)
    state = state_of(current, bool(view.status.scores))
    current.sort(key=lambda each: each.about != state)
    is_corrected = state == "scores" and any(each.kind != "moved" for each in current)
    reload = {"reload_seconds": _LARGE_RELOAD} if view.is_large else {}
    return reload | {
        "view": view,
        "status": view.status,
        "state": state,
        "is_corrected": is_corrected,
        "kinds": {each.kind for each in current if each.about == state},
        "settings": {name: format_setting(name, v) for name, v in view.status.settings.items()},
        "n_current": len(current),
        "current": [entry_of(each) for each in current[:_MAX_ROWS]],
        "ended": [entry_of(each) for each in ended[:_MAX_ROWS]],
        "subgroup": place_of(view.where),
        "history": _history_plots(view),
        "recent": {
            name: Cell(percent(rate.value), span(rate, points))
            for name, rate in view.nowcasts.items()
            if math.isfinite(rate.value)
        },
        "scores": _scores(view) if view.status.scores else None,
        "versions": _versions(view),
        "segments": _segments(view.segments, current),
    }


def format_setting(name: str, value: Any) -> str:
    """A setting's value, much as it is written in a request."""
    if name == "window":
        return format_duration(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _history_plots(view: StreamView) -> dict[str, str] | None:
    if not (history := view.history):
        return None
    own = [each for each in view.findings if _overlap(view.where, each.where)]

    def marked(draw: Callable[[Axes], None]) -> str:
        def draw_both(ax: Axes) -> None:
            draw(ax)
            _mark_changes(ax, view, history["start"][0])

        return picture(draw_both)

    return {
        "rates": marked(lambda ax: draw_rates(ax, history, own, view.now)),
        "volume": marked(lambda ax: draw_volume(ax, history, view.now)),
    }


def _overlap(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return all(one.get(column, value) == value for column, value in other.items())


def _mark_changes(ax: Axes, view: StreamView, start: float) -> None:
    """A line at each change, and a band over what is excluded."""
    for change in view.changes[-_MAX_ROWS:]:
        if start <= change.time <= view.now + 1:  # The latest may lie on the plot's edge.
            style: dict[str, Any] = {"linestyle": ":", "linewidth": 1.5, "clip_on": False}
            ax.axvline(as_dates(np.array([change.time]))[0], color=_CHANGE_COLOR, **style)
    for each in view.exclusions[-_MAX_ROWS:]:
        since, until = as_dates(np.clip(each.span, start, view.now))
        if since < until and _overlap(view.where, each.where):
            ax.axvspan(since, until, color=_CHANGE_COLOR, alpha=0.13, linewidth=0)


def _scores(view: StreamView) -> dict[str, Any]:
    raw, issued = view.summaries["raw"], view.summaries["issued"]
    curves = {
        f"version {name}" if name else "unnamed version": map_curve(frozen, view.n_classes or 0)
        for name, frozen in view.maps.items()
    }
    compared = {"raw": raw, "calibrated": issued}
    sides = [main_figures(each, each.measure(observed_over_expected)) for each in (raw, issued)]
    return {
        "figures": list(zip(*sides, strict=True)),
        "reliability": picture(lambda ax: plot_reliability(compared, ax=ax), 4.2),
        "map": picture(lambda ax: draw_maps(ax, curves, raw), 4.2),
    }


def _versions(view: StreamView) -> list[list[str]]:
    """A row a model version, newest first: outcomes, and mean score, forecast and outcome."""
    table = []
    for name, history in reversed(view.versions.items()):
        means = [_mean(history, column) for column in ("raw", "served", "observed")]
        table.append([name, count(view.status.models[name]), *map(percent, means)])
    return table


def _mean(history: History | None, column: str) -> float:
    """A column's mean over the forecasts of the periods that have an observed rate."""
    if not history:
        return math.nan
    used = np.isfinite(history["observed"]) & (history["forecasts"] > 0)
    weights = history["forecasts"][used]
    return float(np.average(history[column][used], weights=weights)) if used.any() else math.nan


def _segments(segments: dict[str, SegmentStatus], current: list[Finding]) -> list[list[str]]:
    """A row a segment: those with findings first, and then the largest corrections."""
    named = dict.fromkeys(each.where[SEGMENT] for each in current if SEGMENT in each.where)
    ranks = {name: rank for rank, name in enumerate(named)}

    def priority(name: str) -> tuple[int, float]:
        odds = segments[name].odds
        factors = odds if isinstance(odds, tuple) else (odds,)
        return ranks.get(name, len(ranks)), -max(max(factors), 1 / min(factors))

    return [
        [name, count(segments[name].events), _odds(segments[name].odds), "yes" * (name in ranks)]
        for name in heapq.nsmallest(_MAX_ROWS, segments, key=priority)
    ]


def _odds(odds: float | tuple[float, ...]) -> str:
    if isinstance(odds, tuple):
        return f"× {number(min(odds))} to {number(max(odds))}"
    return f"× {number(odds)}"
