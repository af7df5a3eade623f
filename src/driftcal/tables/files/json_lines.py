"""JSON Lines files: one object a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from driftcal.tables.database import Database, literal, only
from driftcal.tables.files.file import TextFile, compression_of, folded
from driftcal.tables.messages import quoted


class JsonLines(TextFile):
    """A key that a line lacks is a blank cell. Nested values are read as JSON text."""

    def __init__(self, path: Path, name: str, encoding: str, database: Database) -> None:
        super().__init__(path, name, encoding, database)
        self._keys = database.run(f"""
            SELECT keys FROM (SELECT json_keys(json) AS keys, row_number() OVER () AS row
            FROM {self.source}) GROUP BY keys ORDER BY min(row)""")
        self.names = list(dict.fromkeys(key for (keys,) in self._keys for key in keys))
        if not self.names:
            raise ValueError(f"{name} is empty")
        # Spellings of a key that never share a line, such as "y" and then "Y", are one column.
        self._spellings: dict[str, list[str]] = {}
        for key in self.names:
            same = (name for name in self._spellings if self._is_respelling(key, name))
            self._spellings.setdefault(next(same, key), []).append(key)
        self.names = list(self._spellings)
        database.reserve_columns(len(self.names))

    def _is_respelling(self, key: str, name: str) -> bool:
        return folded(key) == folded(name) and not any(
            key in keys and name in keys for (keys,) in self._keys
        )

    def lines(self) -> Iterator[list[str]]:
        """Yield batches of lines, exactly as written."""
        for batch in self._database.batches(f"SELECT json::VARCHAR FROM {self.source}", width=50):
            yield batch[0].to_pylist()

    def _rows(self) -> Iterator[tuple[int, str]]:
        with self._open() as file:
            for number, line in enumerate(file, 1):
                if not (text := line.strip()):
                    continue
                try:
                    record, fault = json.loads(text), "it holds something else"
                    if "\\ud" in text.lower():  # A lone surrogate is valid JSON, but not UTF-8.
                        text = (
                            json.dumps(record, ensure_ascii=False).encode(errors="replace").decode()
                        )
                except (ValueError, RecursionError) as error:
                    record, fault = None, getattr(error, "msg", str(error))
                if not isinstance(record, dict):
                    hint = "; try --encoding utf-16-le" * ("\0" in text[:2])
                    raise ValueError(
                        f"line {number} of {self._name} is {quoted(text)}: each line must be one "
                        f"whole JSON object ({fault}){hint}"
                    )
                yield number, text

    def _write_normalised(self, file: IO[str]) -> None:
        file.writelines(f"{text}\n" for _, text in self._rows())

    def _query(self, path: Path) -> str:
        options = f"{compression_of(path)}, hive_partitioning = false"
        return f"""
            FROM read_ndjson_objects({only(path)}, {options})
            WHERE if(starts_with(json, '{{'), true, error('not an object'))"""

    def _cell(self, column: int, function: str = "json_extract_string") -> str:
        keys = self._spellings[self.names[column]]
        pointers = ("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)
        return f"coalesce({', '.join(f'{function}(json, {literal(p)})' for p in pointers)})"

    def _spelling(self, column: int) -> str:
        text = f"nullif({self._cell(column, 'json_extract')}::VARCHAR, 'null')"
        return rf"regexp_replace({text}, '^-?(\d+[.eE].*|NaN|Infinity)$', '0.5')"  # Any float.
