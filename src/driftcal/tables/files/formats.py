"""A file's format, compression and partition values, as given by its path."""

from pathlib import PurePath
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
ENDINGS = tuple(_ENDINGS)
_WORKBOOKS = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def format_of(path: object) -> Format:
    """The format that a file's extension indicates."""
    for ending, name in _ENDINGS.items():
        if str(path).lower().endswith(ending):
            return name
    if str(path).lower().endswith(_WORKBOOKS):
        raise ValueError(f"{path} is a workbook: save its sheet as .csv, or use .parquet")
    raise ValueError(
        f"the format of {path} is unknown: its name must end in .csv, .tsv, .jsonl or .parquet"
    )


def is_gzipped(path: object) -> bool:
    """Whether a text file's name says that it is compressed."""
    return str(path).lower().endswith(".gz")


def partitions_of(path: PurePath) -> dict[str, str | None]:
    """The values of Hive-style partition columns in the names of a file's folders.

    >>> partitions_of(PurePath("orders/day=2025-03-01/at=10%3A00/part-0.parquet"))
    {'day': '2025-03-01', 'at': '10:00'}
    """
    pairs = (part.split("=", 1) for part in path.parent.parts if "=" in part[1:])
    return {unquote(key): None if text == _NO_PARTITION else unquote(text) for key, text in pairs}
