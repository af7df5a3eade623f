"""Real engines behind one call: `run(expression, values, type, name)` gives a result a value."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa


def through(connection, placeholder="?"):
    def run(expression, values, column_type="DOUBLE PRECISION", name="p"):
        quoted = name.replace('"', '""')
        connection.execute("DROP TABLE IF EXISTS log")
        connection.execute(f'CREATE TABLE log (position INTEGER, "{quoted}" {column_type})')
        rows = ", ".join(f"({position}, {placeholder})" for position in range(len(values)))
        connection.execute(f"INSERT INTO log VALUES {rows}", list(values))
        results = connection.execute(f"SELECT {expression} FROM log ORDER BY position")
        return [value for (value,) in results.fetchall()]

    return run


@contextmanager
def run_duckdb():
    with duckdb.connect() as connection:
        yield through(connection)


@contextmanager
def run_sqlite():
    with closing(sqlite3.connect(":memory:")) as connection:
        yield through(connection)


@contextmanager
def run_postgres():
    """A new server that listens only on a socket in its own folder."""
    import psycopg

    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    program = debian[-1] if debian else "pg_ctl"
    user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            command = [program, "--silent", "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder)

        pg_ctl("initdb", "-o", "--no-sync --auth=trust --username=test --encoding=UTF8 --no-locale")
        pg_ctl("start", "-l", f"{folder}/log", "-o", f"-c listen_addresses='' -k {folder}")
        try:
            with psycopg.connect(
                host=folder, user="test", dbname="postgres", autocommit=True
            ) as db:
                yield through(db, "%s")
        finally:
            pg_ctl("stop", "-m", "immediate")


def through_spark(session):
    def run(expression, values, column_type="DOUBLE", name="p"):
        quoted = name.replace("`", "``")
        texts = pa.array([None if value is None else str(value) for value in values], pa.string())
        table = session.createDataFrame(pa.table({"position": range(len(values)), "text": texts}))
        # The shuffle stops Spark from working the expression out on the driver, uncompiled.
        typed = table.selectExpr("position", f"CAST(text AS {column_type}) AS `{quoted}`")
        typed.repartition(1).createOrReplaceTempView("log")
        rows = session.sql(f"SELECT position, {expression} FROM log").collect()
        return [value for _, value in sorted(rows)]

    return run
