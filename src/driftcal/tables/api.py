"""`replay` and `update` as Python functions, on data frames or paths."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from driftcal.core.state.remote import locate
from driftcal.evaluate.decisions import Costs
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan, Unreported
from driftcal.evaluate.replaying.replay import Methods
from driftcal.live.times import Duration, as_duration
from driftcal.tables.backtest import Backtest, TableReplay
from driftcal.tables.columns import Columns
from driftcal.tables.database import Database
from driftcal.tables.updating import Update, run_update

_Path = str | os.PathLike[str]


def replay(
    forecasts: Any,
    outcomes: Any = None,
    *,
    score: str | Sequence[str],
    methods: Methods = "auto",
    window: Duration | None = None,
    unreported: Unreported = "ignore",
    keep_rate: float = 1.0,
    batch_size: int | None = None,
    delay: int = 0,
    as_of: Any = None,
    save: _Path | None = None,
    cost_fp: float | None = None,
    cost_fn: float | None = None,
    expect_late: bool = False,
    watch: str | Sequence[str] = (),
    odds_within: tuple[float, float] | None = None,
    goals: Mapping[str, Mapping[str, float]] | None = None,
    **columns: Any,
) -> TableReplay:
    """Back-test on a table of forecasts and a table of outcomes, as `driftcal replay` does.

    Args:
        forecasts: A pandas or Polars frame, an Arrow table, or the path or URL of a file, a
            folder, a pattern or a Delta table.
        outcomes: A table of outcomes, in any such form. By default they are in `forecasts`.
        score: The column of scores, or one column for each class.
        as_of: Use only what was known before this time: a datetime, ISO text or seconds.
        save: Where to save the final state, for `update`.
        watch: Columns to monitor, which never change a forecast. Each is categorical, unless
            `number` names it too.
        columns: The command's other flags that name columns or labels, such as `id`, `time`,
            `outcome`, `outcome_time` and `context`. `scale` is "percent", "logits" or "log-probs".

    The other arguments are those of `driftcal.replay`. In the result, a row that has no score, is
    a repeat or comes after `as_of` has NaN for its forecasts.

    >>> orders = {"order": [7, 8, 9], "p": [0.2, 0.2, 0.2], "at": [0, 10, 500]}
    >>> frauds = {"order": [8], "reported": [30]}
    >>> result = replay(orders, frauds, id="order", score="p", time="at", outcome_time="reported",
    ...                 window="1m", unreported="negative")
    >>> result.join.matched, result.n_rows, result.n_pending
    (1, 2, 1)
    """
    seconds = None if window is None else as_duration(window).total_seconds()
    costs = Costs.of(cost_fp, cost_fn)
    steering = expect_late, watch, odds_within, goals or {}
    plan = Plan(DEFAULT_BATCH_SIZE, delay, seconds, unreported, keep_rate, costs, *steering)
    named = Columns.of(score=score, **columns)
    with Database() as database:
        backtest = Backtest(
            database, (forecasts, outcomes), named, methods, plan, batch_size, as_of
        )
        if save is not None:
            backtest.log.refuse_to_overwrite(locate(save), "save")
        backtest.read()
        shape = (backtest.log.reader.n_rows, len(named.score))[: 1 + (len(named.score) > 1)]
        found = {name: np.full(shape, np.nan) for name in backtest.engine.record.methods}
        for events, made in backtest.play():
            for name, column in made.items():
                found[name][events.rows] = column
        if save is not None:
            backtest.save(locate(save))
        return backtest.result(found)


def update(
    state: _Path,
    forecasts: Any,
    outcomes: Any = None,
    *,
    as_of: Any = None,
    publish: _Path | None = None,
    dialect: str = "duckdb",
    window: Duration | None = None,
    expect_late: bool | None = None,
    watch: str | Sequence[str] = (),
    odds_within: tuple[float, float] | None = None,
    goals: Mapping[str, Mapping[str, float]] | None = None,
) -> Update:
    """Update a saved state with the tables' new rows, as `driftcal update` does.

    Args:
        state: A state that `replay` saved, with its columns and settings. It is replaced.
        forecasts: As for `replay`. It may hold the whole history, or only the latest rows.
        outcomes: As for `replay`.
        as_of: Use only what was known before this time. By default, use all rows.
        publish: A folder for the numbered map, as JSON and as SQL.
        dialect: The engine to write the SQL for.
        window: If given, it replaces the state's setting, as do `expect_late`, `odds_within` and
            `goals`. Pending forecasts are kept.
        watch: Columns to add to those that the state monitors.
    """
    return run_update(
        locate(state),
        (forecasts, outcomes),
        as_of,
        None if publish is None else locate(publish),
        dialect,
        window=window,
        expect_late=expect_late,
        watch=watch,
        odds_within=odds_within,
        goals=goals,
    )
