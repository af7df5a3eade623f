"""The JSON form's schema, and the evaluator in JavaScript held to its test vectors."""

import dataclasses
import json
import subprocess
from pathlib import Path

import jsonschema_rs
import numpy as np
import pytest

import driftcal
from driftcal.cli import main
from driftcal.core.maps import shapes
from driftcal.core.maps.margins import MarginMap, MarginScale
from driftcal.core.maps.vectors import vectors_of
from tests.integrations.maps import BINARY_MAPS, context_map

ROOT = Path(__file__).parents[2]
SCHEMA = jsonschema_rs.validator_for(json.loads((ROOT / "docs/json-map.schema.json").read_text()))


def softmax_map(takes):
    experts = [0.3, 0.7], [0.5, 2.0], [1.0, 4.0], [0.2, 1.0], [[0, 1, -1], [2, 0, 0.5]]
    return shapes.SoftmaxMap(takes, *experts, 1e-4, np.array([1, 2, 0.5]), ("a", "b", "c"))


MAPS = BINARY_MAPS | {
    "logits": lambda: softmax_map("logits"),
    "probabilities": lambda: softmax_map("probabilities"),
    "temperature": lambda: shapes.SoftmaxMap.of_temperature("probabilities", 2.0),
    "margins": lambda: MarginMap(MarginScale(3, 40), shapes.LogisticMap(0.3, 1)),
    "margins of classes": lambda: MarginMap(MarginScale(0, 9), softmax_map("probabilities")),
    "context": context_map,
    "limits": lambda: dataclasses.replace(
        context_map(), limits=(0.5, 2), thresholds={"block": 0.9, "none": np.inf}
    ),
    "context and classes": lambda: context_map([softmax_map("logits")], (1, 1, 1), classes=3),
}


@pytest.mark.parametrize("name", MAPS)
def test_the_schema_takes_every_map_and_no_field_more_or_less(name):
    saved = json.loads(MAPS[name]().to_json())
    SCHEMA.validate(saved)
    assert not SCHEMA.is_valid(saved | {"format": 2})
    assert not SCHEMA.is_valid(saved | {"more": 1})
    for field in saved.keys() - {"labels", "limits", "thresholds"}:
        assert not SCHEMA.is_valid({key: saved[key] for key in saved.keys() - {field}})


def check(file):
    script = ROOT / "examples/check-vectors.mjs"
    return subprocess.run(["node", script, file], capture_output=True, text=True)


@pytest.mark.system
@pytest.mark.parametrize("name", MAPS)
def test_javascript_gives_the_same_forecasts(name, tmp_path):
    driftcal.save(MAPS[name](), state := tmp_path / "state")
    file = tmp_path / "vectors.json"
    assert main(["export", str(state), "--test-vectors", "--out", str(file)]) == 0
    ran = check(file)
    assert "cases agree" in ran.stdout, ran.stderr


@pytest.mark.system
def test_the_vectors_catch_a_number_on_the_wrong_side_of_an_edge(tmp_path):
    vectors = json.loads(vectors_of(context_map()))
    (term,) = (term for term in vectors["map"]["terms"] if term["columns"] == ["amount"])
    term["edges"] = np.nextafter(term["edges"], np.inf).tolist()
    (file := tmp_path / "vectors.json").write_text(json.dumps(vectors))
    assert '"amount"' in check(file).stderr
