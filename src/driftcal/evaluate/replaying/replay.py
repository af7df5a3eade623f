"""`replay`: a backtest of calibrators on a log held in memory."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from driftcal.core import checks
from driftcal.core.calibrator import Calibrator
from driftcal.core.types import Floats, Inputs
from driftcal.evaluate.comparison import Comparison, compare
from driftcal.evaluate.decisions import Costs, Decisions
from driftcal.evaluate.goals import GoalResult
from driftcal.evaluate.record import RAW, ReplayRecord
from driftcal.evaluate.replaying.arrays import events_of
from driftcal.evaluate.replaying.engine import Replay
from driftcal.evaluate.replaying.methods import methods_named, name_of
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan, Unreported
from driftcal.live import Finding, LiveCalibrator
from driftcal.live.times import Duration, as_duration

Methods = str | Calibrator | Sequence[str | Calibrator] | Mapping[str, Calibrator]


@dataclass(frozen=True, repr=False)
class ReplayResult:
    """What `replay` returns. Results are by method name, with the raw score's under "raw".

    Attributes:
        forecasts: Each method's forecast for every row, in the order given.
        calibrators: Each method's calibrator at the end of the log.
        record: The sums that reports and plots are drawn from.
        live: The first method's live calibrator, if the replay needed one.
        n_pending: How many rows have no outcome.
        n_left_out: How many have one, but are too recent to be scored without bias.
    """

    forecasts: dict[str, Floats]
    calibrators: dict[str, Any]
    record: ReplayRecord
    live: LiveCalibrator | None = None
    n_pending: int = 0
    n_left_out: int = 0

    @property
    def n_rows(self) -> int:
        """How many rows had an outcome, and were scored."""
        return self.record.n_rows

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each method's "log_loss", "brier" and "ece"."""
        return {
            name: {"log_loss": summary.log_loss, "brier": summary.brier, "ece": summary.ece}
            for name, summary in self.record.summaries.items()
        }

    @property
    def differences(self) -> dict[str, Comparison]:
        """Each method against the raw score, with 95% intervals that allow for drift and bursts."""
        return {name: compare(self.record, name) for name in self.calibrators}

    @property
    def findings(self) -> list[Finding]:
        """The problems found, open first and then by loss. With no times, `since` counts rows."""
        return self.record.findings

    @property
    def decisions(self) -> Decisions | None:
        """What acting on the first method's forecasts would have saved, if costs were given."""
        return self.record.decisions

    @property
    def goals(self) -> dict[str, GoalResult]:
        """What each goal reached with the first method, beside a fixed cut-off on the raw score."""
        return {name: sums.result() for name, sums in self.record.goals.items() if self.n_rows}

    def __repr__(self) -> str:
        losses = ", ".join(f"{name} {s['log_loss']:.4g}" for name, s in self.scores.items())
        return f"<ReplayResult of {self.n_rows:,} rows, log loss: {losses}>"


def replay(
    p_raw: ArrayLike,
    y: ArrayLike,
    methods: Methods = "auto",
    *,
    inputs: Inputs | None = None,
    sample_weight: ArrayLike | None = None,
    time: ArrayLike | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    delay: int = 0,
    outcome_time: ArrayLike | None = None,
    window: Duration | None = None,
    unreported: Unreported = "ignore",
    keep_rate: float = 1.0,
    segment: ArrayLike | None = None,
    model: ArrayLike | None = None,
    context: Any = None,
    row_window: Any = None,
    sampling_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    propensity: ArrayLike | None = None,
    ids: Any = None,
    cost_fp: float | None = None,
    cost_fn: float | None = None,
    expect_late: bool = False,
    watch: Sequence[str] = (),
    odds_within: tuple[float, float] | None = None,
    goals: Mapping[str, Mapping[str, float]] | None = None,
) -> ReplayResult:
    """Run calibrators over a log in time order, each forecast made before its outcome is known.

    Any argument from `outcome_time` to `propensity` runs each method inside a `LiveCalibrator`.
    So do `odds_within` and `goals`, but not context that is only watched.

    Args:
        p_raw: A probability for each row, or a table with a column for each class.
        y: Outcomes or class indices. NaN or None is pending: forecast, but not scored or learned.
        methods: A name such as "auto", "mwu" or "all", or a calibrator; a list of those; or
            calibrators by name. Calibrators are copied, trained or not, and never changed.
        inputs: "logits" or "probabilities", for multiclass scores and methods given by name.
        sample_weight: Each row counts as this many repeats of itself.
        time: When each forecast was made, as datetimes or seconds. Ties keep their order.
        batch_size: How many rows are forecast between one update and the next.
        delay: How many rows pass after a batch before its outcomes are known.
        outcome_time: When each outcome became known, in place of `delay`.
        window: How long an outcome is awaited; by default, the longest delay in the log.
        unreported: "negative" treats a row with no outcome within the window as a negative.
        keep_rate: The share of negatives that were kept in the model's training data.
        segment: Each row's segment, which gets a correction of its own.
        model: The version of the model that scored each row.
        context: A dict of columns, or a data frame. Floats are numeric, the rest categorical.
        row_window: Each row's own window, up to `window`.
        sampling_weight: One over the probability that the row was kept, if rows were sampled.
        observed: False where a decision, such as blocking an order, hid the outcome.
        propensity: The probability that the row would be observed.
        ids: The rows' real ids, by which later outcomes find the final calibrator's open forecasts.
        cost_fp: What acting on a negative costs. With `cost_fn`, the result has `decisions`.
        cost_fn: What missing a positive costs.
        expect_late: The window defines the outcome, so one that comes after it does not count.
        watch: Context columns that get findings, but never change a forecast.
        odds_within: The lowest and highest factor applied to a score's odds, after `keep_rate`.
        goals: Named sets of arguments of `threshold`, such as `{"accept": {"precision": 0.9}}`.

    >>> result = replay([0.6] * 1000, [1, 0, 0, 0, 0] * 200, batch_size=10)
    >>> result.forecasts["auto"][[0, -1]].round(1)
    array([0.6, 0.2])
    >>> result.scores["auto"]["log_loss"] < result.scores["raw"]["log_loss"]
    True
    """
    seconds = None if window is None else as_duration(window).total_seconds()
    costs = Costs.of(cost_fp, cost_fn)
    steering = expect_late, watch, odds_within, goals or {}
    plan = Plan(batch_size, delay, seconds, unreported, keep_rate, costs, *steering)
    entries = entries_of(methods)
    inputs = _inputs_of(p_raw, inputs, [method for _, method in entries])
    events, log = events_of(
        p_raw,
        y,
        inputs,
        sample_weight=sample_weight,
        time=time,
        outcome_time=outcome_time,
        segment=segment,
        model=model,
        ids=ids,
        context=context,
        row_window=row_window,
        sampling_weight=sampling_weight,
        observed=observed,
        propensity=propensity,
    )

    calibrators = calibrators_of(entries, inputs, plan.n_batches(log))
    classes = [f"class {k}" for k in range(events.scores.shape[1])] if inputs != "binary" else None
    engine = Replay(calibrators, plan, log, classes)
    if events.times is not None:
        events = events[np.argsort(events.times, kind="stable")]
    forecasts = {name: np.empty(events.scores.shape) for name in engine.record.methods}
    for played, columns in engine.run([events]):
        for name, column in columns.items():
            forecasts[name][played.rows] = column
    return result_of(engine, forecasts)


def result_of(engine: Replay, forecasts: dict[str, Floats]) -> ReplayResult:
    """The result of a finished run."""
    counts = engine.n_pending, engine.n_left_out
    return ReplayResult(forecasts, engine.calibrators, engine.record, engine.live, *counts)


def entries_of(methods: Methods) -> list[tuple[str, str | Calibrator]]:
    """Each method with its name."""
    if isinstance(methods, Mapping):
        entries: list[tuple[Any, Any]] = list(methods.items())
    else:
        listed = methods if isinstance(methods, list | tuple) else [methods]
        entries = [(name_of(m) if isinstance(m, Calibrator) else m, m) for m in listed]
    for name, method in entries:
        if not isinstance(name, str) or not (isinstance(method, Calibrator) or method == name):
            raise TypeError(f"methods holds {method!r}, which is not a calibrator or its name")
    if not entries:
        raise ValueError("methods is empty: name at least one")
    return entries


def calibrators_of(
    entries: list[tuple[str, str | Calibrator]], inputs: Inputs, n_batches: int
) -> dict[str, Calibrator]:
    """A new calibrator for each name, and a copy of each that was given."""
    calibrators: dict[str, Calibrator] = {}
    for name, method in entries:
        if isinstance(method, str):
            for each, calibrator in methods_named([method], inputs, n_batches).items():
                calibrators.setdefault(each, calibrator)
        elif name in (RAW, *calibrators):
            raise ValueError(f"the name {name!r} is taken: pass a dict that names each calibrator")
        else:
            calibrators[name] = copy.deepcopy(method)
    return calibrators


def _inputs_of(p_raw: ArrayLike, inputs: Inputs | None, methods: list[str | Calibrator]) -> Inputs:
    """The kind of scores that the caller declared, by `inputs` or through the calibrators."""
    declared = {method.inputs for method in methods if isinstance(method, Calibrator)}
    if inputs is not None:
        declared.add(checks.check_choice(inputs, "inputs", get_args(Inputs)))
    if len(declared) > 1:
        raise ValueError(f"the methods must take the same inputs, not {sorted(declared)}")
    shape = checks.as_floats(p_raw, "p_raw").shape
    if not declared and len(shape) == 2 and shape[1] > 1:
        binary = ", or pass column 1 of predict_proba, `p_raw[:, 1]`" * (shape[1] == 2)
        raise ValueError(f'p_raw has shape {shape}: say inputs="logits" or "probabilities"{binary}')
    return declared.pop() if declared else "binary"
