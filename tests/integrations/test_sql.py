import numpy as np
import pytest

import driftcal
from driftcal.integrations.sql import to_sql
from tests.integrations import engines
from tests.integrations.maps import BINARY_MAPS, INVALID_SCORES, awkward_scores

DIALECTS = [
    "duckdb",
    "sqlite",
    pytest.param("postgres", marks=pytest.mark.system),
    pytest.param("spark", marks=pytest.mark.system),
]
SHAPES = ["auto", "mwu", "platt"]


@pytest.fixture(scope="module", params=DIALECTS)
def dialect(request):
    return request.param


@pytest.fixture(scope="module")
def run(request, dialect):
    if dialect == "spark":
        yield engines.through_spark(request.getfixturevalue("session"))
    else:
        with getattr(engines, f"run_{dialect}")() as run:
            yield run


def test_agrees_with_python_at_every_knot_and_gives_null_for_the_rest(run, dialect, binary_map):
    scores = awkward_scores(binary_map)
    invalid = [None, *map(float, INVALID_SCORES)]
    results = run(to_sql(binary_map, "p", dialect), [*invalid, *scores.tolist()])
    assert results[: len(invalid)] == [None] * len(invalid)
    forecasts = np.array(results[len(invalid) :])
    np.testing.assert_allclose(forecasts, binary_map.calibrate(scores), rtol=1e-12, atol=1e-15)
    assert ((forecasts >= 0) & (forecasts <= 1)).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("column_type", "scores"),
    [
        ("INTEGER", [0, 1]),
        ("DECIMAL(6, 5)", [0, 0.00001, 0.07, 0.29, 1]),
        ("REAL", np.float32([1e-30, 0.07, 0.29, 0.999999]).tolist()),
    ],
)
def test_any_numeric_column_gives_doubles(run, dialect, shape, column_type, scores):
    frozen = BINARY_MAPS[shape]()
    forecasts = run(to_sql(frozen, "p", dialect), scores, column_type)
    assert {type(forecast) for forecast in forecasts} == {float}
    np.testing.assert_allclose(forecasts, frozen.calibrate(scores), rtol=1e-12)


@pytest.mark.parametrize(
    "name",
    ["select", "I", "1 day.p", "a\"b`c'd\\", "p) FROM log; DROP TABLE log; --", "größe\n[p]"],
)
def test_a_column_name_stays_a_name(run, dialect, name):
    frozen = BINARY_MAPS["mwu"]()
    forecasts = run(to_sql(frozen, name, dialect), [0.3], name=name)
    assert forecasts == [pytest.approx(frozen.calibrate(0.3))]


def test_a_misspelt_column_is_an_error(run, dialect):
    with pytest.raises(Exception, match="misspelt"):
        run(to_sql(BINARY_MAPS["platt"](), "misspelt", dialect), [0.3])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_expression_needs_no_brackets(run, dialect, shape):
    frozen = BINARY_MAPS[shape]()
    odds = run(f"1 / {to_sql(frozen, 'p', dialect)} - 1", [0.3])
    assert odds == [pytest.approx(1 / frozen.calibrate(0.3) - 1)]


@pytest.mark.parametrize("column_type", ["TEXT", "REAL", ""])
def test_sqlite_text_is_a_score_only_if_it_spells_one(column_type):
    frozen = BINARY_MAPS["auto"]()
    values = ["0.3", "3e-1", "", "NaN", "n/a", "0.3%", b"0.3"]
    with engines.run_sqlite() as run:
        forecasts = run(to_sql(frozen, "p", "sqlite"), values, column_type)
    assert forecasts == [pytest.approx(frozen.calibrate(0.3))] * 2 + [None] * 5


@pytest.mark.parametrize(
    ("frozen", "column", "name", "error", "message"),
    [
        (driftcal.AutoCalibrator(), "p", "duckdb", TypeError, r"pass calibrator.freeze\(\)"),
        (driftcal.OnlineTemperatureScaling().freeze(), "p", "duckdb", ValueError, "multiclass"),
        (None, "p", "mysql", ValueError, "dialect is 'mysql'.*'postgres'"),
        (None, "", "duckdb", ValueError, "column is ''"),
        (None, "a\0b", "sqlite", ValueError, "NUL"),
        (None, 3, "duckdb", TypeError, "column is 3"),
        (None, "${p}", "spark", ValueError, "Spark expands"),
    ],
)
def test_refusals_name_their_cause(frozen, column, name, error, message):
    with pytest.raises(error, match=message):
        to_sql(frozen or BINARY_MAPS["untrained"](), column, name)
