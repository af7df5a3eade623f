"""What an operator's calls do to a calibrator. They are logged, and replayed, like events."""

from contextlib import suppress
from typing import Any

from driftcal.core.names import name_of
from driftcal.live import LiveCalibrator
from driftcal.report.words import moment
from driftcal.serve.store.schema import Action

RELEARNING = ("exclude", "withdraw", "configure", "erase")


def apply(
    live: LiveCalibrator, action: Action, arguments: dict[str, Any], now: float
) -> dict[str, Any]:
    """Make a call, and return what its reply has to say."""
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
        case "pin" | "unpin":  # In the same trail, they are saved, moved and erased with the rest.
            live._note(live._entry(arguments["reason"], now), action, map=arguments["map"])
    return {}


def under_all_names(live: LiveCalibrator, values: dict[str, Any]) -> list[tuple[str, str]]:
    """Each column and value, also under the names that the column has in older maps."""
    pairs = [(column, name_of(value, column)) for column, value in values.items()]
    renames = [change.details.get("rename", {}) for change in live.changes()]
    found = set(pairs)
    for names in filter(None, reversed(renames)):
        earlier = {new: old for old, new in names.items()}
        pairs = [(earlier.get(column, column), value) for column, value in pairs]
        found.update(pairs)
    return sorted(found)


def _withdraw(live: LiveCalibrator, now: float, id: int, reason: str | None) -> dict[str, Any]:
    starts = {each.id: each.span[0] for each in live.exclusions()}
    with suppress(RuntimeWarning):  # Under -W error it is raised, once the call has taken effect.
        live.withdraw(id, reason, time=now)
    if live.settled is None or starts[id] >= live.settled:
        return {}
    return {"warning": f"its forecasts from before {moment(live.settled)} stay unlearned"}
