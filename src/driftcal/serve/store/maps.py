"""The stored maps of a stream, and the history of which was in force."""

import hashlib
import math
import zlib
from collections.abc import Callable

from driftcal.serve.limits import MAX_MAP_ID
from driftcal.serve.store.base import Store
from driftcal.serve.store.schema import Activation, Lease

_ACTIVATIONS = (
    "SELECT number, since, map, pinned, digest FROM terms "
    "JOIN maps ON maps.stream = terms.stream AND id = map WHERE terms.stream = :name"
)
_EXISTS = "EXISTS (SELECT 1 FROM streams WHERE name = :name)"  # Maps remain until the purge.


def digest_of(content: bytes) -> str:
    """A hash of a map's JSON."""
    return hashlib.sha256(content).hexdigest()[:32]


class MapArchive:
    """The numbered maps of one stream. Ids are never reused, and only an erasure changes a map.

    Attributes:
        last_published: The id of the last map added through this object, or 0 for a new stream.
    """

    def __init__(self, store: Store, name: str, is_new: bool = False) -> None:
        self._store, self._name = store, name
        self.last_published = 0 if is_new else None

    def content(self, map_id: int) -> bytes | None:
        """A map's JSON, if it is still kept."""
        query = f"SELECT content FROM maps WHERE stream = :name AND id = :id AND {_EXISTS}"
        rows = self._store.run(query, name=self._name, id=map_id)
        return zlib.decompress(rows[0][0]) if rows else None

    def activation_at(self, time: float = math.inf) -> Activation | None:
        """The activation that was in force at a time, by default the latest."""
        query = f"{_ACTIVATIONS} AND {_EXISTS} AND since <= :time ORDER BY number DESC LIMIT 1"
        rows = self._store.run(query, name=self._name, time=time)
        return _as_activation(*rows[0]) if rows else None

    def listing(self, limit: int, before: int = MAX_MAP_ID) -> list[tuple[int, float, str]]:
        """The id, creation time and digest of each map, newest first."""
        return self._store.run(
            "SELECT id, made, digest FROM maps WHERE stream = :name AND id < :before "
            "ORDER BY id DESC LIMIT :limit",
            name=self._name,
            before=before,
            limit=limit,
        )

    def latest(self) -> tuple[int, float, str]:
        """The newest map as in `listing`, or one with the id 0."""
        return next(iter(self.listing(1)), (0, 0.0, ""))

    def count(self) -> int:
        """How many maps are kept."""
        query = "SELECT count(*) FROM maps WHERE stream = :name"
        return int(self._store.run(query, name=self._name)[0][0])

    def publish(self, lease: Lease, content: bytes, now: float) -> int:
        """Add a map unless it equals the latest, activate it unless pinned, and return its id."""
        digest, compressed = digest_of(content), zlib.compress(content, 1)
        with self._store.fenced(lease):
            latest, _, latest_digest = self.latest()
            if digest == latest_digest:
                return latest
            map_id = self._next_id(latest, digest, now)
            self._store.insert("maps", self._name, map_id, now, digest, compressed)
            activation = self.activation_at()
            if not (activation and activation.pinned):
                self._activate(map_id, False, now)
        self.last_published = map_id
        return map_id

    def _next_id(self, latest: int, digest: str, now: float) -> int:
        """The latest id plus one, if that is certainly unused, or else the time in milliseconds.

        A restored backup or a promoted replica may lack ids that clients have logged, and cannot
        detect that. Maps are published at most once a second, so the clock is past all such ids.
        """
        query = "SELECT first_map FROM deleted WHERE stream = :name"
        predecessor = self._store.run(query, name=self._name) if latest <= 1 else []
        is_same_start = latest == 0 and predecessor == [(digest,)]
        if latest == self.last_published and (is_same_start or not predecessor):
            return latest + 1
        return max(latest + 1, int(1000 * now))

    def pin(self, lease: Lease, map_id: int | None, now: float) -> bool:
        """Keep a map in force, or with None follow the latest. False if there is no such map."""
        with self._store.fenced(lease):
            if map_id is not None and self.content(map_id) is None:
                return False
            self._activate(map_id or self.latest()[0], map_id is not None, now)
            return True

    def _activate(self, map_id: int, pinned: bool, now: float) -> None:
        last = self.activation_at() or Activation(0, now, 0, False, "")
        if (last.map, last.pinned) != (map_id, pinned):
            since = max(now, last.since)  # The last holder's clock may have been ahead.
            self._store.insert("terms", self._name, last.number + 1, since, map_id, pinned)

    def rewrite(self, lease: Lease, revised: Callable[[bytes], bytes]) -> None:
        """Apply a function to the JSON of every stored map."""
        update = (
            "UPDATE maps SET digest = :digest, content = :content WHERE stream = :name AND id = :id"
        )
        for map_id, _, old_digest, compressed in self._store.rows("maps", self._name):
            content = revised(zlib.decompress(compressed))
            if (digest := digest_of(content)) != old_digest:
                row = {"id": map_id, "digest": digest, "content": zlib.compress(content, 1)}
                with self._store.fenced(lease):
                    self._store.run(update, name=self._name, **row)

    def prune(self, time: float) -> None:
        """Delete the maps that were neither made nor in force since a time, except the latest."""
        if oldest := self.activation_at(time):
            store, name = self._store, self._name
            store.delete_in_batches("terms", "number < :oldest", name=name, oldest=oldest.number)
            unused = "id NOT IN (SELECT map FROM terms WHERE stream = :name)"
            condition = f"made < :time AND id < :latest AND {unused}"
            store.delete_in_batches(
                "maps", condition, name=name, time=time, latest=self.latest()[0]
            )


def _as_activation(number: int, since: float, map_id: int, pinned: int, digest: str) -> Activation:
    return Activation(number, since, map_id, bool(pinned), digest)  # SQLite has no booleans.
