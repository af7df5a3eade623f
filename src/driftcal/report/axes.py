"""What the plots share: colours, axes of probabilities and of ratios, and users' text."""

from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from driftcal.core.types import Floats
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.report.words import shortened

# Told apart by readers with any common colour blindness, and by their markers in print.
RAW_COLOUR, CALIBRATED_COLOUR, ALARM_COLOUR, GUIDE_COLOUR = (
    "#d9730d",
    "#1261a0",
    "#b3261e",
    "#6b7480",
)
SERIES: tuple[dict[str, Any], ...] = (
    {"color": RAW_COLOUR, "marker": "s"},
    {"color": CALIBRATED_COLOUR, "marker": "o"},
    {"color": "#00876c", "marker": "^"},
    {"color": "#a4508b", "marker": "D"},
)
GUIDE: dict[str, Any] = {"color": GUIDE_COLOUR, "linewidth": 0.8, "zorder": 1.8}

_RARE = 0.05
_CLOSEST = 1e-6
_WIDEST_RATIO = 100.0


class Replayed(Protocol):
    """What `driftcal.replay` returns."""

    @property
    def record(self) -> ReplayRecord: ...


def before_and_after(record: ReplayRecord) -> dict[str, str]:
    """The two methods that plots compare, by the label that each gets."""
    return {"raw": RAW, "calibrated": record.headline}


def prepared(ax: Axes | None) -> Axes:
    """The caller's axes, or new ones from pyplot, with a light frame."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.3, linewidth=0.6)
    return ax


def plain(name: object, width: int = 24) -> str:
    """A user's text as a short label that Matplotlib will not read as mathematics."""
    return shortened(name, width).replace("$", r"\$")


def legend_above(ax: Axes, handles: list[Any], labels: list[str], columns: int = 4) -> None:
    """A legend that hides no data."""
    place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    ax.legend(handles, labels, ncols=columns, frameon=False, columnspacing=1.2, **place)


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
        ticks = _log_odds_ticks(low, high)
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


def _log_odds_ticks(low: float, high: float) -> Floats:
    """The finest of a few ladders of round probabilities that leaves room for their labels."""
    decades = 10.0 ** np.arange(-6, 0)
    ladders = np.outer(decades, [1, 2, 5]), np.outer(decades, [1, 3]), decades, decades[::2]
    for rungs in (*ladders, decades[::3][1:]):
        ticks = np.unique([*rungs.flat, 0.5, *(1 - rungs).flat])
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        if ticks.size <= 5:
            break
    return ticks


def ratio_axis(axis: Axis, shown: Floats) -> tuple[float, float]:
    """Tick a logarithmic axis of ratios, and return limits that cover 1 and `shown`."""
    shown = np.clip(shown[(shown > 0) & np.isfinite(shown)], 1 / _WIDEST_RATIO, _WIDEST_RATIO)
    low, high = shown.min(initial=0.95), shown.max(initial=1.05)
    margin = (high / low) ** 0.08
    low, high = low / margin, high * margin
    if high / low < 3:
        ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
    else:
        ticks = 2.0 ** np.arange(-6, 7) if high / low < 40 else 10.0 ** np.arange(-2, 3)
    _set_ticks(
        axis,
        ticks[ticks > 0],
        FuncFormatter(lambda ratio, _: f"{ratio:.2g}" if ratio < 0.1 else f"{ratio:g}"),
    )
    return low, high


def _set_ticks(axis: Axis, ticks: Floats, formatter: FuncFormatter) -> None:
    axis.set_major_locator(FixedLocator(ticks.tolist()))
    axis.set_major_formatter(formatter)
    axis.set_minor_locator(NullLocator())
