"""Reading nested fields that a dotted name such as `output.score` refers to."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from driftcal.tables.database import Database
from driftcal.tables.files.file import matches
from driftcal.tables.values.cells import Cells, as_mask, plain


def field_of(cells: Cells, path: Sequence[str], database: Database) -> tuple[Cells, bool]:
    """Follow a path through structs, maps, lists and JSON. Also returns whether any cell has it."""
    is_there = True
    for key in path:
        values, is_typed = cells.values, cells.is_typed
        names = [field.name for field in values.type] if pa.types.is_struct(values.type) else []
        if len(found := matches(key, names)) == 1:
            values = pc.struct_field(values, found)
        else:
            text = "cell" if cells.is_text else "to_json(cell)::VARCHAR"
            step = database.arrow(
                f"""SELECT coalesce(json_valid(text), true) AS is_json,
                    try(json_exists(text, $1)), try(json_extract_string(text, $1))
                FROM (SELECT nullif(trim({text}), '') AS text FROM cells)""",
                "/" + key.replace("~", "~0").replace("/", "~1"),
                cells=pa.table({"cell": values}),
            )
            cells.require(
                as_mask(step[0].combine_chunks()) | cells.blanks(),
                f"it must be JSON, to hold {key!r}",
            )
            is_there &= bool(pc.any(step[1]).as_py())
            values, is_typed = step[2].combine_chunks(), False
        cells = replace(
            cells, column=f"{cells.column}.{key}", values=plain(values), is_typed=is_typed
        )
    return cells, is_there
