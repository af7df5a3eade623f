"""The stored format: the tables, which both databases share, and their rows."""

from typing import Literal, NamedTuple

FORMAT = 3
"""Covers the tables and the bodies of logged calls. Snapshots and maps carry their own numbers."""

TABLES = {
    # `snapshot` is the number of the last call that the snapshot holds. `holder` is the server that
    # learns the stream, and `fence` is new at each change of holder. The rest is the last outage.
    "streams": """
        name TEXT PRIMARY KEY, snapshot BIGINT NOT NULL,
        holder BIGINT NOT NULL, fence BIGINT NOT NULL,
        began FLOAT NOT NULL, ended FLOAT NOT NULL, catch_up FLOAT NOT NULL
    """,
    # A snapshot is a state file, cut up. It counts once `streams` names it.
    "pieces": """
        stream TEXT, snapshot BIGINT, start BIGINT, content {bytes} NOT NULL,
        PRIMARY KEY (stream, snapshot, start)
    """,
    "calls": """
        stream TEXT, number BIGINT, verb TEXT NOT NULL, time FLOAT NOT NULL,
        body {bytes} NOT NULL, forecasts {bytes} NOT NULL,
        PRIMARY KEY (stream, number)
    """,
    # `content` is the map's JSON, compressed by zlib.
    "maps": """
        stream TEXT, id BIGINT, made FLOAT NOT NULL, digest TEXT NOT NULL, content {bytes} NOT NULL,
        PRIMARY KEY (stream, id)
    """,
    # A map is in force from the start of its term until the start of the next.
    "terms": """
        stream TEXT, number BIGINT, since FLOAT NOT NULL, map BIGINT NOT NULL,
        pinned BOOLEAN NOT NULL,
        PRIMARY KEY (stream, number)
    """,
    # The names that have been used before, and the digest of the map that had the id 1.
    "deleted": "stream TEXT PRIMARY KEY, first_map TEXT",
    # The streams that were moved here, and the digest of each original when it was copied.
    "arrivals": "stream TEXT PRIMARY KEY, original TEXT NOT NULL",
    "probe": "padding {bytes}",
}

Action = Literal["exclude", "withdraw", "configure", "erase", "select", "pin", "unpin"]
"""Calls whose body is a JSON object of their arguments."""

Verb = Literal["forecasts", "served", "decisions", "outcomes", "advance", "skip"] | Action


class Lease(NamedTuple):
    """The right to write to one stream. It is void once the stream has another fence."""

    name: str
    fence: int


class Call(NamedTuple):
    """One call to a stream's calibrator, with all that is needed to make it again."""

    number: int
    verb: Verb
    time: float
    body: bytes
    forecasts: bytes  # As acknowledged, in little-endian doubles.


class Term(NamedTuple):
    """A map coming into force."""

    number: int
    since: float
    map: int
    pinned: bool
    digest: str


def creation(table: str, bytes_type: str) -> str:
    """The statement that creates a table."""
    return f"CREATE TABLE {table} ({TABLES[table].format(bytes=bytes_type)})"


def require_readable(version: int, place: str) -> None:
    """Refuse a store that a later release wrote."""
    if version > FORMAT:
        raise ValueError(
            f"{place} has format {version}, which is newer than this release reads "
            f"({FORMAT}): upgrade driftcal"
        )
