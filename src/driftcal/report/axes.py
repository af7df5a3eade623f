"""What the plots share: colours, axes of probabilities and of ratios, and labels."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from numpy.typing import NDArray

from driftcal.core.types import Floats
from driftcal.evaluate.record import ReplayRecord
from driftcal.report.words import shortened

# Raw, then calibrated. The markers tell them apart where colour cannot.
SERIES: tuple[dict[str, Any], ...] = (
    {"color": "#d9730d", "marker": "s"},
    {"color": "#1261a0", "marker": "o"},
    {"color": "#00876c", "marker": "^"},
    {"color": "#a4508b", "marker": "D"},
)
FINDING_COLOUR = "#b3261e"
GUIDE: dict[str, Any] = {"color": "#6b7480", "linewidth": 0.8, "zorder": 1.8}

MOST_MARKS = 5

_LANE = 0.045  # Of the plot's height.
_MOST_TICKS = 6
_RARE = 0.05
_CLOSEST = 1e-6
_RATIO_STEPS = (1.05, 1.1, 1.2, 1.5, 2.0, 3.0, 10.0, 100.0)
_WIDEST_RATIO = 1000.0
_INTERVAL_ROOM = 1.3


class Replayed(Protocol):
    """What `driftcal.replay` returns."""

    @property
    def record(self) -> ReplayRecord: ...


def prepared(ax: Axes | None) -> Axes:
    """The caller's axes, or new ones from pyplot, with a light frame."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.3, linewidth=0.6)
    return ax


def label_text(name: object, width: int = 24) -> str:
    """A user's text as a short label that Matplotlib will not read as mathematics."""
    return shortened(name, width).replace("$", r"\$")


def legend_above(ax: Axes, handles: list[Any], labels: list[str]) -> None:
    """A legend that hides no data."""
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    ax.legend(handles, labels, ncols=4, frameon=False, columnspacing=1.2, **place)


def mark_off_scale(ax: Axes, x: Any, y: Any, style: dict[str, Any]) -> None:
    """Mark points that lie off the scale, at its edge."""
    if len(x):  # An empty line that is not clipped would drag the figure's layout to (0, 0).
        ax.plot(x, y, markersize=4.5, markerfacecolor="white", linewidth=0, clip_on=False, **style)


def as_dates(seconds: Floats) -> NDArray[np.datetime64]:
    """Seconds since 1970 as Matplotlib takes them."""
    return np.asarray(np.rint(seconds * 1e6)).astype("M8[us]")


def date_axis(ax: Axes) -> None:
    """Tick the x axis with a few short dates."""
    locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def mark_spans(ax: Axes, spans: NDArray[Any], labels: Sequence[str] = ()) -> Any:
    """A bar near the top of the plot from each start to its end. Each has a lane of its own."""
    spans, lanes = spans.reshape(-1, 2), 0.975 - _LANE * np.arange(spans.size // 2)
    style: dict[str, Any] = {"color": FINDING_COLOUR, "transform": ax.get_xaxis_transform()}
    for (start, _), lane, label in zip(spans, lanes, labels, strict=False):
        ax.text(start, lane, f"{label} ", size="x-small", ha="right", va="center", **style)
    x, y = np.repeat(spans, [1, 2], axis=1), np.outer(lanes, [1, 1, np.nan])
    return ax.plot(x.ravel(), y.ravel(), linewidth=3, scalex=False, scaley=False, **style)[0]


def is_rare(forecasts: Floats, weights: Floats) -> bool:
    """Whether most forecasts lie so near 0 or 1 that an even axis would crush them together."""
    return bool(weights[np.minimum(forecasts, 1 - forecasts) < _RARE].sum() > weights.sum() / 2)


def probability_axes(ax: Axes, shown: Floats, log_odds: bool) -> tuple[float, float]:
    """Give both axes one scale of percentages that covers `shown`, and draw the diagonal."""
    if log_odds:
        inside = shown[(shown > 0) & (shown < 1)]
        ends = np.clip([inside.min(), inside.max()] if inside.size else 0.5, _CLOSEST, 1 - _CLOSEST)
        odds = ends / (1 - ends) * np.array([0.6, 1 / 0.6])
        low, high = odds / (1 + odds)
        ax.set(xscale="logit", yscale="logit")
        decades = 10.0 ** np.arange(-6, 0)
        halves = (
            np.outer(decades, [1, 2, 5]),
            np.outer(decades, [1, 3]),
            decades,
            decades[2::2],
            decades[3:4],
        )
        ticks = _finest([np.append(half, [0.5, *(1 - half.ravel())]) for half in halves], low, high)
    else:
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(0, shown.max()))
        ticks = ticks[(ticks >= 0) & (ticks <= 1)]
        top = max(ticks[-1], _CLOSEST)
        low, high = -0.02 * top, 1.02 * top
    for axis in (ax.xaxis, ax.yaxis):
        _set_ticks(axis, ticks, FuncFormatter(lambda share, _: f"{100 * share:.10g}%"))
    ax.set(xlim=(low, high), ylim=(low, high))
    ax.plot([low, high], [low, high], linestyle="--", **GUIDE)
    return low, high


def ratio_axis(axis: Axis, estimates: Floats) -> tuple[float, float]:
    """Tick a logarithmic axis of ratios, and return limits that cover 1 and the estimates.

    `estimates` has value, low and high on its last axis. A wide interval may run off the end.
    """
    values = estimates[..., :1]
    shown = np.clip(estimates, values / _INTERVAL_ROOM, values * _INTERVAL_ROOM)
    shown = np.clip(shown[(shown > 0) & np.isfinite(shown)], 1 / _WIDEST_RATIO, _WIDEST_RATIO)
    low, high = shown.min(initial=0.95), shown.max(initial=1.05)
    margin = (high / low) ** 0.05
    low, high = low / margin, high * margin
    step = next((each for each in _RATIO_STEPS if each**4 > high / low), _WIDEST_RATIO)
    ticks = step ** np.arange(-_MOST_TICKS, _MOST_TICKS + 1.0)
    _set_ticks(axis, ticks[(ticks >= low) & (ticks <= high)], FuncFormatter(ratio_tick))
    return low, high


def ratio_tick(ratio: float, _: object = None) -> str:
    """An observed over expected as the forecasts' error."""
    if abs(ratio - 1) < 1e-9:
        return "right"
    return f"{round(max(ratio, 1 / ratio), 2):,.10g}×\ntoo {'low' if ratio > 1 else 'high'}"


def _finest(ladders: list[Floats], low: float, high: float) -> Floats:
    """The first of these sets of ticks that leaves room for its labels."""
    within = [np.unique(rungs[(rungs >= low) & (rungs <= high)]) for rungs in ladders]
    return next((ticks for ticks in within if ticks.size <= _MOST_TICKS), within[-1])


def _set_ticks(axis: Axis, ticks: Floats, formatter: FuncFormatter) -> None:
    axis.set_major_locator(FixedLocator(ticks.tolist()))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(NullLocator())
