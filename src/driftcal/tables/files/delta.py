"""Delta tables. `deltalake` reads the transaction log, which lists the current files and rows."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from driftcal.core.extras import needs_extra
from driftcal.core.state.remote import Place, Remote, locate
from driftcal.tables.files.file import Entry, File

_READABLE = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"}
_READABLE |= {"vacuumProtocolCheck", "variantType", "variantType-preview", "typeWidening-preview"}


def delta_entries(root: Place) -> list[Entry]:
    """The files of the latest version, by partition and then in the order written."""
    with needs_extra("delta", f"the Delta table {root}"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    try:
        table = DeltaTable(str(root))
        actions = pa.table(table.get_add_actions())
    except DeltaError as error:
        raise ValueError(f"cannot read the Delta table {root}: {error}") from None
    unknown = set(table.protocol().reader_features or ()) - _READABLE
    if table.metadata().configuration.get("delta.columnMapping.mode") == "id":
        unknown.add("column mapping by id")
    if unknown:
        raise ValueError(f"{root} uses {min(unknown)}: read it with deltalake, and pass the frame")
    keys = table.metadata().partition_columns
    fields = [f for f in json.loads(table.schema().to_json())["fields"] if f["name"] not in keys]

    @cache
    def masks() -> dict[str, Any]:
        found = pa.table(table.deletion_vectors())
        return dict(zip(map(unquote, found["filepath"].to_pylist()), found[1], strict=True))

    def mask_of(path: str) -> pa.Array:
        (mask,) = (mask for url, mask in masks().items() if url.endswith(f"/{path.lstrip('/')}"))
        return mask.values

    entries = []
    wanted = {"path", "size_bytes", "modification_time", "partition", "deletion_vector"}
    rows = actions.select([name for name in actions.column_names if name in wanted]).to_pylist()
    for row in sorted(rows, key=_order):
        path, deleted = unquote(row["path"]), row.get("deletion_vector")
        # A shallow clone names its source's files in full.
        place = locate(path.removeprefix("file://")) if ":/" in path else root / path
        whole = place if isinstance(place, Remote) else place.absolute()
        texts = {k: None if v is None else str(v) for k, v in (row.get("partition") or {}).items()}
        mask = deleted and partial(mask_of, path.rpartition("://")[2])
        view = partial(_DataFile, fields, mask)
        entries.append(Entry(place, row["size_bytes"], f"{whole}\0{deleted}", texts, view))
    return entries


def _order(row: dict[str, Any]) -> tuple[Any, ...]:
    partition = [(value is None, value) for value in (row.get("partition") or {}).values()]
    return partition, row["modification_time"], row["path"]


class _DataFile(File):
    """A data file with the table's current column names, and without its deleted rows."""

    def __init__(self, fields: list[Any], mask: Callable[[], pa.Array] | None, file: File) -> None:
        self._fields, self._mask, self._file = fields, mask, file
        self.names = [field["name"] for field in fields]

    def read(self, columns: Sequence[int]) -> Iterator[list[pa.Array]]:
        fields, done = [self._fields[k] for k in columns], 0
        names = [name for name in map(_stored_name, fields) if name in self._file.names]
        for arrays in self._file.read(list(map(self._file.names.index, names)) or [0]):
            stored, n_rows = dict(zip(names, arrays, strict=False)), len(arrays[0])
            arrays = _renamed(stored, fields, n_rows)
            if self._mask:  # The mask may stop at the last deleted row.
                keep = self._mask().slice(done, n_rows)
                keep = pa.concat_arrays([keep, pa.repeat(True, n_rows - len(keep))])
                arrays, done = [array.filter(keep) for array in arrays], done + n_rows
            yield arrays

    def schema(self) -> pa.Schema:
        empty = {field.name: pa.array([], field.type) for field in self._file.schema()}
        arrays = _renamed(empty, self._fields, 0)
        return pa.schema(zip(self.names, (array.type for array in arrays), strict=True))


def _stored_name(field: dict[str, Any]) -> str:
    return str(field["metadata"].get("delta.columnMapping.physicalName", field["name"]))


def _renamed(stored: dict[str, pa.Array], fields: list[Any], n_rows: int) -> list[pa.Array]:
    """A column that was added after the file was written is blank."""
    return [_inside(stored.get(_stored_name(f), pa.nulls(n_rows)), f["type"]) for f in fields]


def _inside(array: pa.Array, kind: Any) -> pa.Array:
    if pa.types.is_struct(array.type) and "fields" in kind:
        stored = {field.name: array.field(field.name) for field in array.type}
        arrays = _renamed(stored, kind["fields"], len(array))
        names = [field["name"] for field in kind["fields"]]
        return pa.StructArray.from_arrays(arrays, names, mask=array.is_null())
    if pa.types.is_list(array.type) and pa.types.is_nested(array.type.value_type):
        values = _inside(array.values, kind["elementType"])
        offsets = pa.array(array.offsets.to_numpy())
        return pa.ListArray.from_arrays(offsets, values, mask=array.is_null())
    return array
