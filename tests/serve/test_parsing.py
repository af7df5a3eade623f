import json

import pytest

from driftcal.serve import events, parsing
from driftcal.serve.errors import RequestError
from driftcal.serve.limits import MAX_EVENTS

FORECAST = {"id": "a", "p": 0.5, "time": 1.5, "segment": "x", "model": 2, "window": "1h"}
FORECAST |= {"context": {"a": 1}, "sample_weight": 2, "sampling_weight": 1.5}
VALID = [
    (events._BINARY["forecasts"], FORECAST),
    (events._BINARY["served"], {**FORECAST, "q": 1}),
    (events._MULTICLASS["served"], {"id": 1, "p": [0.5, 1], "q": [0, 1.0]}),
    (events._BINARY["outcomes"], {"id": 1, "y": True, "time": "2030-01-01"}),
    (events._BINARY["decisions"], {"id": 1, "observed": False, "propensity": 0.5}),
]
SCALARS = ["null", "true", "0", "1", "-1", "1.0", "0.25", "1e999", "NaN", "-Infinity", '""', '"1"']
SCALARS += ['"2h"', '"\\ud800"', f'"{"x" * 1025}"', str(2**63), str(2**64), "1" + "0" * 400]
VALUES = [
    *SCALARS,
    "[]",
    "{}",
    *(f"[1, {v}]" for v in SCALARS),
    *(f'{{"a": {v}}}' for v in SCALARS),
]


def variants(event):
    """Requests whose second event, or whose own fields, are changed in one way."""
    valid = json.dumps(event)
    for field in [*event, "other"]:
        yield json.dumps({"events": [event, {k: v for k, v in event.items() if k != field}]})
        for value in VALUES:
            changed = json.dumps({**event, field: "@"}).replace('"@"', value)
            yield f'{{"events": [{valid}, {changed}]}}'
    for value in VALUES:
        yield from (value, f'{{"events": {value}}}', f'{{"events": [{valid}, {value}]}}')
        for field in ("sender", "sequence", "numbers", "revise", "with_map", "other"):
            yield f'{{"events": [{valid}], "{field}": {value}}}'
    yield json.dumps({"events": [event] * (MAX_EVENTS + 1)})


def result(batch, body):
    try:
        return json.dumps(batch.parse(body.encode()), sort_keys=True)  # It tells 1 from 1.0.
    except RequestError as error:
        return error.status, error.body


@pytest.mark.parametrize(("batch", "event"), VALID)
def test_checking_by_column_changes_no_verdict(batch, event, monkeypatch):
    assert batch._parse_by_column(json.dumps({"events": [event] * 2}).encode())[1].keys() == set(
        event
    )
    for body in variants(event):
        monkeypatch.setattr(parsing, "_MIN_BYTES_BY_COLUMN", 0)
        by_column = result(batch, body)
        monkeypatch.setattr(parsing, "_MIN_BYTES_BY_COLUMN", 2**62)
        assert by_column == result(batch, body), body[:1000]
