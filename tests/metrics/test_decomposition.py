import numpy as np
import pytest
from model_diagnostics import scoring

from driftcal import decompose
from tests.metrics import samples


@pytest.mark.parametrize(
    ("score", "oracle"), [("brier", scoring.SquaredError()), ("log_loss", scoring.LogLoss())]
)
@pytest.mark.parametrize("decimals", [2, 12])
def test_it_agrees_with_model_diagnostics(score, oracle, decimals):
    y, p = samples.binary(slope=0.7, intercept=0.3)
    p, w = p.round(decimals).clip(0.01, 0.99), 1.0 + samples.repeats(len(y))
    expected = scoring.decompose(y, p, w, scoring_function=oracle).row(0, named=True)
    assert decompose(y, p, w, score=score)._asdict() == pytest.approx(expected, rel=1e-9)


def test_fractional_outcomes_agree_too():
    y, p = samples.binary()
    y[::3] = 0.5
    expected = scoring.decompose(y, p, scoring_function=scoring.SquaredError()).row(0, named=True)
    assert decompose(y, p)._asdict() == pytest.approx(expected, rel=1e-9)


def test_a_constant_forecast_does_not_discriminate():
    assert decompose([0, 0, 0, 1], [0.5] * 4) == pytest.approx((0.0625, 0, 0.1875, 0.25))


def test_with_one_class_all_the_loss_is_miscalibration():
    assert decompose(np.zeros(2), [0.1, 0.3]) == pytest.approx((0.05, 0, 0, 0.05))


def test_an_unknown_score_is_refused():
    with pytest.raises(ValueError, match="'brier', 'log_loss'"):
        decompose([0], [0.5], score="auc")
