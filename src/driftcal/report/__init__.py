"""Plots, and the one-page report of a replay.

`result` is what `driftcal.replay` returns. Each plot draws on `ax`, or on a new pyplot figure, and
returns the axes.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driftcal.report.over_time import plot_loss, plot_observed_over_expected
    from driftcal.report.page import write_report
    from driftcal.report.plots import plot_map, plot_reliability, plot_segments

__all__ = [
    "plot_loss",
    "plot_map",
    "plot_observed_over_expected",
    "plot_reliability",
    "plot_segments",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Load Matplotlib on first use, so that a verdict in words does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{module}") for module in ("plots", "over_time", "page"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
