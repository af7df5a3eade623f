"""The experiment in streamcal 0.1.0's table: a frozen LightGBM model under a rising intercept."""

import itertools

import lightgbm
import numpy as np
from scipy.special import expit, logit

import driftcal
from benchmarks.evidence.common import every_method, forecasts_by, markdown, with_best_in_bold

BASE_RATES = (0.05, 0.10, 0.25)
FEATURES, TRAINING_ROWS, BATCHES, ROWS = 20, 60_000, 20, 2000


def simulate(seed, base_rate):
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, 0.5, FEATURES)

    def draw(shift):
        features = rng.normal(size=(shift.size, FEATURES))
        return features, rng.random(shift.size) < expit(
            features @ weights + logit(base_rate) + shift
        )

    settings = {"objective": "binary", "max_depth": 6, "learning_rate": 0.1, "verbose": -1}
    training = lightgbm.Dataset(*draw(np.zeros(TRAINING_ROWS)))
    model = lightgbm.train(settings | {"num_threads": 1}, training, num_boost_round=300)
    features, y = draw((0.7 * np.arange(1, BATCHES + 1) / BATCHES).repeat(ROWS))
    p = model.predict(features, num_threads=1)

    # The floor for any calibrator: one fitted to many other rows from the last batch's world.
    ideal, (other_features, other_y) = driftcal.PlattScaling(), draw(np.full(10 * ROWS, 0.7))
    ideal.learn(model.predict(other_features, num_threads=1), other_y)
    return p.reshape(BATCHES, ROWS), y.reshape(BATCHES, ROWS), ideal


def last_batch(seeds):
    metrics = (driftcal.brier_score, driftcal.expected_calibration_error, driftcal.log_loss)
    runs = []
    for seed, base_rate in itertools.product(range(seeds), BASE_RATES):
        p, y, ideal = simulate(seed, base_rate)
        forecasts = forecasts_by(every_method(50), p, y) | {"oracle": [ideal.calibrate(p[-1])]}
        runs.append([[metric(y[-1], q[-1]) for q in forecasts.values()] for metric in metrics])
    columns = [[*with_best_in_bold(c[:-1], ".4f"), f"{c[-1]:.4f}"] for c in np.mean(runs, axis=0)]
    return markdown(["Method", "Brier", "ECE", "Log loss"], zip(forecasts, *columns, strict=True))
