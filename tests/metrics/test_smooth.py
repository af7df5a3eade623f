import pytest
import relplot

from driftcal import smooth_ece
from tests.metrics import samples


@pytest.mark.parametrize(
    "truth",
    [{}, {"slope": 0.5}, {"intercept": 0.7}, {"slope": -1}, {"centre": -7, "intercept": -1}],
)
@pytest.mark.parametrize("decimals", [1, 12], ids=["with atoms at 0 and 1", "continuous"])
def test_it_agrees_with_relplot(truth, decimals):
    y, p = samples.binary(20_000, **truth)
    p = p.round(decimals)
    assert smooth_ece(y, p) == pytest.approx(relplot.smECE(p, y), abs=1e-4)


def test_the_worst_forecast_has_an_error_of_1():
    assert smooth_ece([1], [0.0]) == pytest.approx(1)
