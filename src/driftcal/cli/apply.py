"""`driftcal apply`."""

import sys
import warnings
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from driftcal.cli import display, options
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import SEGMENT
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.types import Floats, Inputs
from driftcal.evaluate.replaying.engine import softmax
from driftcal.evaluate.replaying.log import Events
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import Columns, ScoreScale
from driftcal.tables.saved import load_noted
from driftcal.tables.steering import settings_of

_WithContext = LiveCalibrator | ContextMap


def apply(
    state: options.StateFile,
    file: options.LogFile,
    score: Annotated[
        list[str] | None,
        Option(
            metavar="COL",
            help="The model's scores. Repeat it for a column a class. Without it, the columns "
            "and their scale are those of the replay that saved the state.",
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
    """Calibrate new scores with a saved state, which does not change.

    The columns of context that it learned from are found by their names. Rows that are timed over
    two days after the state get its lasting map, with a warning.
    """
    from driftcal.cli.staleness import FRESH_FOR, TimedReader, warn_if_stale
    from driftcal.tables import reading
    from driftcal.tables.database import Database
    from driftcal.tables.files.output import Output
    from driftcal.tables.files.table import Table
    from driftcal.tables.values.scores import inputs_of

    calibrator, _, source, _, until = load_noted(state)
    options.check_lasting(lasting, calibrator, state)
    noted, watched, later = source, [], None
    if isinstance(calibrator, LiveCalibrator):
        until, watched = calibrator.status().clock or until, settings_of(calibrator).watch
        later = cache(partial(calibrator.freeze, context=True, lasting=True))
    if not isinstance(calibrator, Calibrator | FrozenMap | LiveCalibrator):
        raise ValueError(f"{state} holds a {type(calibrator).__name__}, which makes no forecasts")
    if score and source and score != source.score and sorted(score) == sorted(source.score):
        raise ValueError(f"{state} learned its classes in the order {', '.join(source.score)}")
    positive = source.positive if source else []  # Picks from pairs of label and probability.
    if isinstance(calibrator, MarginMap):
        if not score:
            raise ValueError(f"{state} does not say where the scores are: pass --score COL")
        source = Columns(score, "logits", margin=vars(calibrator.scale).copy())
        calibrator = calibrator.then
    elif score and source and source.reads(score):
        source = Columns(score, source.scale, margin=source.margin)
    elif score:
        scale: ScoreScale = "logits" if calibrator.inputs == "logits" else "probabilities"
        source = Columns(score, scale, margin=source.margin if source else None)
    if source is None:
        raise ValueError(f"{state} does not say where the scores are: pass --score COL")
    kinds = dict(calibrator.columns) if isinstance(calibrator, _WithContext) else {}
    kinds = {name: kind for name, kind in kinds.items() if name not in watched}
    segment = None if SEGMENT in watched else segment or source.segment
    model = model or source.model
    if segment:
        kinds.pop(SEGMENT, None)
    source = Columns(
        source.score,
        options.scale_of(logits, percent, log_probs) or source.scale,
        segment,
        model,
        context=[name for name, kind in kinds.items() if kind == "category"],
        number=[name for name, kind in kinds.items() if kind == "number"],
        positive=positive,
        margin=source.margin,
    )
    _check_fit(calibrator, source, state)
    with (
        Database() as database,
        options.drafts({"the state": state, "the input": file}, {"--out": out}) as drafts,
    ):
        table = Table(
            file,
            [n for n in reading.forecast_names(source) if n != SEGMENT or segment],
            encoding,
            database,
        )
        if SEGMENT in source.context and not any(part.has(SEGMENT) for part in table.parts):
            warnings.warn(f"{state} has segments, which count only with --segment", stacklevel=1)
            source = replace(source, context=[name for name in source.context if name != SEGMENT])
        time = noted.time if noted and until is not None and not lasting else None
        if noted and time and all(part.is_blank or part.has(time) for part in table.parts):
            spelling: Any = {"date_order": noted.date_order, "time_unit": noted.time_unit}
            source = replace(source, time=time, **spelling)
        inputs, reader = inputs_of(source.scale, len(source.score)), TimedReader(source)
        if out:
            table.refuse_to_overwrite(out, "--out")
        output = Output(table, out, out_column, source.score)
        segments, models, n_stale = Counter[str | None](), Counter[str | None](), 0
        with display.progress("Calibrating") as advance:
            for _, rows in reader.forecasts(table.parts, with_outcomes=False):
                events = reading.as_events(rows, source)
                forecasts, is_stale = _forecast(calibrator, events, inputs), np.zeros(1, bool)
                if events.times is not None and until is not None:
                    is_stale = events.times > until + FRESH_FOR
                if later and (lasting or is_stale.any()):
                    own = slice(None) if lasting else np.flatnonzero(is_stale)
                    forecasts[own] = _forecast(later(), events[own], inputs)
                n_stale += int(is_stale.sum())
                output.add(events.rows, forecasts)
                segments.update(events.segments)
                models.update(events.models)
                advance(len(events))
        if reader.n_rows > reader.n_skipped:
            reader.scores.warn_of_doubts()
        if until is not None:
            warn_if_stale(state, until, n_stale, reader.n_untimed, bool(later))
        if isinstance(calibrator, LiveCalibrator):
            _warn_of_new(segments, calibrator.segments(), "segment, so with no correction for it")
        if isinstance(calibrator, _WithContext):
            _warn_of_new(models, _versions_of(calibrator), "model version, so taken as a new one")
        if reader.n_skipped:
            warnings.warn(
                f"rows with no score, and so no forecast: {reader.n_skipped:,}", stacklevel=1
            )
        if out is None:
            output.write(sys.stdout.buffer, reader.scores.decimal_mark)
            return
        with display.progress("Writing"), drafts["--out"].open("wb") as draft:
            output.write(draft, reader.scores.decimal_mark)


def _check_fit(calibrator: Any, source: Columns, state: Path) -> None:
    n_columns = len(source.score)
    if calibrator.inputs == "binary":
        if n_columns > 1:
            raise ValueError(f"{state} is binary: it takes one --score, not {n_columns}")
    elif n_columns != (calibrator.n_classes or max(2, n_columns)):
        classes = f"its {calibrator.n_classes} classes" if calibrator.n_classes else "its classes"
        raise ValueError(f"{state} takes a --score for each of {classes}, not {n_columns}")
    if isinstance(calibrator, _WithContext):
        if len(versions := _versions_of(calibrator)) > 1 and not source.model:
            warnings.warn(
                f"{state} has {len(versions)} model versions, which count only with --model",
                stacklevel=1,
            )
    elif source.segment or source.model:
        raise ValueError(
            f"{state} has no segments or model versions: leave out --segment and --model"
        )


def _versions_of(calibrator: LiveCalibrator | ContextMap) -> list[str]:
    return list(
        calibrator.models if isinstance(calibrator, ContextMap) else calibrator.status().models
    )


def _warn_of_new(rows_by_name: Counter[str | None], known: Container[str], what: str) -> None:
    """A name may only be spelt differently, as when pandas writes 2 as 2.0."""
    if new := [name for name in rows_by_name if name and name not in known]:
        rows = sum(rows_by_name[name] for name in new)
        warnings.warn(f"rows of an unknown {what}: {rows:,}, such as {new[0]!r}", stacklevel=1)


def _forecast(calibrator: Any, events: Events, inputs: Inputs) -> Floats:
    scores = events.scores
    if inputs != calibrator.inputs:
        with np.errstate(divide="ignore"):
            scores = softmax(scores) if inputs == "logits" else np.log(scores)
    if isinstance(calibrator, _WithContext):
        given = {"segment": events.segments, "model": events.models, "context": events.context}
        return np.asarray(calibrator.calibrate(scores, **given))
    return np.asarray(calibrator.calibrate(scores))
