"""Operator actions, such as exclusions. They are logged and replayed like events."""

from contextlib import suppress
from typing import Any

from driftcal.core.names import name_of
from driftcal.live import LiveCalibrator
from driftcal.report.words import moment
from driftcal.serve.store.schema import Action

REFITTING = ("exclude", "withdraw", "configure", "erase")
"""The actions that refit the model, and so are slow to replay."""


def apply(
    live: LiveCalibrator, action: Action, arguments: dict[str, Any], now: float
) -> dict[str, Any]:
    """Apply an action, and return the fields that it adds to the response."""
    match action:
        case "exclude":
            return {"exclusion": live.exclude(**arguments, time=now).to_dict()}
        case "withdraw":
            return _withdraw(live, now, **arguments)
        case "configure":
            live.configure(**arguments, time=now)
        case "erase":
            live.erase(**arguments, time=now)
        case "select":
            return {"ids": live.select(**arguments).tolist()}
        case "pin" | "unpin":  # The calibrator's audit trail saves, moves and erases these too.
            live._note(live._entry(arguments["reason"], now), action, map=arguments["map"])
    return {}


def with_former_names(live: LiveCalibrator, values: dict[str, Any]) -> list[tuple[str, str]]:
    """The (column, value) pairs to erase, also under the columns' names in older maps."""
    pairs = [(column, name_of(value, column)) for column, value in values.items()]
    renames = [change.details.get("rename", {}) for change in live.changes()]
    found = set(pairs)
    for names in filter(None, reversed(renames)):
        earlier = {new: old for old, new in names.items()}
        pairs = [(earlier.get(column, column), value) for column, value in pairs]
        found.update(pairs)
    return sorted(found)


def _withdraw(live: LiveCalibrator, now: float, id: int, reason: str | None) -> dict[str, Any]:
    start_times = {each.id: each.span[0] for each in live.exclusions()}
    with suppress(RuntimeWarning):  # Under -W error it is raised, once the call has taken effect.
        live.withdraw(id, reason, time=now)
    if live.settled is None or start_times[id] >= live.settled:
        return {}
    return {"warning": f"its forecasts from before {moment(live.settled)} stay unlearned"}
