"""Incremental updates of a live calibrator, whose pending forecasts stay on the executors.

A forecast's place in the sample is final only once its window has closed. So the state keeps a
checkpoint from one window earlier. Each update advances the checkpoint, and then replays the open
window on a copy of it.
"""

import copy
import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pyspark import StorageLevel
from pyspark.sql import DataFrame

from driftcal.core import checks
from driftcal.core.state.saveable import State, restore, state_of
from driftcal.evaluate.replaying.live import LivePlayer
from driftcal.evaluate.replaying.log import Events, LogProfile
from driftcal.evaluate.replaying.plan import DEFAULT_BATCH_SIZE, Plan, Unreported
from driftcal.export.sql.dialects import DIALECTS
from driftcal.integrations.spark.grouping import Groups, Skip, classified, groups_of
from driftcal.integrations.spark.joining import Tables
from driftcal.integrations.spark.sampling import sampled_events
from driftcal.integrations.spark.streaming import local_path
from driftcal.live.calibrator import LiveCalibrator
from driftcal.live.ids import as_keys
from driftcal.live.ledger.ledger import ANY_VERSION
from driftcal.live.settings import period_of
from driftcal.live.times import MICROSECOND, SECOND, Duration
from driftcal.tables import diagnostics, timestamps
from driftcal.tables.columns import Columns
from driftcal.tables.messages import format_time
from driftcal.tables.publishing import publish_map
from driftcal.tables.saved_state import SavedState, load_saved, locked, with_metadata
from driftcal.tables.steering import BY_UPDATE, CHECKPOINT, StateEditor, settings_of
from driftcal.tables.values.ids import as_live_ids

_KIND = "spark_updates"
_BATCHES_PER_WINDOW = 256
_NO_ROWS = "forecasts has no rows with a score from before as_of"
_MIN_SHARE = 0.9  # Some rows may have been erased.
_AWAITED: dict[str, Any] = {
    "ids": np.int64,
    "times": float,
    "outcomes": float,
    "outcome_times": float,
}
_UNSUPPORTED = (
    "weight",
    "row_window",
    "predicted",
    "positive",
    "negative",
    "classes",
    "ignore_label",
    "time_unit",
    "repeated_forecasts",
    "repeated_outcomes",
)
_TEXT_OPTIONS = ("date_order", "encoding", "margin")  # A replay of files may have stored these.


@dataclass
class _Checkpoint:
    """A calibrator that has seen all events before `time`. States store these field names."""

    live: LiveCalibrator
    awaited: dict[str, Any]  # Outcomes of its open forecasts, reported after `time`.
    as_of: float | None = None
    time: float | None = None
    n_open: int = 0  # Forecasts from `time` to `as_of`.
    n_heard: int = 0  # How many of them have an outcome.
    replayed_until: float | None = None  # If a replay on one machine began the state.
    id_kind: str | None = None
    since: float | None = None  # The time of the earliest forecast with an open one's id.
    n_spent: int | None = None  # Outcomes from `time` to `as_of` that match no open forecast.
    widened_at: float | None = None  # The checkpoint's time when the window was last lengthened.

    def to_state(self) -> State:
        settings = {k: v for k, v in vars(self).items() if k not in ("live", "awaited")}
        return State(_KIND, settings, self.awaited, {CHECKPOINT: state_of(self.live)})


def update(
    state: str | os.PathLike[str],
    forecasts: DataFrame,
    outcomes: DataFrame,
    *,
    as_of: Any = None,
    publish: str | os.PathLike[str] | None = None,
    dialect: str = "spark",
    window: Duration | None = None,
    unreported: Unreported | None = None,
    keep_rate: float | None = None,
    expect_late: bool | None = None,
    watch: str | Sequence[str] = (),
    odds_within: tuple[float, float] | None = None,
    goals: Mapping[str, Mapping[str, float]] | None = None,
    **columns: Any,
) -> LiveCalibrator:
    """Bring a saved live calibrator up to date, as `driftcal update` does, and return it.

    Args:
        state: A file on the driver: one that this or `driftcal replay --id` saved, or a new one.
        forecasts: Must hold all forecasts from two windows before the previous update on.
        outcomes: Their outcomes. With no `outcome` column, it lists the positives.
        as_of: Use only what was known before this time. By default, use all rows.
        publish: A folder on the driver for the numbered map, as JSON and as SQL.
        dialect: The engine that the SQL is for.
        window: With `unreported` and `keep_rate`, the settings of a new state. A later window
            replaces the state's, and open forecasts are kept.
        watch: Columns that never change a forecast. They are added to the state's.
        odds_within: With `expect_late` and `goals`, replaces the state's own if given.
        columns: For a new state: `id`, `score`, `time` and `outcome_time`; and any of `outcome`,
            `outcome_id`, `segment`, `model`, `context`, `number`, `observed`, `propensity` and
            `sampling_weight`. The state remembers them, and refuses others.
    """
    path, moment = local_path(state), timestamps.parse_time(as_of)
    folder = None if publish is None else local_path(publish)
    checks.check_choice(dialect, "dialect", list(DIALECTS))
    given = {"window": window, "unreported": unreported, "keep_rate": keep_rate}
    settings = {name: value for name, value in given.items() if value is not None}
    with locked(path, must_exist=False) as lock:
        editor = _load_or_create(path, settings, columns)
        changes: dict[str, Any] = {"window": window, "expect_late": expect_late, "goals": goals}
        editor.apply_settings(watch, odds_within, **changes, reason=BY_UPDATE)
        if not path.exists():
            editor.live._changes.clear()  # A new state's settings are no change.
        changed, named, last = editor.to_state(), editor.columns, editor.live
        assert named
        checkpoint = _checkpoint_of(editor)
        tables = Tables(forecasts, outcomes, named, last.window.total_seconds())
        known = last.findings()
        live = _advance(checkpoint, tables, moment)
        if live:
            diagnostics.warn_of_findings(live, known)
            lock.save(with_metadata(live, named, checkpoint.to_state()))
        elif editor.has_changed:
            lock.save(changed)
        saved: LiveCalibrator = live or load_saved(path).content
        if folder:
            publish_map(saved, folder, named, dialect)
    return saved


def _load_or_create(path: Path, settings: dict[str, Any], names: dict[str, Any]) -> StateEditor:
    """The state as the last update left it, or a new one."""
    if lacking := [
        n for n in (*_UNSUPPORTED, *_TEXT_OPTIONS) if names.get(n) not in (None, [], ())
    ]:
        raise ValueError(f"on Spark, update does not take {lacking[0]}")
    if not path.exists():
        required = ("id", "score", "time", "outcome_time")
        if "window" not in settings or not all(map(names.get, required)):
            raise ValueError(f"{path} is new, so it needs window, id, score, time and outcome_time")
        live, columns = LiveCalibrator(**settings), Columns.of(**names)
        saved = SavedState(live, state_of(live), columns)
    else:
        live, _, own, updates, _ = saved = load_saved(path)
        if own is None or updates is None:
            raise ValueError(f"{path} was saved neither by update nor by a replay with ids")
        watched = [name for name in settings_of(live).watch if name in own.context]
        given = Columns.of(**vars(own) | names).watching(watched)[0]
        is_same = sorted(given.context) == sorted(own.context)
        if not (_agrees(live, settings) and is_same and replace(given, context=own.context) == own):
            raise ValueError(
                f"{path} has other columns or settings: leave them out, to use its own"
            )
        columns = own
    lacking = [name for name in _UNSUPPORTED if getattr(columns, name)]
    if lacking or columns.scale != "probabilities" or len(columns.score) > 1:
        what = lacking[0] if lacking else "any score but one column of probabilities"
        raise ValueError(f"on Spark, update does not take {what}")
    if not columns.outcome and live.unreported != "negative":
        raise ValueError(
            'name the outcome column, or say unreported="negative" if it lists positives'
        )
    return StateEditor(saved, path)


def _checkpoint_of(editor: StateEditor) -> _Checkpoint:
    updates, nothing = editor.updates, {n: np.empty(0, kind) for n, kind in _AWAITED.items()}
    if updates is None:
        return _Checkpoint(editor.live, nothing)
    note = updates.settings
    if updates.kind != _KIND:
        then, kind = note["as_of"], note["id_kind"]
        return _Checkpoint(editor.live, nothing, then, then, replayed_until=then, id_kind=kind)
    awaited = {name: updates.array(name, kind, (None,)) for name, kind in _AWAITED.items()}
    checkpoint = _Checkpoint(restore(updates.parts[CHECKPOINT]), awaited)
    return replace(checkpoint, **{k: note[k] for k in note.keys() & vars(checkpoint)})


def _agrees(live: LiveCalibrator, settings: dict[str, Any]) -> bool:
    """Whether the settings match the state's. Only the window may change."""
    return all(getattr(live, name) == v for name, v in settings.items() if name != "window")


def _advance(checkpoint: _Checkpoint, tables: Tables, end: float) -> LiveCalibrator | None:
    """Advance the checkpoint, and return the calibrator as of `end`, or None if nothing is new."""
    window, period = tables.window, period_of(checkpoint.live.window // MICROSECOND)
    start, before = (-math.inf if t is None else t for t in (checkpoint.time, checkpoint.as_of))
    timestamps.check_as_of(end, before, tables.time.has_dates)
    if end == math.inf:
        end = tables.latest(time.time()) + 1e-6
    elif -math.inf < before < end - timestamps.MAX_GAP:
        latest = max(before, tables.latest(time.time()) + 1e-6)
        end = timestamps.limit_as_of(end, latest, tables.time.has_dates)
    end = max(end, before)
    since = min(start, before - window, start if checkpoint.since is None else checkpoint.since)
    if end == -math.inf:
        raise ValueError(_NO_ROWS)
    cut = max(start, (end - window) * SECOND // period * period / SECOND)
    # In memory, the rows would crowd out the group-by, which then spills until a small heap fails.
    rows = classified(tables, since, start, end, period).persist(StorageLevel.DISK_ONLY)
    try:
        groups = groups_of(rows, tables, before, (start, cut))
        if checkpoint.as_of is None and not groups.of().count():
            raise ValueError(_NO_ROWS)
        _require_the_open_window(checkpoint, groups, since)
        if end == before and _counts(groups.of()) == (checkpoint.n_open, checkpoint.n_heard):
            return None
        _warn_of_new_rows(checkpoint, groups, tables, end)
        id_kind = checkpoint.id_kind or tables.id_kind
        events: Any = sampled_events(rows, groups, tables.columns, id_kind)
    finally:
        rows.unpersist()

    earlier = [_outcome_events(**checkpoint.awaited)]
    if checkpoint.replayed_until is not None and start < checkpoint.replayed_until + window:
        reported = tables.open_outcomes(checkpoint.replayed_until, start, end)
        ids = as_live_ids(reported["id"].combine_chunks(), checkpoint.id_kind or "")
        earlier.append(
            _outcome_events(ids, *(reported[name].to_numpy() for name in ("t", "y", "reported")))
        )
    if checkpoint.widened_at is not None and start < checkpoint.widened_at + window:
        earlier.append(_admitted_outcomes(checkpoint, tables, id_kind, (start, end)))
    closed = events[: np.searchsorted(events.times, cut)]
    size = max(DEFAULT_BATCH_SIZE, (len(events) - len(closed)) // _BATCHES_PER_WINDOW)
    _play(checkpoint.live, closed, earlier, (start, cut), size)
    live = copy.deepcopy(checkpoint.live)
    _play(live, events[len(closed) :], [*earlier, closed], (cut, end), size)

    both = {n: np.append(getattr(earlier[0], n), getattr(closed, n)) for n in _AWAITED}
    checkpoint.awaited = {
        name: column[both["outcome_times"] >= cut] for name, column in both.items()
    }
    checkpoint.as_of, checkpoint.time = end, cut
    still_open = groups.where(groups["min_t"] >= cut)
    checkpoint.n_open, checkpoint.n_heard = _counts(still_open.of())
    checkpoint.since = float(np.nanmin(still_open["min_previous"], initial=cut))
    checkpoint.n_spent = _unclaimed(groups, cut).count()
    return live


def _admitted_outcomes(
    checkpoint: _Checkpoint, tables: Tables, id_kind: str, span: tuple[float, float]
) -> Events:
    """The outcomes of the checkpoint's open forecasts that count only since the window grew."""
    assert checkpoint.widened_at is not None
    reported = tables.open_outcomes(checkpoint.widened_at, *span)
    ids = as_keys(as_live_ids(reported["id"].combine_chunks(), id_kind))[0][:, 0].copy()
    is_sampled = checkpoint.live._stream.ledger.find(as_keys(ids)[0], ANY_VERSION) >= 0
    answers = _outcome_events(ids, *(reported[name].to_numpy() for name in ("t", "y", "reported")))
    return answers[is_sampled & ~np.isin(ids, checkpoint.awaited["ids"])]


def _counts(groups: Groups) -> tuple[int, int]:
    """How many forecasts some groups stand for, and how many outcomes."""
    return groups.count(), groups.where(~np.isnan(groups["y"])).count()


def _unclaimed(groups: Groups, cut: float) -> Groups:
    """First outcomes from `cut` on that belong to no forecast from `cut` on."""
    is_first = ~np.isin(groups["cell"], [Skip.DUPLICATE, Skip.CONTRADICTING])
    return groups.where(is_first & (groups["min_reported"] >= cut) & ~(groups["min_t"] >= cut))


def _require_the_open_window(checkpoint: _Checkpoint, groups: Groups, since: float) -> None:
    """Refuse tables that lack the open window's rows, which the replay would otherwise forget."""
    taken = groups.of()
    if checkpoint.since is None:  # Such a checkpoint has counted repeats too.
        taken = groups.where(groups["min_t"] >= (checkpoint.time or -math.inf))
    found = taken.count() - taken.count("new")
    advice = f"it must hold all since {format_time(max(since, 0), True)}"
    lack = (
        f"forecasts has {found:,} of the {checkpoint.n_open:,} rows that were open at the last "
        f"update: {advice}"
    )
    if found < _MIN_SHARE * checkpoint.n_open:
        raise ValueError(lack)
    if found < checkpoint.n_open:
        warnings.warn(lack, stacklevel=4)
    is_repeated = checkpoint.since is not None and checkpoint.since < (checkpoint.time or 0)
    if is_repeated and not groups.of(Skip.EARLIER).count():
        raise ValueError(f"forecasts lacks the earlier uses of some open ids: {advice}")


def _warn_of_new_rows(checkpoint: _Checkpoint, groups: Groups, tables: Tables, end: float) -> None:
    """Give the warnings of a single-machine update, for the rows since the last update."""
    learned, untimed = groups.of(), groups.of(Skip.UNTIMED)
    unmatched = groups.of(Skip.UNMATCHED).count("newly_reported")
    total = (
        unmatched
        + learned.count("newly_reported")
        + groups.of(Skip.EARLIER).count("newly_reported")
    )
    if diagnostics.is_suspicious(unmatched, total):
        warnings.warn(
            f"{unmatched:,} of {total:,} new outcomes match no forecast whose window was open: "
            "check the ids and the window",
            stacklevel=4,
        )
    if early := learned.count("early"):
        warnings.warn(
            f"outcomes timed before their own forecasts: {early:,}. Each counts, which is wrong "
            "if it belongs to an earlier use of the same id",
            stacklevel=4,
        )
    diagnostics.warn_of_repeats(
        learned.count("new"),
        groups.of(Skip.REPEATED).count("new"),
        groups.of(Skip.CONTRADICTING).count("newly_reported"),
    )
    is_negative = checkpoint.live.unreported == "negative"
    diagnostics.warn_of_untimed(untimed.where((untimed["y"] > 0) | (not is_negative)).count())
    if checkpoint.time is None or checkpoint.as_of is None:
        return
    if checkpoint.n_spent is not None:
        spent = _unclaimed(groups, checkpoint.time)
        diagnostics.warn_of_lost(spent.count() - spent.count("newly_reported") - checkpoint.n_spent)
    for table, time_of, new in (
        ("forecasts", "t", "new"),
        ("outcomes", "reported", "newly_reported"),
    ):
        own = groups.where(~np.isnan(groups[f"min_{time_of}"]))
        if own.count() and not own.count(new):
            span = float(own[f"min_{time_of}"].min()), checkpoint.as_of, end
            diagnostics.warn_of_missing_rows(table, own.count(), *span, tables.time.has_dates)


def _outcome_events(ids: Any, times: Any, outcomes: Any, outcome_times: Any) -> Events:
    unused = np.zeros(len(ids), np.int64)
    return Events(unused, np.zeros(len(ids)), outcomes, None, times, outcome_times, ids=ids)


def _play(
    live: LiveCalibrator, new: Events, earlier: list[Events], span: tuple[float, float], size: int
) -> None:
    """Replay the events of a span of time through a calibrator, in batches of `size`."""
    start, end = span

    def reported(events: Any) -> Any:
        is_reported = (events.outcome_times >= start) & (events.outcome_times < end)
        return replace(events, outcomes=np.where(is_reported, events.outcomes, np.nan))

    plan = Plan(size, 0, live.window.total_seconds(), live.unreported)
    player = LivePlayer(live, plan, LogProfile(has_times=True, has_outcome_times=True, end=end))
    for events in earlier:
        player.expect(reported(events))
    if len(new):
        player.play(reported(new))
    player.finish()
