import numpy as np
import pytest

from driftcal.evaluate.replaying.reports import ReportQueue


@pytest.mark.parametrize("kind", [np.int64, object])
def test_reports_come_in_time_order_and_ties_in_the_order_added(kind):
    times, queue = np.random.default_rng(0).integers(0, 50, 3000).astype(float), ReportQueue()
    for rows in np.split(np.arange(times.size), 3):
        queue.add(times[rows], times[rows], rows, rows.astype(kind), np.ones(rows.size))
    taken = []
    for moment in (20, 50):
        queue.look_ahead(moment)
        taken += queue.take_before(moment)["id"].tolist()
    assert taken == times.argsort(kind="stable").tolist()
