"""A map as one SQL expression and as tables to join, on DuckDB and PostgreSQL."""

from collections.abc import Iterator

import duckdb
import numpy as np
import psycopg

from benchmarks.harness import Result, costs, duration, race
from driftcal.core import grid
from driftcal.core.maps import shapes
from driftcal.core.maps.context_map import ContextMap, Term, VersionMap
from driftcal.integrations.sql import to_sql, to_sql_tables
from tests.postgres import running_postgres

ROWS = 200_000
SHOPS = 5000
CURVE = shapes.GridMap(grid.EDGES, grid.EDGES**1.2)
LOG = """
    CREATE TABLE log AS SELECT 1 / (1 + exp(8 - 12 * random())) AS p, 'v' || i % 3 AS model,
    'c' || i % 50 AS country, 's' || i * 7 % {shops} AS shop, 100 * random() AS amount
    FROM generate_series(1, {rows}) AS rows(i)
"""
# Whether a query's cost sets off the JIT compiler depends on the size of the table. Here it does.
FULL_JIT = "SET jit_above_cost = 0; SET jit_inline_above_cost = 0; SET jit_optimize_above_cost = 0"


def with_context() -> ContextMap:
    """Three versions, three columns and their pairs."""
    rng = np.random.default_rng(0)
    values = {
        "model": ["v0", "v1", "v2"],
        "country": [f"c{n}" for n in range(50)],
        "shop": [f"s{n}" for n in range(SHOPS)],
        "amount": list(range(12)),
    }
    terms = []
    for group in ("country", "shop", "amount", "country model", "country amount", "amount model"):
        names = group.split()
        grids = np.meshgrid(*(values[name] for name in names))
        keys, size = [each.ravel().tolist() for each in grids], grids[0].size
        edges = [np.linspace(5, 95, 10).tolist() if name == "amount" else None for name in names]
        slopes = rng.normal(0, 0.05, size) * (len(names) == 1)
        terms.append(Term(names, edges, keys, rng.normal(0, 0.2, (size, 1)), slopes))
    versions = {name: VersionMap(n, [0.1 * n], 1.0) for n, name in enumerate(values["model"])}
    kinds = {"country": "category", "shop": "category", "amount": "number"}
    return ContextMap([CURVE] * 3, versions, kinds, terms, -2.0)


def run() -> Iterator[Result]:
    with duckdb.connect(config={"threads": 1}) as db:
        db.execute(LOG.format(rows=ROWS, shops=SHOPS))
        yield from both_forms(db, "duckdb")
    with (
        running_postgres("-c fsync=off -c max_parallel_workers_per_gather=0") as server,
        psycopg.connect(server.new_database(), autocommit=True, prepare_threshold=None) as db,
    ):
        db.execute(LOG.format(rows=ROWS, shops=SHOPS))
        db.execute("ANALYZE log")
        query = f"SELECT sum({to_sql(CURVE, 'p', 'postgres')}) FROM log"
        compiled, plain = race(
            lambda: db.execute(f"SET jit = on; {FULL_JIT}; {query}"),
            lambda: db.execute(f"SET jit = off; {query}"),
            rounds=3,
        )
        yield costs(f"postgres, plain map, {ROWS:,} rows, JIT forced", compiled, plain, "no JIT", 2)
        db.execute("RESET ALL")
        yield from both_forms(db, "postgres")


def both_forms(db, dialect: str) -> Iterator[Result]:
    for name, frozen in {"plain map": CURVE, f"map of {SHOPS:,} shops": with_context()}.items():
        expression = to_sql(frozen, "p", dialect)
        setup, query, _ = to_sql_tables(frozen, "p", dialect, source="log")
        for statement in setup:
            db.execute(statement)
        queries = [
            f"SELECT sum({expression}) FROM log",
            f"SELECT sum(calibrated) FROM ({query}) AS forecasts",
        ]
        inline, joined = race(*(lambda q=q: db.execute(q).fetchall() for q in queries), rounds=2)
        detail = (
            f"{duration(joined)} and {len(query) / 1e3:.0f} kB of query, "
            f"against {duration(inline)} and {len(expression) / 1e3:.0f} kB"
        )
        work = f"{dialect}, {name}, {ROWS:,} rows, by tables"
        yield Result(work, joined / inline, "× the time of one expression", detail=detail)
