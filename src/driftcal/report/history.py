"""Plots of a live calibrator's history."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from driftcal.live import Finding
from driftcal.report import axes
from driftcal.report.axes import GUIDE, SERIES

History = Mapping[str, NDArray[Any]]

_OBSERVED = "#1c2530"
_COMPLETE = 0.95
_HEADROOM = 1.4


def draw_rates(ax: Axes, history: History, findings: Sequence[Finding], now: float) -> None:
    """The mean raw score and forecast, against the observed rate with its interval."""
    ax, x = axes.prepared(ax), _middles(history)
    low, observed, high = history["low"], history["observed"], history["high"]
    # A line needs two periods, so a short history gets bars for its intervals.
    if x.size < 12:
        ax.vlines(x, low, high, color=_OBSERVED, alpha=0.15, linewidth=6)
    else:
        ax.fill_between(x, low, high, color=_OBSERVED, alpha=0.12, linewidth=0)
    dot = 3.5 if x.size < 40 else 0
    lines = [
        ax.plot(x, history[name], linewidth=1.4, markersize=dot, **style)[0]
        for name, style in zip(("raw", "served"), SERIES, strict=False)
    ]
    is_complete = history["complete"] >= _COMPLETE
    style: dict[str, Any] = {"color": _OBSERVED, "marker": "o", "markersize": max(dot, 2.2)}
    lines += ax.plot(x[is_complete], observed[is_complete], linewidth=0, **style)
    ax.plot(x[~is_complete], observed[~is_complete], linewidth=0, mfc="white", mew=0.7, **style)
    shown = np.concatenate([history["raw"], history["served"], observed])
    top = shown[np.isfinite(shown)].max(initial=0) or 0.01
    ax.set(ylim=(0, min(1.02, _HEADROOM * top)), ylabel="Rate")
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.6g}%")
    _finish(ax, history, now)
    spans = [(each.since, each.until or now) for each in findings[: axes.MOST_MARKS]]
    axes.mark_spans(ax, axes.as_dates(np.array(spans)))
    axes.legend_above(ax, lines, ["raw", "calibrated", "observed"])


def draw_volume(ax: Axes, history: History, now: float) -> None:
    """Forecasts an hour or a day, and the part of them whose outcomes are in."""
    ax, (start, end) = axes.prepared(ax), (history["start"], history["end"])
    lengths = end - start
    unit, seconds = next(
        (each for each in (("day", 86_400), ("hour", 3600)) if each[1] <= lengths.sum() / 8),
        ("minute", 60),
    )
    rate = history["forecasts"] * seconds / lengths
    edges = axes.as_dates(np.column_stack([start, start, end, end]).ravel())
    areas = []
    for heights, alpha in ((rate, 0.25), (rate * np.nan_to_num(history["complete"]), 0.7)):
        steps = np.outer(heights, [0, 1, 1, 0]).ravel()
        areas.append(ax.fill_between(edges, steps, color=GUIDE["color"], alpha=alpha, linewidth=0))
    ax.set(ylim=(0, None), ylabel=f"Forecasts per {unit}")
    ax.yaxis.set_major_formatter(EngFormatter(sep="") if rate.max() >= 1000 else "{x:g}")
    _finish(ax, history, now)
    axes.legend_above(ax, areas[::-1], ["outcome known", "awaited"])


def _middles(history: History) -> NDArray[np.datetime64]:
    return axes.as_dates((history["start"] + history["end"]) / 2)


def _finish(ax: Axes, history: History, now: float) -> None:
    """The axis runs up to now, so that a stream which has stopped shows it."""
    ax.set_xlim(*axes.as_dates(np.array([history["start"][0], max(history["end"][-1], now)])))
    axes.date_axis(ax)
