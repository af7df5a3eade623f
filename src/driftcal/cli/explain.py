"""`driftcal explain`."""

import math
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from driftcal.cli import display, options, settings
from driftcal.core.calibrator import Calibrator
from driftcal.core.context import MODEL
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap, scores_of
from driftcal.live import LiveCalibrator
from driftcal.tables.messages import warn


def explain(
    state: options.StateFile,
    score: Annotated[
        list[float] | None, Option(metavar="P", help="The raw score; repeat it for each class.")
    ] = None,
    values: Annotated[
        list[str] | None,
        Argument(metavar="COL=VALUE", help="The row's context, segment and model version."),
    ] = None,
    lasting: options.Lasting = False,
    as_json: options.AsJson = False,
) -> None:
    """Break one score's correction into factors on its odds, one for each effect."""
    saved, given = options.load_forecaster(state, lasting), settings.pairs_of(values, "explain")
    frozen, columns = saved.content, saved.columns
    if not score:
        raise ValueError("give the raw score with --score, as in --score 0.03")
    if columns:
        given = {columns.calibrator_name(name): value for name, value in given.items()}
    if isinstance(frozen, LiveCalibrator):
        known, frozen = frozen.columns, frozen.freeze(context=True, lasting=lasting)
        given = {c: v for c, v in given.items() if c in frozen.columns or c not in known}
    elif isinstance(frozen, Calibrator):
        frozen = frozen.freeze()
    if frozen.inputs == "binary" and len(score) > 1:
        raise ValueError(f"{state} is binary: it takes one --score, not {len(score)}")
    frozen = columns.with_margin_scale(frozen) if columns else frozen
    p: Any = score[0] if frozen.inputs == "binary" else np.array(score)
    if isinstance(frozen, MarginMap):
        p, frozen = scores_of(frozen.scale, p, frozen.then.inputs), frozen.then
    elif columns and columns.scale != "probabilities" and frozen.inputs != "logits":
        warn(f"--score is read as a probability, not as {columns.scale}")
    row = _row_of(frozen, given)
    forecast, factors = frozen.calibrate(p, **row), frozen.explain(p, **row)
    cuts = frozen.thresholds if isinstance(frozen, ContextMap) else {}
    goals = {n: {"cut_off": cut, "acts": bool(np.max(forecast) >= cut)} for n, cut in cuts.items()}
    fields = {"score": np.asarray(p).tolist(), "factors": factors}
    fields["forecast"] = np.asarray(forecast).tolist()
    if as_json:
        display.print_json(fields | {"goals": goals})
    else:
        display.print_fields(fields | ({"goals": goals} if goals else {}))


def _row_of(frozen: FrozenMap, given: dict[str, str]) -> dict[str, Any]:
    """Check the row's context, since a missing or misspelt value would seem to have no effect."""
    kinds = {MODEL: "category", **frozen.columns} if isinstance(frozen, ContextMap) else {}
    if unknown := given.keys() - kinds.keys():
        raise ValueError(f"the map does not use {min(unknown)!r}: it uses {list(kinds)}")
    if not isinstance(frozen, ContextMap):
        return {}
    if lacking := kinds.keys() - given.keys() - ({MODEL} if len(frozen.models) < 2 else set()):
        warn(f"not given, and so left out: {', '.join(sorted(lacking))}")
    context: dict[str, Any] = dict(given)
    for name, text in given.items():
        if kinds[name] == "number":
            try:
                context[name] = float(text) if text else math.nan
            except ValueError:
                raise ValueError(f"{name} is {text!r}: it must be a number, or blank") from None
            continue
        own = (t.keys[t.columns.index(name)] for t in frozen.terms if name in t.columns)
        if not any(text in keys for keys in ([frozen.models] if name == MODEL else own)):
            warn(f"the map has no effect of its own for {name} {text!r}")
    return {"model": context.pop(MODEL, None), "context": context}
