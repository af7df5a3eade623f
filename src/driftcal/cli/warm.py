"""`driftcal warm`: compile the kernels now, so that no later process has to."""

import io
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

import driftcal
from driftcal.core.types import Floats, Inputs
from driftcal.evaluate.replaying.methods import ALL, methods_named
from driftcal.live.settings import Unreported

_ROWS = np.arange(256)
Use = Callable[[Inputs, Floats], None]


def warm() -> None:
    """Compile every kernel into the cache, as a step in building an image."""
    from driftcal.core.kernels import cache

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # A second core.
        calibrators = pool.submit(_compile, _use_calibrators, _use_metrics)
        unsaved = _compile(_use_a_stream, _use_a_replay) + calibrators.result()
    if unsaved:
        raise OSError(
            f"cannot fill the cache ({unsaved[0]}): "
            "set NUMBA_CACHE_DIR to a folder that can be written"
        )
    filled = (folder for folder in cache.folders() if any(folder.glob("*.nbc")))
    print("Kernels are cached in", " and ".join(map(str, filled)) or "no folder: numba is disabled")


def _compile(*uses: Use) -> list[str]:
    """Run some uses on binary and multiclass scores. Returns why any kernel was not saved."""
    from driftcal.core.kernels.cache import KernelCache

    p = (_ROWS * 37 % 97 + 1) / 99
    scores: dict[Inputs, Floats] = {"binary": p, "probabilities": np.column_stack([p, 1 - p])}
    with warnings.catch_warnings(action="ignore"):  # The data is made up.
        for inputs in scores:
            for use in uses:
                use(inputs, scores[inputs])
    return KernelCache.unsaved


def _use_calibrators(inputs: Inputs, scores: Floats) -> None:
    outcomes = (_ROWS % 3 == 0).astype(float)
    for calibrator in methods_named([ALL], inputs).values():
        for weights in (None, 100.0 + _ROWS):
            calibrator.update(scores, outcomes, weights, as_of=0 * _ROWS)
            calibrator.calibrate(scores[:1])
            calibrator.freeze().calibrate(scores)
        if isinstance(calibrator, driftcal.AutoCalibrator):
            calibrator.learn_tally(driftcal.Tally.of(scores, outcomes))
        if isinstance(calibrator, driftcal.MWUCalibrator):
            calibrator.update(0.5, 1)
            calibrator.update(scores, outcomes)
            calibrator.get_bucket_errors(scores, outcomes)


def _use_metrics(inputs: Inputs, scores: Floats) -> None:
    outcomes = _ROWS % 3 == 0
    driftcal.RunningSummary().add(outcomes, scores)
    metrics = [driftcal.log_loss, driftcal.brier_score]
    for metric in metrics + ([driftcal.classwise_ece, driftcal.top_label_ece] * (scores.ndim - 1)):
        metric(outcomes, scores)
    if inputs == "binary":
        driftcal.calibration_intercept(outcomes, scores)
        driftcal.calibration_slope(outcomes, scores)
        driftcal.debiased_ece(outcomes, scores)
        driftcal.decompose(outcomes, scores)
        driftcal.reliability_curve(outcomes, scores)
        driftcal.smooth_ece(outcomes, scores)
        driftcal.threshold(outcomes, scores, precision=0.2)


def _use_a_stream(inputs: Inputs, scores: Floats) -> None:
    calibrator = methods_named(["auto"], inputs)["auto"]
    context = {"amount": _ROWS / 2, "shop": (_ROWS % 3).astype(str)}
    policies: tuple[Unreported, ...] = ("ignore", "negative") if inputs == "binary" else ("ignore",)
    for unreported in policies:
        live = driftcal.LiveCalibrator(10, calibrator=calibrator, unreported=unreported)
        for step in range(12):
            ids = _ROWS + 1000 * step if step % 2 else [f"{step}-{row}" for row in _ROWS]
            live.issue(
                ids, scores, time=4 * step, segment=_ROWS % 2, context=context, model=step // 8
            )
            live.decide(ids, observed=step - 10 < _ROWS)
            live.resolve(ids, _ROWS % 3 == 0, time=4 * step + 1)
        live.issue([-1], scores[:1], time=46)
        live.resolve("0-0", 0, time=46)
        live.findings(ended=True)
        live.history({"segment": 0})
        live.nowcast(where=None if inputs == "binary" else {"class": 0})
        live.interval(scores, context=context)
        live.advance(60)
        live.advance(70, learn=False)
        live.freeze(segment=0).calibrate(scores)
        live.status()
        driftcal.save(live, io.BytesIO())


def _use_a_replay(inputs: Inputs, scores: Floats) -> None:
    """The binary one is long enough for the ledger to drop old rows."""
    rows = np.arange(40_000) if inputs == "binary" else _ROWS
    scores, outcomes = scores[rows % _ROWS.size], rows % 3 == 0
    timing: dict[str, Any] = {"time": rows, "outcome_time": rows + 1, "window": rows.size // 5}
    driftcal.replay(scores, outcomes, inputs=inputs, segment=rows % 2, **timing)
