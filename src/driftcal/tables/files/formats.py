"""Which files a path stands for, and which format a file's name does."""

import glob
import gzip
import re
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

Format = Literal["csv", "tsv", "jsonl", "parquet"]

_TEXT: dict[str, Format] = {
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
}
_ENDINGS = _TEXT | {f"{ending}.gz": name for ending, name in _TEXT.items()}
_ENDINGS |= {".parquet": "parquet", ".pq": "parquet"}
_NOT_DATA = (".crc", ".md", ".tmp", "_$folder$")
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")
_LONGEST_BLANK = 200  # Bytes. A gzip header may hold a name.
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def format_of(path: Path) -> Format:
    """The format that a file's name ends with."""
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    raise ValueError(
        f"the format of {path} is unknown: its name must end in .csv, .tsv, .jsonl or .parquet"
    )


def files_of(path: Path) -> list[Path]:
    """A file; or the data files in a folder, or under a pattern, in the order of their names."""
    if path.is_file():
        return [path]
    if not path.exists() and re.match(r"\w{2,}:/", path.as_posix()):
        raise ValueError(f"{path} looks like a URL: mount it, or copy the files to this machine")
    is_pattern = not path.exists() and glob.escape(str(path)) != str(path)
    if not is_pattern:
        path.stat()  # A missing file is reported as that, whatever its name.
        if not path.is_dir():
            raise ValueError(f"{path} must be an ordinary file or a folder, not a pipe")
    root = next(p for p in (path, *path.parents) if p.is_dir())
    if any(any(root.glob(pattern)) for pattern in _TABLE_LOGS):
        raise ValueError(
            f"{root} is a Delta, Hudi or Iceberg table, whose files include deleted rows: "
            "export it as plain Parquet"
        )
    found: set[Path] = set()
    for match in map(Path, glob.glob(str(path), recursive=True)) if is_pattern else [path]:  # noqa: PTH207
        inside = glob.glob("**", root_dir=match, recursive=True)  # noqa: PTH207
        found.update([match], (match / name for name in inside))
    files = sorted(each for each in found if _may_be_data(each, root))
    known = [each for each in files if each.name.lower().endswith(tuple(_ENDINGS))]
    if strange := sorted(set(files) - set(known)):
        warnings.warn(
            f"files of an unknown format are left out: {len(strange):,}, such as {strange[0]}",
            stacklevel=1,
        )
    if is_pattern and not found:
        raise ValueError(f"no file matches {path}")
    return known


def _may_be_data(path: Path, root: Path) -> bool:
    """Spark and Hive keep their notes and unfinished work under names that start with _."""
    is_hidden = any(p.startswith("_") and "=" not in p for p in path.relative_to(root).parts)
    is_note = is_hidden or path.name.endswith(_NOT_DATA)
    return not is_note and path.is_file() and not _is_blank(path)


def _is_blank(path: Path) -> bool:
    """As a job leaves a file on a night with no rows, compressed or not."""
    if path.stat().st_size > _LONGEST_BLANK:
        return False
    content = path.read_bytes()
    with suppress(EOFError, OSError, zlib.error):
        content = gzip.decompress(content)
    return not content.strip()


def partitions_of(path: Path) -> dict[str, str | None]:
    """The columns that Hive keeps in folders' names.

    >>> partitions_of(Path("orders/day=2025-03-01/at=10%3A00/part-0.parquet"))
    {'day': '2025-03-01', 'at': '10:00'}
    """
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part[1:])
    return {unquote(key): None if text == _NO_PARTITION else unquote(text) for key, text in pairs}
