"""Plots, and the one-page report of a replay. Importing this loads Matplotlib."""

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
