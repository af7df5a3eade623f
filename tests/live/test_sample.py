"""The sample keeps what is rare, stands for the rest, and ignores the order of the rows."""

import numpy as np
import pytest

from driftcal import LiveCalibrator
from driftcal.live.ledger.clock import UNSET
from driftcal.live.ledger.sample import PER_STRATUM

N = 20_000
IS_POSITIVE = np.arange(N) % 500 == 0


def sample_of(ids):
    """Each row's id is kept as its context."""
    live = LiveCalibrator(100)
    live.issue(ids, np.full(ids.size, 0.01), time=0, context={"id": ids.astype(float)})
    live.resolve(ids, IS_POSITIVE[ids], time=1)
    return live._stream.archive.since(UNSET, 0)[0]


def test_rare_outcomes_are_all_kept_and_weights_keep_the_totals():
    rows = sample_of(np.arange(N)).rows
    assert (rows.size, rows["outcome"].sum()) == (PER_STRATUM + 40, 40)
    assert (rows["weight"].sum(), rows["weight"] @ rows["outcome"]) == pytest.approx((N, 40))


def test_the_same_rows_are_kept_in_any_order_and_when_sampled_again():
    kept = sample_of(np.arange(N)).context[:, 0].astype(int)
    for ids in (np.random.default_rng(0).permutation(N), kept[::-1]):
        assert sample_of(ids).context[:, 0].tolist() == kept.tolist()
    assert np.median(kept) == pytest.approx(N / 2, rel=0.25)
