"""Erasing context values from a folder of published maps."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.maps.margins import MarginMap
from driftcal.core.state.atomic import writing
from driftcal.core.state.remote import Place
from driftcal.export.pieces import unscaled
from driftcal.export.sql.dialects import DIALECTS
from driftcal.live.calibrator import LiveCalibrator
from driftcal.tables.columns import Columns
from driftcal.tables.publishing import sql_files

_PUBLISHED = re.compile(r"(map|findings|goal-[a-z0-9_-]+)-(?P<tag>\d+|latest)\.(sql|json)")

Erased = Collection[tuple[str, str]]
"""Pairs of a column and a value."""


def with_former_names(live: LiveCalibrator, values: Mapping[str, str]) -> Erased:
    """Each column and value, also under the column's earlier names, which older maps use."""
    pairs = set(values.items())
    for change in reversed(live.changes()):
        for old, new in change.details.get("rename", {}).items():
            pairs |= {(old, value) for column, value in pairs if column == new}
    return pairs


def erase_from_maps(folder: Place, erased: Erased, columns: Columns, dialect: str | None) -> int:
    """Rewrite or delete the published files that hold these values, and return how many.

    Nothing is written until every file has been checked. Each map's JSON is written after its SQL,
    so that the next run completes an interrupted one.
    """
    by_tag: dict[str, list[str]] = {}
    for name in sorted(path.name for path in folder.iterdir()):
        if match := _PUBLISHED.fullmatch(name):
            by_tag.setdefault(match["tag"], []).append(name)
    if not by_tag:
        raise ValueError(f"{folder} holds no published maps")
    changes: dict[Place, str | None] = {}
    for tag, names in by_tag.items():
        texts = {name: (folder / name).read_bytes().decode() for name in names}
        new: Mapping[str, str | None] = dict.fromkeys(texts)  # Delete a killed job's files.
        if f"map-{tag}.json" in texts:
            new = _without(texts, tag, erased, columns, dialect)
        changes |= {folder / name: text for name, text in new.items() if text != texts[name]}
    for path, text in changes.items():
        if text is None:
            path.unlink()
        else:
            with writing(path) as file:
                file.write(text.encode())
    return len(changes)


def _without(
    texts: dict[str, str], tag: str, erased: Erased, columns: Columns, dialect: str | None
) -> dict[str, str]:
    new = {}
    if (name := f"findings-{tag}.json") in texts:
        kept = [f for f in json.loads(texts[name]) if f["where"].items().isdisjoint(erased)]
        new[name] = f"{json.dumps(kept, indent=2)}\n"
    before = FrozenMap.from_json(texts[name := f"map-{tag}.json"])
    inner = unscaled(before)
    if not isinstance(inner, ContextMap):
        return new
    for column, value in erased:
        inner = inner.without(column, value)
    after = replace(before, then=inner) if isinstance(before, MarginMap) else inner
    if after.to_json() == before.to_json():
        return new
    if old := texts.get(f"map-{tag}.sql"):
        # The dialect is not recorded, so find the one that reproduces the text.
        matching = (
            each
            for each in DIALECTS
            for frozen in (before, after)
            if old == sql_files(frozen, columns, each)["map-{}.sql"] + "\n"
        )
        if not (engine := next(matching, dialect)):
            raise ValueError(
                f"the engine of map-{tag}.sql cannot be inferred: name it with --dialect"
            )
        files = {n.format(tag): f"{sql}\n" for n, sql in sql_files(after, columns, engine).items()}
        new |= {n: sql for n, sql in files.items() if n in texts}
    return new | {name: f"{after.to_json()}\n"}
