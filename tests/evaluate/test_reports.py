import numpy as np
import pytest

from driftcal.evaluate.replaying.reports import DueReports, ReportQueue, order_of


@pytest.mark.parametrize("kind", [np.int64, object])
def test_reports_come_in_time_order_and_ties_in_the_order_added(kind):
    times = np.random.default_rng(0).integers(0, 50, 3000).astype(float)
    queue, due, taken = ReportQueue(), DueReports(), []
    for rows in np.split(np.arange(times.size), 3):
        queue.add(times[rows], times[rows], rows, rows.astype(kind), np.ones(rows.size))
        due.add(queue.take_before(30))  # Among those that are already due.
    for moment in (20, 50):
        due.add(queue.take_before(moment))
        taken += due.take_before(moment)["id"].tolist()
    assert taken == times.argsort(kind="stable").tolist()


@pytest.mark.parametrize("size", [0, 1, 100, 5000])
@pytest.mark.parametrize("outlier", [0, 1e300, np.inf])
@pytest.mark.parametrize("digits", [0, 6])
def test_the_order_is_that_of_a_stable_sort(size, outlier, digits):
    times = 1.7e9 + np.random.default_rng(size).normal(0, 100, size).round(digits)
    times[: size // 50] += outlier
    assert order_of(times).tolist() == sorted(range(size), key=times.__getitem__)
