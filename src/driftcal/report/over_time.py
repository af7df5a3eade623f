"""Plots against time: log loss, and observed over expected."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from driftcal.evaluate.groups import Sums, joined
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.report import axes
from driftcal.report.axes import ALARM_COLOUR, GUIDE, SERIES, Replayed
from driftcal.report.ranking import ratios

_FEWEST_PERIODS, _MOST_PERIODS = 4, 30
_EVENTS_A_PERIOD = 50


def plot_loss(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Log loss over time, before and after calibration, with any alarms."""
    ax = axes.prepared(ax)
    x, periods = _periods(result.record)
    with np.errstate(invalid="ignore"):  # A period of no weight is a gap in the line.
        raw, calibrated = (sums["log_loss"] / sums["weight"] for sums in periods)
    lines = []
    for style, own, other in zip(SERIES, (raw, calibrated), (calibrated, raw), strict=False):
        lines += ax.plot(x, own, linewidth=1.4, markersize=2.5, **style)
        shade: dict[str, Any] = {"color": style["color"], "alpha": 0.13, "linewidth": 0}
        ax.fill_between(x, own, other, where=own < other, interpolate=True, **shade)
    ax.set_ylabel("Log loss")
    return _finish(ax, result.record, lines)


def plot_observed_over_expected(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Observed over expected over time, before and after, with 95% bands and any alarms."""
    ax = axes.prepared(ax)
    x, periods = _periods(result.record)
    estimates = np.array([ratios(sums) for sums in periods])
    ax.set_yscale("log")
    low, high = axes.ratio_axis(ax.yaxis, estimates[..., 0])
    lines = []
    for style, series in zip(SERIES, estimates, strict=False):
        ratio, below, above = np.clip(series.T, low, high)
        ax.fill_between(x, below, above, color=style["color"], alpha=0.13, linewidth=0)
        lines += ax.plot(x, ratio, linewidth=1.4, markersize=2.5, clip_on=False, **style)
    ax.axhline(1, **GUIDE)
    ax.set(ylim=(low, high), ylabel="Observed / expected")
    return _finish(ax, result.record, lines)


def _edges(record: ReplayRecord) -> tuple[NDArray[Any], bool]:
    """Where the timeline's blocks start and end, and whether that is in time or else in rows."""
    times = record.timeline.times
    if times is None or times[0] == times[-1]:
        return record.timeline.edges, False
    return times, True


def _periods(record: ReplayRecord) -> tuple[NDArray[Any], list[Sums]]:
    """The middles of a few periods of equal rows, and the sums over each before and after."""
    raw = record.summaries[RAW]
    if not raw.weight:
        raise ValueError("this replay scored no rows, so there is nothing to plot")
    edges, _ = _edges(record)
    events = min(raw.observed, raw.weight - raw.observed) * raw.n_rows / raw.weight
    wanted = int(np.clip(events / _EVENTS_A_PERIOD, _FEWEST_PERIODS, _MOST_PERIODS))
    cuts = np.unique(np.linspace(0, edges.size - 1, wanted + 1).round().astype(np.int64))
    sums = [joined(record.timeline.blocks(name), cuts[:-1]) for name in (RAW, record.headline)]
    return edges[cuts[:-1]] + np.diff(edges[cuts]) / 2, sums


def _finish(ax: Axes, record: ReplayRecord, lines: list[Any]) -> Axes:
    """Add the axis of time, the alarms and the legend."""
    edges, timed = _edges(record)
    ax.set_xlim(edges[0], edges[-1])
    if edges.dtype.kind == "M":
        locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=not timed))
        if not timed:
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.set_xlabel("Time" if timed else "Rows")
    labels = ["raw", "calibrated"]
    for alarm in record.alarms:
        block = np.searchsorted(record.timeline.edges[:-1], alarm.row)
        when: Any = alarm.row if not timed else edges[block] if alarm.time is None else alarm.time
        mark = ax.axvline(when, color=ALARM_COLOUR, linewidth=0.9, linestyle=":", zorder=1.9)
    if record.alarms:
        lines, labels = [*lines, mark], [*labels, "alarm"]
    axes.legend_above(ax, lines, labels)
    return ax
