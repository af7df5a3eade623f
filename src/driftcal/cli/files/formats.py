"""Which format a file's name stands for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from driftcal.cli.files.delimited import Delimited
from driftcal.cli.files.json_lines import JsonLines
from driftcal.cli.files.parquet import Parquet
from driftcal.cli.files.table import Table

Format = Literal["csv", "tsv", "jsonl", "parquet"]

SEPARATORS = {"csv": ",", "tsv": "\t"}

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


def format_of(path: Path) -> Format:
    """The format that a file's name ends with."""
    for ending, name in _ENDINGS.items():
        if path.name.lower().endswith(ending):
            return name
    raise ValueError(
        f"the format of {path} is unknown: its name must end in .csv, .tsv, .jsonl or .parquet"
    )


def open_table(path: Path, encoding: str, wanted: Sequence[str]) -> Table:
    """Read a file's header, given the names that it should hold."""
    path.stat()  # A missing file is reported as that, whatever its name.
    if not path.is_file():
        raise ValueError(f"{path} must be one ordinary file, not a folder or a pipe")
    kind = format_of(path)
    if kind == "parquet":
        return Parquet(path)
    return (JsonLines if kind == "jsonl" else Delimited)(path, encoding, wanted)
