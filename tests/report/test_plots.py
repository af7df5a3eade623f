import io

import numpy as np
import pytest
from matplotlib.dates import date2num
from matplotlib.figure import Figure

import driftcal
from driftcal import report
from driftcal.core.maps.shapes import LogisticMap
from driftcal.report.breakdown import rankings
from tests.report.logs import AWKWARD_NAMES, START, awkward, corrected, result_of, segments_of

PLOTS = [getattr(report, name) for name in report.__all__ if name.startswith("plot_")]


@pytest.fixture
def ax():
    return Figure().subplots()


def series(ax):
    """The x and y of each line of filled markers."""
    filled = [line for line in ax.lines if line.get_markerfacecolor() != "white"]
    return [line.get_xydata().T for line in filled if line.get_marker() != "None"]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("plot", PLOTS)
def test_each_plot_draws_on_the_axes_given_and_returns_them(plot, ax):
    assert plot(awkward(), ax=ax) is ax
    assert ax.figure.axes == [ax]
    assert ax.lines
    ax.figure.savefig(io.BytesIO(), format="svg")


@pytest.mark.parametrize("plot", PLOTS)
def test_a_plot_leaves_its_neighbours_room(plot):
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot(corrected(2000), ax=right)
    figure.draw_without_rendering()
    assert min(left.get_position().width, right.get_position().width) > 0.35


def test_without_axes_a_plot_opens_a_figure():
    import matplotlib.pyplot as plt

    figure = report.plot_loss(corrected(500)).figure
    assert plt.fignum_exists(figure.number)
    plt.close(figure)


@pytest.mark.parametrize("summarised", [False, True])
def test_scores_near_0_are_two_separate_points(ax, summarised):
    y, p = np.arange(2000) % 500 == 0, np.repeat([0.0001, 0.01], 1000)
    source = result_of(y, p, p) if summarised else {"model": driftcal.reliability_curve(y, p)}
    report.plot_reliability(source, ax=ax)
    assert ax.get_xscale() == "logit"
    assert series(ax)[0] == pytest.approx(np.array([[0.0001, 0.01], [0.002, 0.002]]))


def test_thin_bins_show_their_counts_and_whole_intervals(ax):
    curve = driftcal.reliability_curve([1, 0, 1, 0], [0.3, 0.3, 0.6, 0.6], [1, 1, 500, 500])
    report.plot_reliability({"model": curve}, ax=ax)
    intervals = np.array(ax.collections[-1].get_segments())[..., 1]
    bars = np.array(ax.child_axes[0].collections[0].get_segments())[:, 1, 1]
    assert ax.get_xscale() == "linear"
    assert intervals == pytest.approx(np.array([[0.095, 0.905], [0.469, 0.531]]), abs=5e-4)
    assert bars.tolist() == [2, 1000]


def test_plots_over_time_show_a_shift_and_its_finding(ax):
    y = np.tile([1, 0, 0, 0], 4096)
    raw = np.repeat([0.25, 0.5], 8192)
    result = result_of(y, raw, np.full(y.size, 0.25), times=START + np.arange(y.size))
    (_, before), (_, after) = series(report.plot_observed_over_expected(result, ax=ax))
    assert before[[0, -1]].tolist() == [1, 0.5]
    assert set(after) == {1}
    assert ax.lines[-1].get_xydata()[0, 0] == pytest.approx(date2num(START + 8192), abs=0.2)
    assert [text.get_text() for text in ax.texts] == ["1 ", "2 "]  # Too high, and moved.
    (_, losses), _ = series(report.plot_loss(result, ax=Figure().subplots()))
    assert losses[-1] == pytest.approx(np.log(2))


def test_the_newest_map_is_drawn_last(ax):
    x, y = report.plot_map(corrected(), ax=ax).lines[-1].get_data()
    assert y == pytest.approx(LogisticMap(1.0, -1.0).calibrate(x))


def test_the_worst_segments_lead_and_a_thin_unlucky_one_does_not(ax):
    y, codes = np.arange(60_000) // 30 % 2, np.arange(60_000) % 30
    result = result_of(y, 0.5 - codes / 100, y * 0 + 0.5, columns=segments_of(codes.astype(str)))
    result.record.add(
        [0, 0], {"raw": [0.6] * 2, "auto": [0.6] * 2}, columns=segments_of(["thin"] * 2)
    )
    report.plot_segments(result, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(map(str, range(29, 13, -1)))


def test_a_number_is_broken_down_in_ranges():
    amount = np.append(np.arange(800.0), [np.nan] * 100).repeat(2)
    p = np.where(amount >= 700, 0.1, 0.5)
    (ranking,) = rankings(result_of(np.arange(1800) % 2, p, p, columns={"x": amount}).record)
    worst = ranking.groups[0]
    assert (worst.name, worst.observed, worst.expected) == ("700 to 799", 100, pytest.approx(20))
    assert sorted(group.weight for group in ranking.groups) == [200] * 9


def test_labels_that_matplotlib_would_interpret_stay_text(ax):
    curve = driftcal.reliability_curve([0, 1], [0.4, 0.6])
    report.plot_reliability(dict.fromkeys([AWKWARD_NAMES[1], "_hidden"], curve), ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [r"\$x\$", "_hidden"]


def test_nothing_to_plot_is_an_error(ax):
    with pytest.raises(ValueError, match="no segments"):
        report.plot_segments(result_of([1], [0.5], [0.5]), ax=ax)
    with pytest.raises(TypeError, match="a dict such as"):
        report.plot_reliability(driftcal.reliability_curve([1], [0.5]), ax=ax)
    with pytest.raises(ValueError, match="no rows"):
        report.plot_loss(result_of([], [], []), ax=ax)
