"""`driftcal export`."""

import sys
from typing import Annotated, Literal

from typer import Option

from driftcal.cli import options
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import SEGMENT
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.maps.vectors import vectors_of
from driftcal.core.state.remote import Place
from driftcal.export.sql import to_sql, to_sql_tables
from driftcal.live import LiveCalibrator
from driftcal.tables.messages import warn
from driftcal.tables.steering import settings_of


def export(
    state: options.StateFile,
    format: Annotated[
        Literal["sql", "sql-tables", "onnx", "json"], Option(help="The output format.")
    ] = "json",
    out: options.Out = None,
    column: Annotated[
        str | None,
        options.column(
            "SQL: the column of scores. By default, that of the replay that saved the state, "
            'or else "score".'
        ),
    ] = None,
    dialect: options.Dialect = "duckdb",
    table: Annotated[
        str, Option("--source", metavar="TABLE", help="sql-tables: the table of scores.")
    ] = "events",
    dtype: Annotated[
        Literal["float64", "float32"], Option(help="ONNX: the type of the input and output.")
    ] = "float64",
    segment: Annotated[
        str | None, Option(metavar="NAME", help="Export only this segment's map.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Export only this model version's map.")
    ] = None,
    context: Annotated[
        bool,
        Option("--context", help="Include all segments, model versions and context columns."),
    ] = False,
    goal: Annotated[
        str | None,
        Option(metavar="NAME", help="SQL: export whether a row reaches this goal's cut-off."),
    ] = None,
    lasting: options.Lasting = False,
    test_vectors: Annotated[
        bool,
        Option("--test-vectors", help="JSON: add inputs and expected forecasts, to test a port."),
    ] = False,
) -> None:
    """Write a saved state's map as a SQL expression, an ONNX model or JSON."""
    if out is None and format == "onnx" and sys.stdout.isatty():
        raise ValueError("an ONNX model is not text: name a file with --out")
    if test_vectors and format != "json":
        raise ValueError("--test-vectors are for the JSON map: leave out --format")
    if goal is not None and (format != "sql" or segment is not None or model is not None):
        raise ValueError(
            "--goal takes --format sql, and no --segment or --model. "
            "With --context, the JSON holds every goal's cut-off"
        )
    saved, _, columns, *_ = options.load_forecaster(state, lasting)
    frozen = _map_of(saved, state, segment, model, context or goal is not None, lasting)
    if column is None:
        column = columns.score[0] if columns else "score"
    frozen = columns.with_margin_scale(frozen) if columns else frozen
    renames = columns.renames(frozen) if columns else None
    is_other_scale = columns and columns.scale != "probabilities" and frozen.inputs != "logits"
    if columns and is_other_scale and not isinstance(frozen, MarginMap):
        if format.startswith("sql") and columns.reads([column]):
            raise ValueError(
                f"the replay read {column!r} with --{columns.scale}, but the SQL takes "
                "probabilities from 0 to 1: name another column that holds them with --column"
            )
        warn(f"the map takes probabilities, not the {columns.scale} that the replay read")
    if format == "onnx":
        from driftcal.integrations.onnx import to_onnx

        content = to_onnx(frozen, dtype).SerializeToString()
    elif format == "sql":
        content = f"{to_sql(frozen, column, dialect, columns=renames, goal=goal)}\n".encode()
    elif format == "sql-tables":
        tables = to_sql_tables(frozen, column, dialect, source=table, columns=renames)
        content = "".join(f"{each};\n" for each in (*tables.setup, tables.query)).encode()
    else:
        content = f"{vectors_of(frozen) if test_vectors else frozen.to_json()}\n".encode()
    if out is None:
        sys.stdout.buffer.write(content)
        return
    with options.drafts({"the state": state}, {"--out": out}) as drafts:
        drafts["--out"].write_bytes(content)


def _map_of(
    saved: Calibrator | FrozenMap | LiveCalibrator,
    state: Place,
    segment: str | None,
    model: str | None,
    context: bool,
    lasting: bool,
) -> FrozenMap:
    if context and (segment is not None or model is not None):
        raise ValueError(
            "--context holds every segment and version: leave out --segment and --model"
        )
    if isinstance(saved, LiveCalibrator):
        if context:
            return saved.freeze(context=True, lasting=lasting)
        # Live traffic may bring a new name, but here one is a slip that would export the wrong map.
        if segment is not None and segment not in saved.segments():
            raise ValueError(f"{state} has no segment {segment!r}")
        if model is not None and model not in saved.status().models:
            raise ValueError(f"{state} has no model version {model!r}")
        watched = settings_of(saved).watch
        if unused := [name for name in saved.columns if name not in (SEGMENT, *watched)]:
            warn(f"this map leaves out the effects of {', '.join(unused)}: add --context")
        return saved.freeze(segment=segment, model=model, lasting=lasting)
    if segment is not None or model is not None:
        raise ValueError(
            f"{state} has no segments or model versions: leave out --segment and --model"
        )
    return saved if isinstance(saved, FrozenMap) else saved.freeze()
