"""The statistics that a replay keeps of a log. Their size does not depend on its length."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from driftcal.core.context import SEGMENT
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.types import Floats
from driftcal.evaluate.decisions import Costs, Decisions, DecisionSums
from driftcal.evaluate.goals import GoalSums
from driftcal.evaluate.groups import Breakdown, Timeline
from driftcal.live import Finding
from driftcal.live.monitor.finding import CLASS, with_place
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
    """Sums of scored rows: in all, and by stretch of time, by value of context and by class.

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
        self.columns: dict[str, Breakdown] = {}  # Of context, and the version.
        self.watched: list[str] = []  # Those of them that changed no forecast.
        self.classes = Breakdown(self.class_names)
        self.costs = costs
        self._decisions = costs and DecisionSums(costs)
        self.goals: dict[str, GoalSums] = {}
        self.n_in_outage = 0  # Rows left unscored for a suspected outage of the feed.
        self.findings: list[Finding] = []  # Timed as the log is, or else by scored row.
        self.caveats: list[str] = []  # Why the scores may not mean what they were taken to.
        self.is_saved = False  # Whether the command has saved the first method's state.
        self.maps: dict[int, Floats] = {}  # Forecasts at `PROBES`, by the rows forecast so far.
        self.map_models: dict[int, str] = {}  # The version that each is for, if it has a name.
        self.next_map_row = 1

    @property
    def n_rows(self) -> int:
        """How many rows were scored."""
        return self.summaries[RAW].n_rows

    @property
    def n_alarms(self) -> int:
        """How many findings there are about the first method's forecasts."""
        return sum(each.about == "forecasts" for each in self.findings)

    def label_of(self, column: str) -> str:
        """What the log calls a column of `where`."""
        return str(self.settings.get(SEGMENT) or SEGMENT) if column == SEGMENT else column

    def note_findings(self, found: list[Finding]) -> None:
        """Add findings, worded with the log's own column names, class names and costs."""
        for each in found:
            where, cost = dict(each.where), None
            if CLASS in where and self.class_names:
                where[CLASS] = self.class_names[int(where[CLASS])].removeprefix("class ")
            shown = {self.label_of(column): value for column, value in where.items()}
            if self.costs and each.about != "feed" and each.observed is not None and each.expected:
                cost = (each.observed - each.expected) * self.costs.false_negative
            self.findings.append(replace(with_place(each, where, shown), cost=cost))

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
        columns: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        """Add the next scored rows, in the order in which they were forecast.

        Args:
            outcomes: From 0 to 1, or class indices.
            forecasts: The probabilities that each method gave, and those of `RAW`.
            weights: Each row counts as this many repeats of itself.
            times: Numbers or `datetime64`s.
            columns: Of context. Floats are numbers, and the rest text.
        """
        checked = {name: check_rows(outcomes, forecasts[name], weights) for name in self.methods}
        n, row_weights = checked[RAW].outcomes.size, checked[RAW].weights
        width = len(self.class_names) or 1
        sizes = {f"forecasts[{name!r}]": rows.forecasts.size for name, rows in checked.items()}
        for name, size in sizes.items():
            if size != n * width:
                raise ValueError(f"{name} has {size} values for {n} rows of {width}")
        for name, column in [("times", times), *(columns or {}).items()]:
            if column is not None and len(column) != n:
                raise ValueError(f"{name} has {len(column)} values for {n} rows")
        scored = {name: score_rows(rows.outcomes, rows.forecasts) for name, rows in checked.items()}
        self.timeline.add(scored, row_weights, times)
        compared = scored[RAW], scored[self.headline]
        for name, values in (columns or {}).items():
            self.columns.setdefault(name, Breakdown()).add(values, *compared, row_weights)
        if self.class_names and n:
            classes, raw, _ = checked[RAW]
            self.classes.add_classes(classes, raw, checked[self.headline].forecasts, row_weights)
        if self._decisions:
            before, after = compared
            self._decisions.add(before.outcomes, before.forecasts, after.forecasts, row_weights)
        for name in self.methods:
            self.summaries[name]._add_scored(scored[name], row_weights, width)

    def add_map(self, frozen: FrozenMap, row: int, model: str = "") -> None:
        """Record the first method's map after `row` rows. `next_map_row` says when one is due."""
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
