"""Plots against the forecast: reliability, the map, and the worst segments."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullLocator

from driftcal.core.context import SEGMENT
from driftcal.core.types import Floats
from driftcal.evaluate.record import PROBES, RAW
from driftcal.metrics.reliability import ReliabilityCurve, reliability_curve
from driftcal.metrics.summary import RunningSummary
from driftcal.report import axes
from driftcal.report.axes import GUIDE, SERIES, Replayed
from driftcal.report.breakdown import rankings

_COUNTS_HEIGHT = 0.17
_FAR_TAIL = 0.05
_UNMAPPED_TAIL = 0.001


def plot_reliability(
    source: Replayed | Mapping[str, ReliabilityCurve | RunningSummary],
    *,
    ax: Axes | None = None,
    log_odds: bool | None = None,
) -> Axes:
    """Plot a reliability diagram with 95% bands, above the number of rows in each bin.

    Args:
        source: A replay's result, or curves or running summaries by the label each should get.
        ax: Where to draw; by default, a new pyplot figure.
        log_odds: Whether the axes are in log-odds; by default, when most forecasts are near 0 or 1.
    """
    if not isinstance(source, Mapping):
        if not hasattr(source, "record"):
            raise TypeError('source must be a replay\'s result, or a dict such as {"model": curve}')
        summaries = source.record.summaries
        source = {"raw": summaries[RAW], "calibrated": summaries[source.record.headline]}
    if not source:
        raise ValueError("source is empty: there is no curve to plot")
    if log_odds is None:
        fine = (_curve(series, log_odds=True) for series in source.values())
        log_odds = any(axes.is_rare(curve.forecast, curve.count) for curve in fine)
    curves = [_curve(series, log_odds) for series in source.values()]
    ax = axes.prepared(ax)
    shown = np.concatenate([(curve.forecast, curve.low, curve.high) for curve in curves], axis=None)
    low, high = axes.probability_axes(ax, shown, log_odds)
    counts, lines = _counts_strip(ax, max(curve.count.max() for curve in curves)), []
    for order, (curve, style) in enumerate(zip(curves, itertools.cycle(SERIES))):
        x, y, below, above = np.clip(
            [curve.forecast, curve.observed, curve.low, curve.high], low, high
        )
        colour, on_scale = style["color"], y == curve.observed
        ax.fill_between(x, below, above, where=on_scale, color=colour, alpha=0.13, linewidth=0)
        ax.vlines(x, below, above, color=colour, alpha=0.5, linewidth=1)
        lines += ax.plot(x[on_scale], y[on_scale], linewidth=1.4, markersize=4, **style)
        off_scale = ~on_scale | (x != curve.forecast)
        axes.mark_off_scale(ax, x[off_scale], y[off_scale], style)
        width, alpha = (2, 0.9) if order else (6, 0.45)
        counts.vlines(x, 0.5, curve.count, color=colour, linewidth=width, alpha=alpha)
    ax.set(xlabel="Forecast" + " (log-odds scale)" * log_odds, ylabel="Observed")
    axes.legend_above(ax, lines, [axes.label_text(label) for label in source])
    return ax


def _curve(series: ReliabilityCurve | RunningSummary, log_odds: bool) -> ReliabilityCurve:
    if isinstance(series, ReliabilityCurve):
        return series
    outcomes, forecasts, weights = series.pooled()
    # A far tail with too few rows to hold an event would be all interval, so it becomes one point.
    for order, rarer in ((1, forecasts), (-1, 1 - forecasts)):
        rows, events = (np.cumsum(each[::order])[::order] for each in (weights, weights * rarer))
        tail = (rows < _FAR_TAIL * weights.sum()) & (events < 1)
        if tail.any():
            forecasts[tail] = np.average(forecasts[tail], weights=weights[tail])
    return reliability_curve(outcomes, forecasts, weights, bins="log_odds" if log_odds else "even")


def _counts_strip(ax: Axes, most: float) -> Axes:
    """Make room under the curves, inside the caller's axes, for a bar of rows a bin."""
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(np.array(ax.get_ylim()))
    bottom = top - (top - bottom) / (1 - _COUNTS_HEIGHT - 0.04)
    ax.set_ylim(bottom=scale.inverted().transform(np.array([bottom]))[0])
    strip = ax.inset_axes((0, 0, 1, _COUNTS_HEIGHT), sharex=ax, facecolor="#8881")
    top_decade = 10 ** max(1, np.ceil(np.log10(most)))
    strip.set(yscale="log", ylim=(0.5, top_decade), yticks=[1, top_decade])
    strip.yaxis.set(major_formatter=EngFormatter(sep=""), minor_locator=NullLocator())
    strip.yaxis.tick_right()
    strip.xaxis.set_visible(False)
    strip.spines[:].set_visible(False)
    strip.tick_params(length=0, labelsize="small")
    strip.text(1.012, 0.5, "rows", transform=strip.transAxes, va="center", size="small")
    return strip


def plot_map(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Plot the first method's map from raw score to forecast, at several points of a replay."""
    curves = {
        f"{row:,} rows{model and f', {model}'}": result.record.maps[row]
        for row, model in result.record.map_models.items()
    }
    return draw_maps(ax, curves, result.record.summaries[RAW])


def draw_maps(ax: Axes | None, curves: Mapping[str, Floats], raw: RunningSummary) -> Axes:
    """Draw `map_curve`s, oldest first, over the range where the raw scores lie."""
    ax = axes.prepared(ax)
    _, scores, weights = raw.pooled()
    ends = [0.01, 0.99]
    if raw.weight:
        tails = [_UNMAPPED_TAIL, 1 - _UNMAPPED_TAIL]
        ends = np.quantile(scores, tails, weights=weights, method="inverted_cdf").tolist()
    if raw.n_classes:  # The summary saw top labels only.
        ends[0] = min(ends[0], 0.01)
    first, last = np.searchsorted(PROBES, ends)
    used = slice(max(first - 2, 0), last + 2)
    shown = np.concatenate([PROBES[used], *(curve[used] for curve in curves.values())])
    mapped = (np.interp(scores, PROBES, curve) for curve in curves.values())
    log_odds = any(axes.is_rare(each, weights) for each in (scores, *mapped))
    low, high = axes.probability_axes(ax, shown, log_odds)
    lines = []
    for age, curve in zip(range(len(curves))[::-1], curves.values(), strict=True):
        colour = colormaps["YlGnBu"](0.9 - 0.65 * age / max(len(curves) - 1, 1))
        forecasts = np.clip(curve[used], low, high)
        lines += ax.plot(PROBES[used], forecasts, color=colour, linewidth=1.2 if age else 2.2)
    ax.set(xlabel="Raw score" + " (log-odds scale)" * log_odds, ylabel="Calibrated forecast")
    ax.legend(
        lines,
        [axes.label_text(name, 32) for name in curves],
        frameon=False,
        fontsize="small",
        labelspacing=0.2,
    )
    return ax


def plot_segments(result: Replayed, *, ax: Axes | None = None) -> Axes:
    """Plot the worst segments' errors, before and after calibration, with 95% intervals."""
    groups = next((each.groups for each in rankings(result.record) if each.column == SEGMENT), None)
    if not groups:
        raise ValueError("this replay has no segments to plot")
    ax = axes.prepared(ax)
    estimates = np.array([(group.raw, group.calibrated) for group in groups])
    ax.set_xscale("log")
    low, high = axes.ratio_axis(ax.xaxis, estimates)
    places, lines = np.arange(len(groups)), []
    for series, (style, offset) in enumerate(zip(SERIES, (-0.16, 0.16), strict=False)):
        ratio, below, above = np.clip(estimates[:, series].T, low, high)
        ax.hlines(places + offset, below, above, color=style["color"], linewidth=1.2, alpha=0.7)
        lines += ax.plot(ratio, places + offset, linewidth=0, markersize=4.5, **style)
        off_scale = ratio != estimates[:, series, 0]
        axes.mark_off_scale(ax, ratio[off_scale], places[off_scale] + offset, style)
    ax.axvline(1, **GUIDE)
    ax.set_yticks(places, [axes.label_text(group.name, 16) for group in groups])
    ax.set(xlim=(low, high), ylim=(len(groups) - 0.5, -0.5), xlabel="Error of the forecasts")
    ax.yaxis.grid(visible=False)
    axes.legend_above(ax, lines, ["raw", "calibrated"])
    return ax
