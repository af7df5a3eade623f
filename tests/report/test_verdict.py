import re

import numpy as np
import pytest
from scipy.special import expit

from driftcal.report.verdict import verdict
from tests.metrics import samples
from tests.report.logs import finding, result_of, segments_of, world

Y, Z = world(100_000)
TRUE = expit(Z)
HALVES = np.where(np.arange(Z.size) < Z.size / 2, 1.0, -1.0)


def judged(*rows, **options):
    return verdict(result_of(*rows, **options).record)


def test_it_gives_the_bias_and_the_gain_with_its_interval():
    raw = TRUE * 0.82 * Y.mean() / TRUE.mean()
    effect, _, headline, gain, _ = judged(Y, raw, TRUE)
    assert headline == "The model is not calibrated: its scores were 1.22 times too low."
    pattern = r"Calibration cut log loss by (.+)% \((.+) to (.+)\)\."
    cut, low, high = map(float, re.fullmatch(pattern, gain).groups())
    before, after = (-np.log(np.where(Y, p, 1 - p)).mean() for p in (raw, TRUE))
    assert effect == "helped"
    assert low < cut < high
    assert cut == pytest.approx(100 * (1 - after / before), abs=0.05)


@pytest.mark.parametrize(
    ("raw", "fault"),
    [
        (TRUE / 3, "were 3.0 times too low"),
        (expit(Z + 0.3), r"were 1\.19 times too high"),
        (expit(1.5 * Z + 0.34), "were too extreme"),
        (expit(0.5 * Z - 0.38), "were too timid"),
        (expit(Z + 0.6 * HALVES), r"swung between 1\.\d+ times too low and 1\.\d+ times too high"),
        (np.zeros(Z.size), "were far too low"),
    ],
)
def test_it_names_the_fault(raw, fault):
    assert re.match(
        f"The model is not calibrated: its scores {fault}.", judged(Y, raw, TRUE).headline
    )


def test_it_says_when_calibration_did_nothing():
    effect, _, _, gain, _ = judged(Y, TRUE, expit(Z + 0.001))
    assert effect == "no clear change"
    assert "Calibration did not help" in gain


def test_it_says_when_calibration_did_harm():
    effect, _, _, gain, answers = judged(Y, TRUE, TRUE / 2)
    assert effect == "harmed"
    assert "did not help, and raised log loss by" in gain
    assert "After calibration, forecasts were" in answers["What is the gain?"]


def test_a_gain_from_one_burst_is_not_counted_on():
    raw = np.where(np.arange(Z.size) // 2000 == 20, expit(Z + 4), TRUE)
    effect, _, _, gain, _ = judged(Y, raw, TRUE)
    assert effect == "no clear change"
    assert "too unevenly to count on" in gain


def test_a_gain_that_rests_on_wrong_certainties_is_flagged():
    raw = np.where(np.arange(Z.size) % 500 == 0, 0.0, TRUE)
    effect, *_, answers = judged(Y, raw, expit(Z + 0.15))
    assert effect == "helped"
    assert "Brier score did not clearly improve" in answers["What is the gain?"]


@pytest.mark.parametrize(
    ("y", "p", "weights"),
    [
        ([], [], None),
        (Y[:50], TRUE[:50], None),
        (np.zeros(5000), np.full(5000, 0.001), None),
        (Y, TRUE, np.zeros(Y.size)),
    ],
    ids=["no rows", "few rows", "few events", "no weight"],
)
def test_it_says_when_there_is_too_little_to_go_on(y, p, weights):
    assert judged(y, p, np.divide(p, 2), weights=weights).effect == "too few rows"


def test_many_forecast_events_that_never_came_are_enough():
    p = np.full(5000, 0.1)
    assert judged(np.zeros(5000), p, p / 10).headline.endswith("were far too high.")


def test_multiclass_forecasts_are_judged_on_their_confidence():
    (y, true), (_, raw) = samples.multiclass(), samples.multiclass(sharpening=2)
    effect, _, headline, *_ = judged(y, raw, true, classes=list("abcd"))
    gap = 100 * (raw.max(axis=1).mean() - (raw.argmax(axis=1) == y).mean())
    assert effect == "helped"
    assert headline.endswith(f"were overconfident by {gap:.0f} points.")


def test_a_model_that_calibration_improves_is_never_called_calibrated():
    raw = np.where(np.arange(Z.size) % 500 == 0, 0.0, TRUE)
    effect, is_calibrated, headline, *_ = judged(Y, raw, TRUE)
    assert (effect, is_calibrated, headline[:27]) == (
        "helped",
        False,
        "The model is not calibrated",
    )
    assert judged(Y, TRUE, TRUE)[1:3] == (
        True,
        "The model is calibrated, as far as these rows can tell.",
    )


def test_a_value_that_its_table_shows_to_be_off_is_named_even_with_no_finding():
    shop = np.arange(Z.size) % 50
    record = result_of(Y, TRUE, TRUE, columns=segments_of(shop.astype(str))).record
    assert verdict(record).is_calibrated
    raw = np.where(shop == 7, expit(Z + 0.4), TRUE)
    record = result_of(Y, raw, TRUE, columns=segments_of(shop.astype(str))).record
    record.settings["segment"] = "shop"
    assert re.search(r"were 1\.[23]\d times too high where shop is 7\.$", verdict(record).headline)


def test_no_verdict_blames_a_model_whose_scores_are_in_doubt():
    record = result_of(Y, TRUE / 3, TRUE).record
    record.caveats.append("They may be of the top label.")
    _, is_calibrated, headline, _, answers = verdict(record)
    assert (is_calibrated, "too low" in headline + str(answers)) == (None, False)
    assert answers["Why not?"] == "They may be of the top label."


def test_a_finding_about_the_shape_is_not_worded_as_a_bias():
    record = result_of(Y, TRUE, TRUE).record
    record.findings = [finding(kind="too extreme")]
    _, _, headline, _, answers = verdict(record)
    assert headline.endswith("were at times too extreme.")
    assert "were too extreme, since" in answers["When and where?"]
