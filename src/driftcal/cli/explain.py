"""`driftcal explain`."""

import math
import warnings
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
from driftcal.tables.saved import load_noted


def explain(
    state: options.StateFile,
    values: Annotated[
        list[str] | None,
        Argument(metavar="COL=VALUE", help="The row's context, segment and model version."),
    ] = None,
    score: Annotated[
        list[float] | None, Option(metavar="P", help="The raw score. Repeat it for each class.")
    ] = None,
    lasting: options.Lasting = False,
    as_json: options.AsJson = False,
) -> None:
    """Show the factors on one score's odds whose product is the whole correction."""
    saved, given = load_noted(state), settings.pairs_of(values, "explain")
    frozen, columns = saved.content, saved.columns
    if not score:
        raise ValueError("give the raw score with --score, as in --score 0.03")
    options.check_lasting(lasting, frozen, state)
    if columns:
        given = {columns.known_as(name): value for name, value in given.items()}
    if isinstance(frozen, LiveCalibrator):
        known, frozen = frozen.columns, frozen.freeze(context=True, lasting=lasting)
        given = {c: v for c, v in given.items() if c in frozen.columns or c not in known}
    elif isinstance(frozen, Calibrator):
        frozen = frozen.freeze()
    if not isinstance(frozen, FrozenMap):
        raise ValueError(f"{state} holds a {type(frozen).__name__}, which makes no forecasts")
    if frozen.inputs == "binary" and len(score) > 1:
        raise ValueError(f"{state} is binary: it takes one --score, not {len(score)}")
    frozen = columns.on_own_scale(frozen) if columns else frozen
    p: Any = score[0] if frozen.inputs == "binary" else np.array(score)
    if isinstance(frozen, MarginMap):
        p, frozen = scores_of(frozen.scale, p, frozen.then.inputs), frozen.then
    elif columns and columns.scale != "probabilities" and frozen.inputs != "logits":
        warnings.warn(f"--score is read as a probability, not as {columns.scale}", stacklevel=1)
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
    """A column or a value that is left out or misspelt would pass for one with no effect."""
    kinds = {MODEL: "category", **frozen.columns} if isinstance(frozen, ContextMap) else {}
    if unknown := given.keys() - kinds.keys():
        raise ValueError(f"the map does not use {min(unknown)!r}: it uses {list(kinds)}")
    if not isinstance(frozen, ContextMap):
        return {}
    if lacking := kinds.keys() - given.keys() - ({MODEL} if len(frozen.models) < 2 else set()):
        warnings.warn(f"not given, and so left out: {', '.join(sorted(lacking))}", stacklevel=1)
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
            warnings.warn(f"the map has no effect of its own for {name} {text!r}", stacklevel=1)
    return {"model": context.pop(MODEL, None), "context": context}
