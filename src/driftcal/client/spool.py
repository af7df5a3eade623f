"""A stream's unsent batches and latest map, as files in a folder that processes may share.

A batch is the file `SENDER.SEQUENCE.KIND.COUNT.batch`, which holds its request's body. A server
applies each of a sender's sequence numbers once, so any process may send any batch, provided that
it sends them in order. The folder therefore needs no lock.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from driftcal.core.state.atomic import replacing

_BATCH = re.compile(r"([0-9a-f-]+)\.(\d+)\.([a-z]+)\.(\d+)\.batch")
_MAP = "map.json"


class Batch(NamedTuple):
    """The events of one request. If `body` is None, it is in the spool."""

    sender: str
    sequence: int
    kind: str
    size: int
    body: bytes | None = None


class Spool:
    """One stream's folder. Each file is written atomically."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._is_map_stale = folder, False

    def write(self, batch: Batch, body: bytes) -> None:
        """Save a batch."""
        with replacing(self._path(batch)) as draft:
            draft.write_bytes(body)

    def read(self, batch: Batch) -> bytes | None:
        """A batch's body, or None if another process has delivered it."""
        try:
            return self._path(batch).read_bytes()
        except FileNotFoundError:
            return None

    def remove(self, batch: Batch) -> None:
        """Delete a batch."""
        self._path(batch).unlink(missing_ok=True)

    def backlog(self) -> list[Batch]:
        """The batches here, oldest sender first."""
        # A listing may miss a file that is made during it, yet show the next. A second cannot.
        last = {batch.sender: batch.sequence for batch in self._listing()}
        return [batch for batch in self._listing() if batch.sequence <= last.get(batch.sender, -1)]

    def write_map(self, map_id: int, text: str) -> None:
        """Save the map that a server has just sent."""
        self._is_map_stale = True
        with replacing(self._folder / _MAP) as draft:
            draft.write_text(json.dumps({"id": map_id, "map": text}))
        self._is_map_stale = False

    def confirm_map(self) -> None:
        """Record that the saved map is still in force, unless saving a newer one failed."""
        if not self._is_map_stale:
            (self._folder / _MAP).touch()

    def read_map(self) -> tuple[int, str, float] | None:
        """The last map's id and JSON, and when it was last confirmed."""
        if not (path := self._folder / _MAP).exists() or not path.stat().st_size:
            return None
        saved = json.loads(path.read_text())
        return saved["id"], saved["map"], path.stat().st_mtime

    def _listing(self) -> list[Batch]:
        names = filter(None, (_BATCH.fullmatch(path.name) for path in self._folder.iterdir()))
        return sorted(Batch(name[1], int(name[2]), name[3], int(name[4])) for name in names)

    def _path(self, batch: Batch) -> Path:
        return self._folder / f"{batch.sender}.{batch.sequence}.{batch.kind}.{batch.size}.batch"
