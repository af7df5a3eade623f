"""The stored format: the tables, which both databases share, and their rows."""

from typing import Any, Literal, NamedTuple

FORMAT = 3
"""Covers the tables and the bodies of logged calls. Snapshots and maps carry their own numbers."""

TABLES = {
    # `snapshot` is the number of the last call in the snapshot. `holder` is the server that
    # has the lease, and `fence` is its fencing token. The other columns are the latest outage.
    "streams": """
        name TEXT PRIMARY KEY, snapshot BIGINT NOT NULL,
        holder BIGINT NOT NULL, fence BIGINT NOT NULL,
        began FLOAT NOT NULL, ended FLOAT NOT NULL, catch_up FLOAT NOT NULL
    """,
    # The chunks of snapshots. A snapshot is incomplete until `streams` refers to it.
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
    # Activations: each row's map is in force from `since` until the next row's.
    "terms": """
        stream TEXT, number BIGINT, since FLOAT NOT NULL, map BIGINT NOT NULL,
        pinned BOOLEAN NOT NULL,
        PRIMARY KEY (stream, number)
    """,
    # The names of deleted streams, and the digest of each one's map 1.
    "deleted": "stream TEXT PRIMARY KEY, first_map TEXT",
    # The streams that were moved here, and the digest of each original when it was copied.
    "arrivals": "stream TEXT PRIMARY KEY, original TEXT NOT NULL",
    # Written to test for free space after a failed commit.
    "probe": "padding {bytes}",
}

Action = Literal["exclude", "withdraw", "configure", "erase", "select", "pin", "unpin"]
"""Calls whose body is a JSON object of their arguments."""

Verb = Literal["forecasts", "served", "decisions", "outcomes", "advance", "skip"] | Action


class Lease(NamedTuple):
    """The right to write to one stream. `fence` is a fencing token, replaced at each takeover."""

    name: str
    fence: int


class Call(NamedTuple):
    """An entry in a stream's write-ahead log: one call to its calibrator, ready to replay."""

    number: int
    verb: Verb
    time: float
    body: bytes
    forecasts: bytes  # As acknowledged, in little-endian doubles.


class Activation(NamedTuple):
    """A map coming into force, as recorded in the table `terms`."""

    number: int
    since: float
    map: int
    pinned: bool
    digest: str

    def to_dict(self) -> Any:
        """The `in_force` field of a response."""
        return {"map": self.map, "since": self.since, "pinned": self.pinned}


def create_table(table: str, bytes_type: str) -> str:
    """The statement that creates a table."""
    return f"CREATE TABLE {table} ({TABLES[table].format(bytes=bytes_type)})"


def require_readable(version: int, location: str) -> None:
    """Reject a store that was written by a later release."""
    if version > FORMAT:
        raise ValueError(
            f"{location} has format {version}, which is newer than this release reads "
            f"({FORMAT}): upgrade driftcal"
        )
