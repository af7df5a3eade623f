"""`driftcal apply`."""

import math
import sys
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from driftcal.cli import display, options
from driftcal.core.context import SEGMENT
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.state.remote import Place
from driftcal.core.types import Floats, Inputs
from driftcal.evaluate.replaying.engine import softmax
from driftcal.evaluate.replaying.log import Events
from driftcal.export.pieces import unscaled
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import Columns
from driftcal.tables.messages import format_time, warn
from driftcal.tables.saved_state import SavedState
from driftcal.tables.steering import settings_of

if TYPE_CHECKING:
    from driftcal.tables.files.table import Table

_WithContext = LiveCalibrator | ContextMap
_STALE_AFTER = 2 * 86_400


def apply(
    state: options.StateFile,
    file: options.LogFile,
    score: Annotated[
        list[str] | None,
        options.column(
            "The model's scores; repeat it for one column per class. By default, the columns and "
            "scale of the replay that saved the state."
        ),
    ] = None,
    segment: options.Segment = None,
    model: options.Model = None,
    logits: options.Logits = False,
    percent: options.Percent = False,
    log_probs: options.LogProbs = False,
    lasting: options.Lasting = False,
    encoding: options.Encoding = "utf-8",
    out: options.Out = None,
    out_column: options.OutColumn = "calibrated",
) -> None:
    """Calibrate the scores in a table with a saved state or map, which is not changed.

    Context columns are found by name. Rows dated more than two days after the state get a warning
    and, from a live calibrator, the map that --lasting selects.
    """
    from driftcal.tables import reading
    from driftcal.tables.database import Database
    from driftcal.tables.files.output import Output
    from driftcal.tables.files.table import Table

    saved = options.load_forecaster(state, lasting)
    columns = _columns_for(saved, state, score, segment, model)
    columns = replace(columns, scale=options.scale_of(logits, percent, log_probs) or columns.scale)
    forecaster = _Forecaster(saved, columns.inputs, lasting)
    _check_columns(forecaster.calibrator, columns, state)
    with (
        Database() as database,
        options.drafts({"the state": state, "the input": file}, {"--out": out}) as drafts,
    ):
        wanted = [n for n in reading.forecast_names(columns) if n != SEGMENT or columns.segment]
        table = Table(file, wanted, encoding, database)
        if SEGMENT in columns.context and not table.has(SEGMENT):
            warn(f"{state} has segments, which count only with --segment")
            columns = columns.without([SEGMENT])
        if saved.columns and forecaster.learned_until < math.inf and not lasting:
            columns = _with_time(columns, saved.columns, table)
        if out:
            table.refuse_to_overwrite(out, "--out")
        reader = reading.Reader(columns, require_times=False)
        output = Output(table, out, out_column, columns.score)
        with display.progress("Calibrating") as advance:
            for _, rows in reader.forecasts(table.parts, with_outcomes=False):
                events = reading.as_events(rows, columns)
                output.add(events.rows, forecaster.forecast(events))
                advance(len(events))
        if reader.n_rows > reader.n_skipped:
            reader.scores.emit_warnings()
        forecaster.emit_warnings(state)
        if reader.n_skipped:
            warn(f"rows with no score, and so no forecast: {reader.n_skipped:,}")
        if out is None:
            output.write(sys.stdout.buffer, reader.scores.decimal_mark)
            return
        with display.progress("Writing"), drafts["--out"].open("wb") as draft:
            output.write(draft, reader.scores.decimal_mark)


def _columns_for(
    saved: SavedState, state: Place, score: list[str] | None, segment: str | None, model: str | None
) -> Columns:
    """The columns to read: those that the flags name, or else those that the state remembers."""
    if not (score or saved.columns):
        raise ValueError(f"{state} does not say where the scores are: pass --score COL")
    content, known = saved.content, saved.columns or Columns(score or [])
    scale, margin = known.scale, known.margin
    if not score:
        score, segment, model = known.score, segment or known.segment, model or known.model
    elif score != known.score and sorted(score) == sorted(known.score):
        raise ValueError(f"{state} learned its classes in the order {', '.join(known.score)}")
    elif isinstance(content, MarginMap):
        scale, margin = "logits", vars(content.scale).copy()
    elif not (saved.columns and known.reads(score)):
        scale = "logits" if content.inputs == "logits" else "probabilities"
    watched = settings_of(content).watch if isinstance(content, LiveCalibrator) else ()
    segment = None if SEGMENT in watched else segment
    content, unread = unscaled(content), {*watched, *[SEGMENT] * bool(segment)}
    kinds = content.columns if isinstance(content, _WithContext) else {}
    context, number = (
        [name for name in kinds if kinds[name] == kind and name not in unread]
        for kind in ("category", "number")
    )
    # A cell that pairs labels with probabilities needs the positive label.
    return Columns(
        score, scale, segment, model, context, number, positive=known.positive, margin=margin
    )


def _with_time(columns: Columns, known: Columns, table: "Table") -> Columns:
    """Add the state's time column if every file has it, so that stale rows can be found."""
    if known.time and all(part.is_blank or part.has(known.time) for part in table.parts):
        return replace(
            columns, time=known.time, date_order=known.date_order, time_unit=known.time_unit
        )
    return columns


def _check_columns(calibrator: Any, columns: Columns, state: Place) -> None:
    n_columns = len(columns.score)
    if calibrator.inputs == "binary":
        if n_columns > 1:
            raise ValueError(f"{state} is binary: it takes one --score, not {n_columns}")
    elif n_columns != (calibrator.n_classes or max(2, n_columns)):
        classes = f"its {calibrator.n_classes} classes" if calibrator.n_classes else "its classes"
        raise ValueError(f"{state} takes a --score for each of {classes}, not {n_columns}")
    if isinstance(calibrator, _WithContext):
        if len(versions := _versions_of(calibrator)) > 1 and not columns.model:
            warn(f"{state} has {len(versions)} model versions, which count only with --model")
    elif columns.segment or columns.model:
        raise ValueError(
            f"{state} has no segments or model versions: leave out --segment and --model"
        )


class _Forecaster:
    """Calibrates batches of rows, and counts those that are stale or have unknown names."""

    def __init__(self, saved: SavedState, inputs: Inputs, lasting: bool) -> None:
        self.calibrator: Any = unscaled(saved.content)
        self._inputs, self._is_lasting = inputs, lasting
        self._is_live = isinstance(self.calibrator, LiveCalibrator)
        until = (self._is_live and saved.content.status().clock) or saved.until
        self.learned_until = math.inf if until is None else until
        self._n_stale = self._n_untimed = 0
        self._segments, self._models = Counter[str | None](), Counter[str | None]()

    @cached_property
    def _lasting_map(self) -> Any:
        return self.calibrator.freeze(context=True, lasting=True)

    def forecast(self, events: Events) -> Floats:
        self._segments.update(events.segments)
        self._models.update(events.models)
        calibrator = self._lasting_map if self._is_lasting else self.calibrator
        forecasts = self._calibrate(calibrator, events)
        if events.times is not None:
            stale = np.flatnonzero(events.times > self.learned_until + _STALE_AFTER)
            self._n_stale += stale.size
            self._n_untimed += int(np.isnan(events.times).sum())
            if self._is_live and stale.size:
                forecasts[stale] = self._calibrate(self._lasting_map, events[stale])
        return forecasts

    def _calibrate(self, calibrator: Any, events: Events) -> Floats:
        scores = events.scores
        if self._inputs != calibrator.inputs:
            with np.errstate(divide="ignore"):
                scores = softmax(scores) if self._inputs == "logits" else np.log(scores)
        if isinstance(calibrator, _WithContext):
            given = {"segment": events.segments, "model": events.models, "context": events.context}
            return np.asarray(calibrator.calibrate(scores, **given))
        return np.asarray(calibrator.calibrate(scores))

    def emit_warnings(self, state: Place) -> None:
        end = f"{state}, which has learned nothing since {format_time(self.learned_until)}"
        if self._n_stale:
            advice = (
                "They get its lasting map, which leaves out transient effects. Update it first"
                if self._is_live
                else "Its correction may have been transient. Replay a newer log"
            )
            warn(f"rows over two days later than {end}: {self._n_stale:,}. {advice}")
        if self._n_untimed:
            count = self._n_untimed
            warn(f"rows with no readable time, which may be too late for {end}: {count:,}")
        if self._is_live:
            segments = self.calibrator.segments()
            _warn_of_unknown(self._segments, segments, "segment, so with no correction for it")
        if isinstance(self.calibrator, _WithContext):
            versions = _versions_of(self.calibrator)
            _warn_of_unknown(self._models, versions, "model version, so taken as a new one")


def _versions_of(calibrator: _WithContext) -> list[str]:
    return list(
        calibrator.models if isinstance(calibrator, ContextMap) else calibrator.status().models
    )


def _warn_of_unknown(counts: Counter[str | None], known: Container[str], what: str) -> None:
    """An unknown name may be a known one spelled differently, as when pandas writes 2 as 2.0."""
    if unknown := [name for name in counts if name and name not in known]:
        n_rows = sum(counts[name] for name in unknown)
        warn(f"rows of an unknown {what}: {n_rows:,}, such as {unknown[0]!r}")
