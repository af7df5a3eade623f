"""Every released name, signature, flag and route is still there."""

import json

import pytest

from tests import released

RECORDS = [json.loads(path.read_text()) for path in released.RECORDS.glob("released-*.json")]
every_release = pytest.mark.parametrize("record", RECORDS)
REMOVED = {"LiveCalibrator.honour"}  # The changelog gives the upgrade step of each.
CHANGED = {
    (".client", "Stream"),  # Only `Client.stream` makes one.
    (".integrations.spark", "update"),  # Two defaults became None, with the same effect.
}


def takes_the_same_calls(old, new):
    """Parameters keep their names, places and defaults, and any new one is optional."""
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("POSITIONAL"):
            now = new[place] if place < len(new) and "POSITIONAL" in new[place][1] else None
            if now is None or (kind != "POSITIONAL_ONLY" and now[:2] != [name, kind]):
                return False
        else:
            now = next((each for each in new if each[0] == name), None)
        if now is None or default not in ("required", now[2]):
            return False
    added = (p for p in new[len(old) :] if p[0] not in {name for name, *_ in old})
    return all(default != "required" or kind.startswith("VAR") for _, kind, default in added)


@every_release
@pytest.mark.parametrize("module", released.MODULES)
def test_names_and_signatures(record, module):
    if module.endswith("spark"):
        pytest.importorskip("pyspark")
    old = record["modules"].get(f"driftcal{module}", {})  # It may be newer than the release.
    old = {name: each for name, each in old.items() if name not in REMOVED}
    new = released.names_of(f"driftcal{module}")
    assert sorted(old.keys() - new.keys()) == []
    held = [name for name in old if old[name] and (module, name) not in CHANGED]
    assert [name for name in held if not takes_the_same_calls(old[name], new[name] or [])] == []


@every_release
def test_flags_and_routes(record):
    assert sorted(set(record["flags"]) - set(released.flags())) == []
    assert sorted(set(record["routes"]) - set(released.routes())) == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (lambda p, bins=20, *, more=None: 0, True),
        (lambda p, bins=10: 0, False),
        (lambda scores, bins=20: 0, False),
        (lambda p, *, bins=20: 0, False),
        (lambda p, bins=20, *, more: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(new, is_kept):
    old = released.parameters_of(lambda p, bins=20: 0)
    assert takes_the_same_calls(old, released.parameters_of(new)) == is_kept
