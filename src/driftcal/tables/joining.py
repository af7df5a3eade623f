"""Joining outcomes to their forecasts, by the rules of a live calibrator."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from driftcal.tables import diagnostics
from driftcal.tables.database import Database, double
from driftcal.tables.log import Log
from driftcal.tables.messages import quoted, warn
from driftcal.tables.values.ids import INTEGERS, TEXT

OLD = "rows < 0"
"""SQL for the rows that an earlier run learned, which have negative row numbers."""

_HASHES_PER_PASS = 13_000_000
_TABLES = "forecasts", "outcomes"


@dataclass(frozen=True)
class Join:
    """Counts from joining outcomes to forecasts.

    Attributes:
        forecasts: The number of forecasts, without repeats.
        matched: Outcomes that matched a forecast.
        unmatched: Outcomes that matched none.
        repeated: Further outcomes for the same forecast, of which the first counts.
        contradicting: Those of the repeated that differ from the first.
        repeated_forecasts: Forecasts whose id and model version already had an open window.
        id_types: Whether the ids of the "forecasts" and the "outcomes" are integers or text.
        unmatched_id: One of the unmatched outcomes' ids.
    """

    forecasts: int
    matched: int
    unmatched: int
    repeated: int
    contradicting: int
    repeated_forecasts: int
    id_types: dict[str, str]
    unmatched_id: str | None

    @property
    def _types_differ(self) -> bool:
        return len(set(self.id_types.values())) > 1

    def __str__(self) -> str:
        lines = [
            f"forecasts: {self.forecasts:,}, and {self.repeated_forecasts:,} repeated",
            f"outcomes: {self.matched:,} matched, {self.unmatched:,} unmatched, "
            f"{self.repeated:,} repeated",
        ]
        if self._types_differ:
            types = " and ".join(f"{kind} in the {table}" for table, kind in self.id_types.items())
            lines.append(f"the ids' types differ, {types}: they were compared as text")
        return "\n".join(lines)

    def emit_warnings(self) -> None:
        """Warn if the two tables do not seem to belong together."""
        total = self.matched + self.unmatched
        if diagnostics.is_suspicious(self.unmatched, total) or (
            self.unmatched and self._types_differ
        ):
            warn(self.unmatched_message())
        diagnostics.warn_of_repeats(
            self.forecasts, self.repeated_forecasts, self.contradicting, True
        )

    def unmatched_message(self) -> str:
        """Describe the outcomes that matched no forecast."""
        return (
            f"{self.unmatched:,} of {self.matched + self.unmatched:,} outcomes match no forecast, "
            f"such as id {quoted(self.unmatched_id)}"
            + ". The ids' types differ: look for a prefix, separators or leading zeros"
            * self._types_differ
        )


def join(log: Log, window: float | None, as_of: float) -> Join:
    """Create the table `joined`, with each forecast and its outcome as known before `as_of`.

    Its column `outcome_rows` holds the row number of that outcome. Repeats are removed from the
    tables `forecasts` and `outcomes`.
    """
    with log.database.extra_memory_for_join():
        return _join(log, window, as_of)


def _join(log: Log, window: float | None, as_of: float) -> Join:
    database, columns = log.database, log.columns
    _align_ids(database)
    if as_of < math.inf:
        database.hide("forecasts", f"times >= {double(as_of)}")
        if columns.outcome_time:
            database.hide("outcomes", f"outcome_times >= {double(as_of)}")
    keys = "ids"
    _find_repeats(database, "forecasts")
    keeps_all = columns.repeated_forecasts == "all"
    if (
        window
        and not keeps_all
        and _separate_reused_ids(database, window, bool(columns.outcome_time))
    ):
        keys = "ids, reused_at"
    forecast_order = "times" if columns.time else "rows"
    outcome_order = "outcome_times" if columns.outcome_time else "rows"
    same = keys + ", models" * bool(columns.model) + f", {forecast_order}" * keeps_all
    retries, _ = _drop_repeats(database, "forecasts", same, forecast_order, "false")
    _find_repeats(database, "outcomes")
    rule = columns.repeated_outcomes or "first"
    order = {
        "first": outcome_order,
        "last": f"{outcome_order} DESC, rows DESC",
        "max": f"outcomes DESC, {outcome_order}",
    }
    # Under another rule outcomes may differ, but not from one that an earlier update has taken.
    differs = "outcomes <> first(outcomes) OVER same"
    differs += " AND first(rows) OVER same < 0" * (rule != "first")
    repeated, contradicting = _drop_repeats(database, "outcomes", keys, order[rule], differs)
    own = "f.* EXCLUDE (part" + ", reused_at" * (keys != "ids") + ")"
    own += (
        f" REPLACE (concat(f.ids, '@', f.{forecast_order}) AS ids)" * keeps_all
    )  # Live ids cannot repeat.
    theirs = "o.outcomes, o.rows AS outcome_rows" + ", o.outcome_times" * bool(columns.outcome_time)
    both = f"forecasts f LEFT JOIN outcomes o USING ({keys})"
    database.store("joined", f"SELECT {own}, {theirs} FROM {both}")
    count = "count(DISTINCT outcome_rows)" if columns.model or keeps_all else "count(outcome_rows)"
    ((forecasts, matched, newly_matched),) = database.run(f"""
        SELECT count() FILTER (NOT {OLD}), {count} FILTER (NOT {OLD} OR outcome_rows >= 0),
            {count} FILTER (outcome_rows >= 0)
        FROM joined""")
    unmatched = database.value(f"SELECT count() FROM outcomes WHERE NOT {OLD}") - newly_matched
    example = None
    if unmatched:
        example = database.value(f"""
            SELECT coalesce(min(ids)::VARCHAR, '') FROM outcomes o
            WHERE NOT {OLD} AND NOT EXISTS (FROM joined WHERE outcome_rows = o.rows)""")
    types: dict[str, str] = {name: log.id_kinds[name] for name in _TABLES if name in log.id_kinds}
    return Join(forecasts, matched, unmatched, repeated, contradicting, retries, types, example)


def id_kind_of(database: Database, table: str) -> str:
    """Whether a table's ids are stored as integers or as text."""
    ((_, sql_type, *_),) = database.run(f"DESCRIBE SELECT ids FROM {table}")
    return TEXT if sql_type == "VARCHAR" else INTEGERS


def make_ids_text(database: Database, table: str) -> None:
    """Cast a table's ids to text, if they are integers."""
    if id_kind_of(database, table) != TEXT:
        database.store(table, f"SELECT * REPLACE (ids::VARCHAR AS ids) FROM {table}")


def _align_ids(database: Database) -> None:
    if any(id_kind_of(database, table) == TEXT for table in _TABLES):
        for table in _TABLES:
            make_ids_text(database, table)


def _find_repeats(database: Database, table: str) -> None:
    """Create the table `repeats`, of ids that may occur twice, so that later steps skip the rest.

    Sorting hashes, a bounded share at a time, is several times quicker than a group-by.
    """
    n_shares = 1 + database.value(f"SELECT count() FROM {table}") // _HASHES_PER_PASS
    shared = []
    for share in range(n_shares):
        query = f"SELECT hash(ids) FROM {table} WHERE hash(ids) % {n_shares} = {share}"
        runs = (np.asarray(batch[0]) for batch in database.batches(query, width=1))
        hashes = np.concatenate([np.empty(0, np.uint64), *runs])
        hashes.sort()
        shared.append(np.unique(hashes[1:][hashes[1:] == hashes[:-1]]))
    repeats = f"SELECT DISTINCT ids FROM {table} WHERE hash(ids) IN (FROM shared)"
    found = pa.table({"hashes": np.concatenate(shared)})
    database.run(f"CREATE OR REPLACE TABLE repeats AS {repeats}", shared=found)


def _separate_reused_ids(database: Database, window: float, has_outcome_times: bool) -> bool:
    """Find ids that are used again after their window has closed, and return whether any is.

    If so, both tables get a column `reused_at`, the time at which the id's current use began.
    """
    database.run(
        """
        CREATE TABLE reuses AS WITH RECURSIVE
            uses AS (SELECT DISTINCT ids, times FROM forecasts SEMI JOIN repeats USING (ids)),
            hops AS (
                SELECT a.ids, a.times, b.times AS next
                FROM uses a ASOF JOIN uses b ON a.ids = b.ids AND a.times + ? < b.times),
            starts AS (
                SELECT ids, min(next) AS times FROM hops GROUP BY ids
                UNION SELECT ids, next FROM starts JOIN hops USING (ids, times))
        SELECT ids, times AS reused_at FROM starts""",
        window,
    )
    if not database.value("SELECT count() FROM reuses"):
        return False
    if not has_outcome_times:
        one = quoted(database.value("SELECT min(ids) FROM reuses"))
        raise ValueError(
            f"ids such as {one} name several forecasts, so their outcomes need --outcome-time"
        )
    for table, time in (("forecasts", "times"), ("outcomes", "outcome_times")):
        both = f"{table} a ASOF LEFT JOIN reuses b ON a.ids = b.ids AND a.{time} >= b.reused_at"
        database.store(table, f"SELECT a.*, coalesce(reused_at, '-inf') AS reused_at FROM {both}")
    return True


def _drop_repeats(
    database: Database, table: str, keys: str, order: str, differs: str
) -> tuple[int, int]:
    """Keep each key's first row. Returns the counts of dropped rows and of those that `differs`."""
    dropped = f"dropped_{table}"
    database.run(f"""
        CREATE TABLE {dropped} AS
        SELECT rows, {differs} AS differs
        FROM {table} SEMI JOIN repeats USING (ids)
        WINDOW same AS (PARTITION BY {keys} ORDER BY NOT {OLD}, {order}, rows)
        QUALIFY row_number() OVER same > 1""")
    if database.value(f"SELECT count() FROM {dropped}"):
        database.hide(table, f"rows IN (SELECT rows FROM {dropped})")
    counts = f"SELECT count(), count() FILTER (differs) FROM {dropped} WHERE NOT {OLD}"
    return database.run(counts)[0]
