"""Listing the data files that a path, URL or glob pattern refers to."""

import glob
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from driftcal.core.state.remote import Place, Remote
from driftcal.tables.files.delta import delta_entries
from driftcal.tables.files.file import Entry
from driftcal.tables.files.formats import ENDINGS, format_of, partitions_of
from driftcal.tables.messages import warn

_NOT_DATA = (".crc", ".md", ".tmp", "_$folder$")
_DELTA = "a Delta table"
# For each table format with a transaction log: the log's folder, and a pattern for its files.
_TRANSACTION_LOGS = {
    _DELTA: ("_delta_log", "*"),
    "a Hudi table": (".hoodie", "*"),
    "an Iceberg table": ("metadata", "[v0-9]*.metadata.json*"),
    "a Paimon table": ("snapshot", "snapshot-[0-9]*"),
    "the output of a Spark stream": ("_spark_metadata", "*"),
}


def entries_of(place: Place) -> list[Entry]:
    """A single file, a Delta table's current files, or a folder's or pattern's files by name."""
    if single := _single_file(place):
        if format_of(place) == "parquet":
            _refuse_managed_tables(place, place.resolve().parents)
        return [single]
    is_local = isinstance(place, Path) and place.exists()
    root = place if is_local else next(p for p in (place, *place.parents) if not _is_pattern(p))
    if root == place and _has_log(place, *_TRANSACTION_LOGS[_DELTA]):
        return delta_entries(place)
    _refuse_managed_tables(place, [root.resolve(), *root.resolve().parents])
    if isinstance(root, Remote):
        listed = [Entry(p, n, f"{p}\0{tag}", partitions_of(p.key)) for p, n, tag in root.objects()]
        found = [each for each in listed if _matches(_key(each.place).parts, _key(place).parts)]
    else:
        found = _files(Path(str(place)), root != place)
    if not found and not is_local:
        raise ValueError(f"no file matches {place}")
    depth = len(_key(root).parts)
    files = [each for each in found if _may_be_data(_key(each.place).parts[depth:])]
    files.sort(key=lambda each: _key(each.place))
    holders = {holder.resolve() for holder in {each.place.parents[0] for each in files}}
    folders = {folder for holder in holders for folder in (holder, *holder.parents)}
    if isinstance(root, Remote):  # Request only folders that the listing shows have a log.
        names = {name for name, _ in _TRANSACTION_LOGS.values()}
        folders &= {p.parents[0] for each in listed for p in each.place.parents if p.name in names}
    _refuse_managed_tables(place, sorted(folders, key=str))
    known = [each for each in files if each.place.name.lower().endswith(ENDINGS)]
    if unknown := {each.place for each in files if each.size} - {each.place for each in known}:
        count, first = len(unknown), min(map(str, unknown))
        warn(f"files of an unknown format are left out: {count:,}, such as {first}")
    return known


def _single_file(place: Place) -> Entry | None:
    if isinstance(place, Remote):
        head = None if _is_pattern(place) else place.head()
        return Entry(place, head["size"], f"{place}\0{head['e_tag']}", {}) if head else None
    if place.is_file():
        return _entry_of(place)._replace(partitions={})
    if place.exists() or not _is_pattern(place):
        place.stat()  # A missing file is reported as that, whatever its name.
        if not place.is_dir():
            raise ValueError(f"{place} must be an ordinary file or a folder, not a pipe")
    return None


def _entry_of(path: Path) -> Entry:
    status = path.stat()
    version = f"{path.absolute()}\0{status.st_size}\0{status.st_mtime_ns}"
    return Entry(path, status.st_size, version, partitions_of(path))


def _files(pattern: Path, is_pattern: bool) -> list[Entry]:
    found: set[Path] = set()
    matches = glob.glob(str(pattern), recursive=True) if is_pattern else [str(pattern)]  # noqa: PTH207
    for match in map(Path, matches):
        inside = glob.glob("**", root_dir=match, recursive=True)  # noqa: PTH207
        found.update([match], (match / name for name in inside))
    return [_entry_of(path) for path in found if path.is_file()]


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a pattern matches a key, or a folder that holds it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _key(place: Place) -> PurePath:
    return place.key if isinstance(place, Remote) else place


def _is_pattern(place: Place) -> bool:
    return glob.escape(str(place)) != str(place)


def _may_be_data(names: Sequence[str]) -> bool:
    """Spark and Hive keep metadata and unfinished files under names that start with _ or a dot."""
    is_hidden = any(n.startswith(".") or (n.startswith("_") and "=" not in n) for n in names)
    return not is_hidden and not "".join(names).endswith(_NOT_DATA)


def _has_log(folder: Place, name: str, pattern: str) -> bool:
    with suppress(PermissionError):  # Folders above a job's own prefix may be unreadable.
        if isinstance(log := folder / name, Path):
            return log.is_dir() and (pattern == "*" or any(log.glob(pattern)))
        return any(fnmatchcase(each.name, pattern) for each, *_ in log.objects())
    return False


def _refuse_managed_tables(place: Place, folders: Iterable[Place]) -> None:
    """Refuse files that belong to a table with a transaction log, unless read through that log."""
    for folder in folders:
        for kind in (kind for kind, log in _TRANSACTION_LOGS.items() if _has_log(folder, *log)):
            advice = "read it with its own engine, and pass the frame or save it as plain Parquet"
            raise ValueError(
                f"{place} has files of {folder}, {kind}, and they may hold deleted or uncommitted "
                f"rows: {f'name {folder} itself' if kind == _DELTA else advice}"
            )
