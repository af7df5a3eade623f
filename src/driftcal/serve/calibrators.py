"""Building the calibrator of a new stream, from settings or from a saved state."""

import functools
import logging
from typing import IO, Any

import numpy as np

from driftcal.calibrators.auto.multiclass import AutoMulticlassCalibrator
from driftcal.core.calibrator import Calibrator
from driftcal.core.state.saveable import StateError, restore
from driftcal.core.state.storage import read_state
from driftcal.core.types import Inputs
from driftcal.live import LiveCalibrator
from driftcal.live.settings import Unreported
from driftcal.live.times import as_duration
from driftcal.serve.limits import MAX_SECONDS_AHEAD
from driftcal.serve.schemas import Settings

_log = logging.getLogger(__name__)


def from_settings(settings: Settings) -> LiveCalibrator:
    """An untrained calibrator."""
    options: dict[str, Any] = {**settings}
    if (inputs := options.pop("inputs", "binary")) != "binary":
        options["calibrator"] = AutoMulticlassCalibrator(inputs=inputs)
    return LiveCalibrator(**options)


def from_state(
    file: IO[bytes], window: float | str | None, unreported: Unreported | None, now: float
) -> LiveCalibrator:
    """A saved calibrator. Its forecasts are kept only if they may still receive outcomes."""
    try:
        saved = restore(state := read_state(file))
    except StateError as error:
        raise ValueError(f"cannot read the state: {error}") from None
    if isinstance(saved, LiveCalibrator):
        columns = state.parts.get("columns")  # A replay with no id column generates its own ids.
        if (not columns or columns.settings.get("id")) and _has_open_windows(saved, window, now):
            saved.configure(window=window, unreported=unreported, reason="going live", time=now)
        else:
            saved.restart(window, unreported)
        return saved
    if not isinstance(saved, Calibrator):
        raise ValueError(f"the state holds a {type(saved).__name__}, which cannot learn")
    if window is None:
        raise ValueError("the state has no window of its own: add one, as in ?window=72h")
    return LiveCalibrator(window, calibrator=saved, unreported=unreported or "ignore")


def _has_open_windows(live: LiveCalibrator, window: float | str | None, now: float) -> bool:
    if not live.remembered or (clock := live.status().clock) is None:
        return False
    if clock > now + MAX_SECONDS_AHEAD:
        _log.warning(
            "a state is %.0f s ahead of us, so its open forecasts are dropped", clock - now
        )
        return False
    return clock + as_duration(window or live.window).total_seconds() > now


@functools.cache
def warm_up(inputs: Inputs) -> None:
    """Exercise a throwaway calibrator, so that no request waits for a kernel to compile."""
    live, rows = from_settings(Settings(window=10, inputs=inputs)), np.arange(64)
    scores = np.linspace(0.1, 0.9, rows.size)
    table = scores if inputs == "binary" else np.column_stack([scores, 1 - scores])
    for step in range(8):
        ids = [f"{step}-{row}" for row in rows]
        live.issue(ids, table, time=4 * step, segment=rows % 2, context={"amount": scores})
        live.decide(ids[:1], observed=False)
        live.resolve(ids, rows % 3 == 0, time=4 * step + 1)
    live.issue([0], table[:1], time=32)
    live.findings(ended=True)
    live.threshold(alert_rate=0.1)
    live.performance(0.5)
    live.history()
    live.nowcast(where=None if inputs == "binary" else {"class": 0})
    live.advance(40)
    live.advance(50, learn=False)
    live.freeze(segment=0).to_json()
    live.freeze(context=True).calibrate(table)
    live.status()
