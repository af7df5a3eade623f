"""MAPIE and NannyML, run by the Python of their own environment: QUESTIONS ANSWERS, both .npz."""

import os
import sys
import warnings

import numpy as np
import pandas as pd

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"


def by_mapie(y, p, precision, method):
    """Its grid ends within the scores, since one cut-off with no rows stops all its tests.

    A fixed sequence needs rows to start with, so there it ends at the top 5%, or the top 30.
    """
    from mapie.risk_control import BinaryClassificationController

    top = np.sort(p)[-max(p.size // 20, 30) if method == "fixed_sequence" else -1]
    controller = BinaryClassificationController(
        lambda x: np.column_stack([1 - x, x]),
        "precision",
        precision,
        confidence_level=0.95,
        fwer_method=method,
        list_predict_params=np.linspace(0, top, 100),
    )
    cut = controller.calibrate(p, y.astype(int)).best_predict_param
    return np.inf if cut is None else cut


def by_cbpe(log, reference, asked):
    """Each day's precision and recall, with the ends of their bands."""
    import nannyml

    estimator = nannyml.CBPE(
        metrics=["precision", "recall"],
        y_pred_proba="score",
        y_pred="acted",
        y_true="y",
        problem_type="classification_binary",
        timestamp_column_name="time",
        chunk_period="D",
    )
    estimator.fit(log.iloc[reference].astype({"y": int}).reset_index(drop=True))
    result = estimator.estimate(log.iloc[asked].drop(columns="y").reset_index(drop=True))
    table = result.filter(period="analysis").to_df()
    columns = ["value", "lower_confidence_boundary", "upper_confidence_boundary"]
    return np.stack([table[name][columns].to_numpy(float) for name in ("precision", "recall")], 1)


def main(questions, answers):
    given = dict(np.load(questions))
    y, p, samples = given["y"], given["p"], np.split(given["samples"], given["ends"][:-1])
    found = {
        method: [by_mapie(y[rows], p[rows], float(given["precision"]), method) for rows in samples]
        for method in ("bonferroni_holm", "fixed_sequence")
    }
    log = pd.DataFrame({"y": y, "acted": given["acted"] * 1})
    log["time"] = pd.to_datetime(given["issued"], unit="s")
    for score in ("p", "served"):
        found[score] = by_cbpe(log.assign(score=given[score]), given["reference"], given["asked"])
    np.savez(answers, **found)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # MAPIE warns whenever it finds no cut-off.
    main(*sys.argv[1:])
