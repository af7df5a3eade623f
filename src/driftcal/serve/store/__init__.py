"""Persistent storage of streams: a SQLite file in a folder, or a PostgreSQL database."""

import os
import re
from pathlib import Path

from driftcal.serve.store.base import Store
from driftcal.serve.store.sqlite import FILE_NAME, SqliteStore

# Other ways to write a database's address. Any may hold a password, so none is ever quoted.
_NOT_A_FOLDER = re.compile(
    r"""
    :// | ^\W*postgres(ql)?:                                                  # A mistyped URL.
    | ^(?![a-z]:[\\/]) [^\\/]* : .* @                                         # user:password@host
    | (^|[\s;'"]) (host|hostaddr|port|dbname|user|service|server|pwd) \s* =   # Keywords.
    | password \s* =
    """,
    re.IGNORECASE | re.VERBOSE,
)


def open_store(address: str | os.PathLike[str], must_exist: bool = False) -> Store:
    """Open the store at a `postgresql://` URL or in a folder, creating it if it is new."""
    address = os.fspath(address)
    if not _NOT_A_FOLDER.search(address):
        if must_exist and not Path(address, FILE_NAME).exists():
            raise ValueError(f"{address} is not a store: it has no {FILE_NAME}")
        return SqliteStore(Path(address))
    if not address.startswith(("postgresql://", "postgres://")):
        scheme = re.match(r"[\w+]+://", address)
        raise ValueError(
            "a store is a folder or a URL like postgresql://USER@HOST/DATABASE, not "
            + (f"a {scheme[0]} URL" if scheme else "a connection string of another form")
        )
    try:
        from driftcal.serve.store.postgres import PostgresStore
    except ImportError as error:
        raise ImportError(
            f"PostgreSQL needs the extra driftcal[postgres] ({error}): "
            'in a checkout of driftcal, run pip install ".[serve,postgres]"'
        ) from error
    return PostgresStore(address)
