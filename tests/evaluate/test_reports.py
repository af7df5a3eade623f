import numpy as np
import pytest

from driftcal.evaluate.replaying.reports import ReportQueue


@pytest.mark.parametrize("kind", [np.int64, object])
def test_reports_come_in_time_order_and_ties_in_the_order_added(kind):
    times = np.random.default_rng(0).integers(0, 50, 3000).astype(float)
    queue, taken = ReportQueue(), []
    for rows in np.split(np.arange(times.size), 3):
        queue.add(times[rows], times[rows], rows, rows.astype(kind), np.ones(rows.size))
        queue.prepare(30)  # Among those that are already due.
    for moment in (20, 50):
        queue.prepare(moment)
        taken += queue.take_before(moment)["id"].tolist()
    assert taken == times.argsort(kind="stable").tolist()
