"""Plots against time: log loss, observed over expected, and goals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from driftcal.evaluate.goals import BEFORE, FIXED, MOVING, GoalSums, share_of
from driftcal.evaluate.groups import EXPECTED, OBSERVED, WEIGHT, Sums
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.metrics.intervals import wilson
from driftcal.report import axes
from driftcal.report.axes import GUIDE, MOST_MARKS, SERIES, Replayed
from driftcal.report.breakdown import Ranking, period_cuts, periods, ratios
from driftcal.report.findings import shown_findings

_DARKEST = 2.0  # The error that gets the darkest colour.
_PERIODS = 16  # At most, for one value.


def plot_loss(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Plot log loss over time, before and after calibration, and mark any findings."""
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
    ax.margins(y=0.35 if result.record.findings else 0.08)
    return _finish(ax, result.record, lines)


def plot_observed_over_expected(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Plot observed over expected against time, with 95% bands, and mark any findings."""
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
        axes.mark_off_scale(ax, x[off_scale], ratio[off_scale], style)
    ax.axhline(1, **GUIDE)
    headroom = (high / low) ** (0.28 * bool(result.record.findings))
    ax.set(ylim=(low, high * headroom), ylabel="Error of the forecasts")
    return _finish(ax, result.record, lines)


def draw_goal(ax: Axes, record: ReplayRecord, goal: GoalSums, measure: str) -> None:
    """A measure by period for each decision rule, with the goal's target if it has one."""
    x, ax = _periods(record)[0], axes.prepared(ax)
    sums = np.add.reduceat(goal.sums, period_cuts(record)[:-1])
    lines, labels = [], ["raw, fixed", "calibrated"]
    for style, own in zip(
        SERIES, (sums[:, FIXED], sums[:, BEFORE] + sums[:, MOVING]), strict=False
    ):
        above, below = share_of(measure, own)
        rate = above / np.where(below > 0, below, np.nan)
        ax.fill_between(x, *wilson(rate, below), color=style["color"], alpha=0.13, linewidth=0)
        lines += ax.plot(x, rate, linewidth=1.4, markersize=2.5, **style)
    if measure == goal.goal.measure:
        lines.append(ax.axhline(goal.goal.target, color="#1c2530", linewidth=1, linestyle="--"))
        labels.append("asked")
    low, high = ax.get_ylim()
    ax.set(
        ylim=(max(low, -0.02 * high), min(high, 1.02)),
        ylabel=measure.replace("_", " ").capitalize(),
    )
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _time_axis(ax, record)
    axes.legend_above(ax, lines, labels)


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


def _mark_findings(ax: Axes, record: ReplayRecord) -> Any:
    """A bar for each of the costliest findings, with its number in the list."""
    edges, found = _edges(record)[0], shown_findings(record)
    is_dates = edges.dtype.kind == "M"
    first, last = edges[[0, -1]].astype(np.int64) / 1e6 if is_dates else edges[[0, -1]]
    ranks = sorted(sorted(range(len(found)), key=lambda rank: -found[rank].loss)[:MOST_MARKS])
    ends = [(found[rank].since, found[rank].until or last) for rank in ranks]
    spans, labels = np.clip(ends, first, last), [str(rank + 1) for rank in ranks]
    return axes.mark_spans(ax, axes.as_dates(spans) if is_dates else spans, labels)


def draw_error_heatmap(ax: Axes, record: ReplayRecord, ranking: Ranking) -> None:
    """Each value's error by period, where that is statistically significant."""
    starts = np.arange(0, ranking.edges.size - 1, -(-(ranking.edges.size - 1) // _PERIODS))
    sums = np.add.reduceat([group.blocks for group in ranking.groups], starts, axis=2)
    weight, observed, expected = (sums[:, each] for each in (WEIGHT, OBSERVED, EXPECTED))
    low, high = (end * weight for end in wilson(observed / (weight + 1e-300), weight))
    errors = np.log((observed + 0.5) / (expected + 0.5)) * ((low > expected) | (high < expected))
    edges, timed = _edges(record)
    x = np.append(ranking.edges[starts], ranking.edges[-1]).astype(float)
    if timed:
        x = np.array([record.timeline.moment_of(row) for row in x])
    style: dict[str, Any] = {"cmap": "RdBu_r", "edgecolors": "white", "linewidth": 0.4}
    mesh = ax.pcolormesh(
        axes.as_dates(x) if edges.dtype.kind == "M" else x,
        np.arange(len(errors) + 1) - 0.5,
        np.where(weight > 0, errors, np.nan),
        norm=CenteredNorm(0, np.log(_DARKEST) * 1.2),
        **style,
    )
    names = [axes.label_text(group.name or "missing", 14) for group in ranking.groups]
    ax.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    ax.spines[:].set_visible(False)
    ax.tick_params(axis="y", length=0)
    _time_axis(ax, record)
    ticks = np.array([1 / _DARKEST, 1, _DARKEST])
    bar = ax.figure.colorbar(mesh, location="top", aspect=30, ticks=np.log(ticks))
    bar.set_ticklabels([axes.ratio_tick(tick).replace("\n", " ") for tick in ticks])


def _time_axis(ax: Axes, record: ReplayRecord) -> None:
    edges, timed = _edges(record)
    ax.set_xlim(edges[0], edges[-1])
    if edges.dtype.kind == "M":
        axes.date_axis(ax)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=not timed))
        if not timed:
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        ax.set_xlabel("Time" if timed else "Rows")


def _finish(ax: Axes, record: ReplayRecord, lines: list[Any]) -> Axes:
    """Add the axis of time, the findings and the legend."""
    _time_axis(ax, record)
    labels = ["raw", "calibrated"]
    if shown_findings(record) and _edges(record)[1] == (record.timeline.times is not None):
        lines, labels = [*lines, _mark_findings(ax, record)], [*labels, "finding"]
    axes.legend_above(ax, lines, labels)
    return ax
