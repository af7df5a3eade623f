"""What a replay remembers of a log of any length, in a fixed size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core.frozen import FrozenMap
from driftcal.core.types import Floats
from driftcal.evaluate.decisions import Costs, Decisions, DecisionSums
from driftcal.evaluate.groups import SUMS, ClassTimeline, Segments, Sums, Timeline, add_to_classes
from driftcal.evaluate.watching import findings_in_classes, findings_in_sums, with_class_named
from driftcal.live import Finding
from driftcal.metrics.rows import check_rows
from driftcal.metrics.scores import score_rows
from driftcal.metrics.summary import RunningSummary

RAW = "raw"

MAX_MAPS = 8
_MAX_PROBED_CLASSES = 20
_MAX_PROBED_COLUMNS = 2000  # Each probed class costs a column for every class.

PROBES: Floats = 1 / (1 + np.exp(-np.linspace(-14, 14, 281)))
"""The raw scores at which a map is drawn."""


class ReplayRecord:
    """Sums of scored rows: in all, and by stretch of time, by segment and by class.

    Nothing in it depends on how the rows were cut into chunks. For multiclass forecasts,
    `observed` and `expected` describe the top label, except in `classes`.

    Args:
        methods: The methods' names. A report's verdict is on the first.
        settings: How the replay was run, for a report to list.
        class_names: The classes, if the forecasts are multiclass.
        costs: Those of the two errors, if decisions are to be counted.
    """

    def __init__(
        self,
        methods: Sequence[str],
        settings: Mapping[str, object] | None = None,
        class_names: Sequence[str] | None = None,
        costs: Costs | None = None,
    ) -> None:
        if costs and class_names:
            raise ValueError(
                "the costs of two errors need binary forecasts: replay the score of one class"
            )
        if not methods or RAW in methods:
            raise ValueError(f"methods is {methods!r}: it needs a method, and none named {RAW!r}")
        self.methods = (RAW, *methods)
        self.headline = methods[0]
        self.settings = dict(settings or {})
        self.class_names = list(class_names or ())
        self.summaries = {name: RunningSummary() for name in self.methods}
        self.timeline = Timeline(self.methods)
        self.segments = Segments(self.methods)
        self.classes: dict[str, Sums] = {
            name: np.zeros(len(self.class_names), SUMS) for name in self.methods
        }
        self.costs = costs
        self._decisions = costs and DecisionSums(costs)
        self._class_timeline = ClassTimeline(len(self.class_names))
        self._findings: list[Finding] | None = None
        self.doubts: list[str] = []
        self.n_alarms = 0  # The live calibrator's count, if there was one.
        self.has_context = False  # Whether findings were sought in parts of the log too.
        self.is_saved = False  # Whether the command has saved the first method's state.
        self.maps: dict[int, Floats] = {}  # Forecasts at `PROBES`, by the rows forecast so far.
        self.map_models: dict[int, str] = {}  # The version that each is for, if it has a name.
        self.next_map_row = 1

    @property
    def n_rows(self) -> int:
        """How many rows were scored."""
        return self.summaries[RAW].n_rows

    @property
    def findings(self) -> list[Finding]:
        """All that was found, worst first. Unless a replay has set them, they come from the sums.

        Their times are the log's, or if it has none, numbers of scored rows.
        """
        if self._findings is None:
            if not self.summaries[RAW].weight:
                return []
            self.findings = (
                findings_in_classes(self._class_timeline, self.timeline)
                if self.class_names
                else findings_in_sums(self.timeline, RAW, self.headline)
            )
        return self._findings or []

    @findings.setter
    def findings(self, found: list[Finding]) -> None:
        self._findings = [with_class_named(each, self.class_names) for each in found]

    @property
    def decisions(self) -> Decisions | None:
        """What the first method would have saved; None without costs, or with nothing scored."""
        if not (self._decisions and self.summaries[RAW].weight):
            return None
        return self._decisions.result()

    def add(
        self,
        outcomes: ArrayLike,
        forecasts: Mapping[str, ArrayLike],
        weights: ArrayLike | None = None,
        times: NDArray[Any] | None = None,
        segments: tuple[NDArray[np.integer], Sequence[str]] | None = None,
    ) -> None:
        """Add the next scored rows, in the order in which they were forecast.

        Args:
            outcomes: From 0 to 1, or class indices.
            forecasts: The probabilities that each method gave, and those of `RAW`.
            weights: Each row counts as this many repeats of itself.
            times: Numbers or `datetime64`s.
            segments: A code for each row, and the name of each code.
        """
        checked = {name: check_rows(outcomes, forecasts[name], weights) for name in self.methods}
        n, row_weights = checked[RAW].outcomes.size, checked[RAW].weights
        columns = len(self.class_names) or 1
        sizes = {f"forecasts[{name!r}]": rows.forecasts.size for name, rows in checked.items()}
        for name, size in sizes.items():
            if size != n * columns:
                raise ValueError(f"{name} has {size} values for {n} rows of {columns}")
        for name, column in (("times", times), ("segments", segments and segments[0])):
            if column is not None and len(column) != n:
                raise ValueError(f"{name} has {len(column)} values for {n} rows")
        scored = {name: score_rows(rows.outcomes, rows.forecasts) for name, rows in checked.items()}
        if segments is not None:
            self.segments.add(scored, row_weights, *segments)
        self.timeline.add(scored, row_weights, times)
        if self.class_names and n:
            classes, raw, _ = checked[RAW]
            self._class_timeline.add(classes, raw, checked[self.headline].forecasts, row_weights)
        if self._decisions:
            compared = scored[RAW].forecasts, scored[self.headline].forecasts
            self._decisions.add(scored[RAW].outcomes, *compared, row_weights)
        for name in self.methods:
            self.summaries[name]._add_scored(scored[name], row_weights, columns)
            if checked[name].forecasts.ndim == 2:
                add_to_classes(self.classes[name], *checked[name])

    def add_map(self, frozen: FrozenMap, row: int, model: str = "") -> None:
        """Note the first method's map after `row` rows: from `next_map_row` on, and at the end."""
        self.maps[row] = map_curve(frozen, len(self.class_names))
        if len(self.maps) > MAX_MAPS:  # Every other one of nine, which keeps the first and last.
            self.maps = dict(list(self.maps.items())[::2])
        self.map_models[row] = model
        self.map_models = {each: self.map_models[each] for each in self.maps}
        self.next_map_row = row + max(1, int(np.diff([0, *self.maps]).max()))


def map_curve(frozen: FrozenMap, n_classes: int = 0) -> Floats:
    """A map's forecasts at `PROBES`.

    For a multiclass map: what it gives a class when the others share the rest evenly, averaged
    over up to 20 classes, and fewer when there are over a hundred.
    """
    if frozen.inputs == "binary":
        return np.asarray(frozen.calibrate(PROBES))
    curves = []
    n_probed = max(1, min(_MAX_PROBED_CLASSES, _MAX_PROBED_COLUMNS // n_classes))
    for k in range(0, n_classes, math.ceil(n_classes / n_probed)):
        table = np.outer(1 - PROBES, np.full(n_classes, 1 / (n_classes - 1)))
        table[:, k] = PROBES
        curves.append(frozen.calibrate(np.log(table) if frozen.inputs == "logits" else table)[:, k])
    return np.asarray(np.mean(curves, axis=0))
