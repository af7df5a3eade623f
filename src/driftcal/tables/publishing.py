"""Publishing numbered maps to a folder, as JSON and SQL."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.state.atomic import writing
from driftcal.core.state.remote import Place, Remote
from driftcal.export.pieces import unscaled
from driftcal.export.sql import to_sql
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import Columns

_NUMBERED = re.compile(r"map-(\d+)\.json")
_LATEST_GOAL = re.compile(r"(goal-[a-z0-9_-]+)-latest\.sql")


def publish_map(
    calibrator: Any,
    folder: Place,
    columns: Columns,
    dialect: str,
    check: Callable[[], None] = lambda: None,
) -> int:
    """Publish a calibrator's map, unless it equals the latest, and return its number.

    Each file is written atomically. A number exists once its JSON does, which is written last, so
    the next run completes or skips whatever an interrupted one leaves.

    Args:
        check: Raises if another job has replaced the state, so that this stale map is dropped.
    """
    texts = {}
    if isinstance(calibrator, LiveCalibrator):
        frozen: FrozenMap = calibrator.freeze(context=True)
        findings = [finding.to_dict() for finding in calibrator.findings()]
        texts["findings-{}.json"] = json.dumps(findings, indent=2)
    else:
        frozen = calibrator.freeze()
    frozen = columns.with_margin_scale(frozen)
    if calibrator.inputs == "binary":
        texts |= sql_files(frozen, columns, dialect)
    texts["map-{}.json"] = frozen.to_json()
    contents = {name: f"{text}\n".encode() for name, text in texts.items()}
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    number = _last_number(folder)
    if any(_read(folder / name.format(f"{number:06}")) != c for name, c in contents.items()):
        is_taken = False
        while not is_taken:
            check()
            number += 1
            is_taken = all(
                _create(folder / n.format(f"{number:06}"), c) for n, c in contents.items()
            )
    copied, newest = 0, number
    while copied != newest:  # Another job may publish meanwhile.
        for name in contents:
            content = _read(folder / name.format(f"{newest:06}"))
            if content and content != _read(latest := folder / name.format("latest")):
                with writing(latest) as file:
                    file.write(content)
        copied, newest = newest, _last_number(folder)
    for name in [path.name for path in folder.iterdir()]:
        goal = _LATEST_GOAL.fullmatch(name)  # A removed goal must not keep a latest file.
        if goal and _read(folder / f"{goal[1]}-{newest:06}.sql") is None:
            (folder / name).unlink()
    return number


def sql_files(frozen: FrozenMap, columns: Columns, dialect: str) -> dict[str, str]:
    """SQL for the forecast and for each goal, by file name with `{}` for the map's number."""
    # SQL must not take a column of percentages or logits for one of probabilities.
    is_fit = columns.scale == "probabilities" or isinstance(frozen, MarginMap)
    column = columns.score[0] if is_fit else "probability"
    inner = unscaled(frozen)
    goals = inner.thresholds if isinstance(inner, ContextMap) else {}
    names = {"map-{}.sql": None} | {f"goal-{goal}-{{}}.sql": goal for goal in goals}
    return {
        name: to_sql(frozen, column, dialect, columns=columns.renames(frozen), goal=goal)
        for name, goal in names.items()
    }


def _last_number(folder: Place) -> int:
    matches = (_NUMBERED.fullmatch(path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


def _read(place: Place) -> bytes | None:
    with suppress(FileNotFoundError):
        return place.read_bytes()
    return None


def _create(place: Place, content: bytes) -> bool:
    """Create a file unless it exists, and return whether it holds this content."""
    if isinstance(place, Remote):
        with suppress(FileExistsError):
            place.put(content, "create")
    elif not place.exists():
        with writing(place) as file:
            file.write(content)
    return _read(place) == content
