"""The look-up tables that a forecast joins, and the statements that load them."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from driftcal.export.sql.dialects import Dialect
from driftcal.export.sql.forecast import Forecast, Join

SOURCE = "_driftcal_source"
_ROWS_PER_INSERT = 500  # At the longest values, a statement stays within BigQuery's megabyte.


class SqlTables(NamedTuple):
    """What `to_sql_tables` returns.

    Attributes:
        setup: Statements that make the tables, to run in order. Running them again is harmless.
        query: A SELECT of every column of the source, and `calibrated`.
        tables: The quoted names of the tables, to drop once no query reads them.
    """

    setup: list[str]
    query: str
    tables: list[str]


def path_of(sql: Dialect, name: str, argument: str) -> str:
    """Quote a table's name, in which dots separate it from its schema."""
    if not isinstance(name, str):
        raise TypeError(f"{argument} is {name!r}: it must be a table's name")
    if not all(name.split(".")):
        raise ValueError(f"{argument} is {name!r}: no part of a name can be empty")
    return ".".join(map(sql.quoted, name.split(".")))


def tables_for(sql: Dialect, forecast: Forecast, source: str, prefix: str) -> SqlTables:
    """Joins with the same columns share a table, in which `part` tells them apart."""
    lines = [
        f"SELECT {SOURCE}.*, {forecast.expression} AS calibrated",
        f"FROM {path_of(sql, source, 'source')} AS {SOURCE}",
    ]
    path_of(sql, prefix, "prefix")
    setup, tables = [], []
    for columns in dict.fromkeys(tuple(join.columns) for join in forecast.joins):
        joins = [join for join in forecast.joins if tuple(join.columns) == columns]
        rows = [row for part, join in enumerate(joins) for row in _rows_of(sql, join, part)]
        # The name is a hash of the content, so another map's query cannot read this table.
        digest = hashlib.sha256(repr(rows).encode()).hexdigest()
        name, draft = f"{prefix}_{digest[:12]}", f"{prefix}_new{digest[:9]}"
        if (excess := len(name.rpartition(".")[2].encode()) - sql.longest_name) > 0:
            raise ValueError(
                f"prefix is {prefix!r}: the engine cuts names at {sql.longest_name} bytes, "
                f"so shorten it by {excess}"
            )
        tables.append(table := path_of(sql, name, "prefix"))
        setup += _loading(sql, table, path_of(sql, draft, "prefix"), columns, rows)
        lines += [
            f"LEFT JOIN {table} AS {alias} ON {alias}.part = {part} AND {alias}.entry = {key}"
            for part, (alias, key, *_) in enumerate(joins)
        ]
    return SqlTables(setup, "\n".join(lines), tables)


def _rows_of(sql: Dialect, join: Join, part: int) -> list[str]:
    return [
        f"({part}, {sql.text(key)}, {', '.join(map(sql.number, numbers))})"
        for key, *numbers in zip(join.keys, *join.columns.values(), strict=True)
    ]


def _loading(
    sql: Dialect, table: str, draft: str, columns: Sequence[str], rows: list[str]
) -> list[str]:
    """Statements that create a table atomically, even in an engine without transactions."""
    numbers = ", ".join(f"{sql.quoted(name)} {sql.double}" for name in columns)
    batches = (
        rows[first : first + _ROWS_PER_INSERT] for first in range(0, len(rows), _ROWS_PER_INSERT)
    )
    return [
        f"DROP TABLE IF EXISTS {draft}",
        f"CREATE TABLE {draft} (part {sql.integer}, entry {sql.string}, {numbers})",
        *(f"INSERT INTO {draft} VALUES {', '.join(batch)}" for batch in batches),
        f"CREATE TABLE IF NOT EXISTS {table} AS SELECT * FROM {draft}",
        f"DROP TABLE {draft}",
        *(statement.format(table) for statement in sql.after_loading),
    ]
