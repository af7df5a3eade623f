"""Plots against time: log loss, and observed over expected."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from driftcal.evaluate.groups import Sums
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.report import axes
from driftcal.report.axes import ALARM_COLOUR, GUIDE, SERIES, Replayed
from driftcal.report.breakdown import period_cuts, periods, ratios

_FEW_ALARMS = 8


def plot_loss(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Log loss over time, before and after calibration, with any alarms."""
    x, both = _periods(result.record)
    ax = axes.prepared(ax)
    with np.errstate(invalid="ignore"):  # A period of no weight is a gap in the line.
        raw, calibrated = (sums["log_loss"] / sums["weight"] for sums in both)
    lines = []
    for style, own, other in zip(SERIES, (raw, calibrated), (calibrated, raw), strict=False):
        lines += ax.plot(x, own, linewidth=1.4, markersize=2.5, **style)
        shade: dict[str, Any] = {"color": style["color"], "alpha": 0.13, "linewidth": 0}
        ax.fill_between(x, own, other, where=own < other, interpolate=True, **shade)
    ax.set_ylabel("Log loss")
    ax.margins(y=0.08)
    return _finish(ax, result.record, lines)


def plot_observed_over_expected(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Observed over expected over time, before and after, with 95% bands and any alarms."""
    x, both = _periods(result.record)
    ax = axes.prepared(ax)
    estimates = np.array([ratios(sums) for sums in both])
    ax.set_yscale("log")
    low, high = axes.ratio_axis(ax.yaxis, estimates)
    lines = []
    for style, series in zip(SERIES, estimates, strict=False):
        ratio, below, above = np.clip(series.T, low, high)
        ax.fill_between(x, below, above, color=style["color"], alpha=0.13, linewidth=0)
        lines += ax.plot(x, ratio, linewidth=1.4, markersize=2.5, **style)
        off_scale = ratio != series[:, 0]
        axes.hollow(ax, x[off_scale], ratio[off_scale], style)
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
    cuts = period_cuts(record)
    ends = _edges(record)[0][cuts]
    return ends[:-1] + np.diff(ends) / 2, [periods(record, RAW), periods(record, record.headline)]


def _mark_alarms(ax: Axes, record: ReplayRecord) -> Any:
    """A line down the plot for each alarm or, where they would hide it, a tick at the top."""
    edges, timed = _edges(record)
    moments: list[Any] = []
    for _, row, time in record.alarms:
        block = np.searchsorted(record.timeline.edges[:-1], row)
        moments.append(row if not timed else edges[block] if time is None else time)
    bottom = 0 if len(moments) <= _FEW_ALARMS else 0.955
    # One broken line, which takes far less SVG than many whole ones.
    x, heights = np.repeat(moments, 3), np.tile([bottom, 1, np.nan], len(moments))
    style: dict[str, Any] = {"color": ALARM_COLOUR, "linewidth": 0.7, "zorder": 1.9}
    return ax.plot(x, heights, transform=ax.get_xaxis_transform(), scaley=False, **style)[0]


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
    if record.alarms:
        lines, labels = [*lines, _mark_alarms(ax, record)], [*labels, "alarm"]
    axes.legend_above(ax, lines, labels)
    return ax
