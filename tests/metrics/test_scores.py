import numpy as np
import pytest
from sklearn import metrics

from benchmarks.rivals import streamcal
from driftcal import brier_score, log_loss
from tests.metrics import samples

ORACLES = [(brier_score, metrics.brier_score_loss), (log_loss, metrics.log_loss)]


@pytest.mark.parametrize(("score", "oracle"), ORACLES)
@pytest.mark.parametrize("n_classes", [None, 2, 3, 30])
def test_scores_agree_with_scikit_learn(score, oracle, n_classes):
    y, p = samples.multiclass(n_classes=n_classes) if n_classes else samples.binary()
    w = np.random.default_rng(0).random(len(y))
    assert score(y, p) == pytest.approx(oracle(y, p), rel=1e-13)
    assert score(y, p, w) == pytest.approx(oracle(y, p, sample_weight=w), rel=1e-13)


def test_brier_agrees_with_streamcal():
    y, p = samples.binary()
    assert brier_score(y, p) == pytest.approx(streamcal("0.1.0").brier_score(y, p), rel=1e-13)


@pytest.mark.parametrize(
    ("y", "p"), [([1, 0, 1, 0], [0.0, 1.0, 1.0, 0.0]), ([0, 1, 2], np.eye(3)[[1, 1, 0]])]
)
def test_certainty_is_clipped_as_in_scikit_learn(y, p):
    assert log_loss(y, p) == pytest.approx(metrics.log_loss(y, p), rel=1e-13)


def test_the_logarithm_is_accurate_at_every_scale():
    small = np.geomspace(1e-15, 0.5, 300)
    for p in (*small, *(1 - small)):
        assert log_loss(1, p) == pytest.approx(-np.log(p), rel=1e-15, abs=0)


def test_a_tie_is_half_a_positive():
    assert log_loss([0.5], [0.2]) == pytest.approx(log_loss([0, 1], [0.2, 0.2]))
    assert brier_score([0.5], [0.2]) == pytest.approx(0.09)
