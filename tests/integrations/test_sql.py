from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import driftcal
from driftcal.core.maps.margins import MarginMap, MarginScale
from driftcal.integrations.sql import to_sql, to_sql_tables
from tests.integrations import engines
from tests.integrations.maps import (
    BINARY_MAPS,
    INVALID_SCORES,
    ODD_NAME,
    awkward_rows,
    awkward_scores,
    context_map,
    in_python,
)

DIALECTS = [
    "duckdb",
    "sqlite",
    pytest.param("bigquery", marks=pytest.mark.system),  # Translating is slow.
    pytest.param("snowflake", marks=pytest.mark.system),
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
        yield engines.Spark(request.getfixturevalue("session"))
    else:
        with engines.running(dialect) as run:
            yield run


def test_agrees_with_python_at_every_knot_and_gives_null_for_the_rest(run, dialect, binary_map):
    scores = awkward_scores(binary_map)
    if isinstance(run, engines.Translated) and scores.size > 2000:
        pytest.skip("translating this much SQL is slow, and shows nothing more")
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
    name = name.replace(".", "") if dialect == "bigquery" else name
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


def by_expression(run, dialect, frozen, **options):
    return run.select(to_sql(frozen, "p", dialect, **options))


def by_tables(run, dialect, frozen, **options):
    setup, query, _ = to_sql_tables(frozen, "p", dialect, source="log", **options)
    for statement in setup:
        run.execute(statement)
    return run.last_column(query)


def assert_close(forecasts, expected):
    np.testing.assert_allclose(np.array(forecasts, float), expected, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("export", [by_expression, by_tables])
def test_context_agrees_with_python(run, dialect, export):
    frozen = context_map()
    rows = awkward_rows(60 if isinstance(run, engines.Translated) else 400)
    invalid = [None, *INVALID_SCORES, 4 / 3]
    bad_rows = rows.slice(0, len(invalid)).set_column(0, "p", pa.array(invalid, pa.float64()))
    run.load_table(pa.concat_tables([bad_rows, rows]))
    forecasts = export(run, dialect, frozen)
    assert forecasts[: len(invalid)] == [None] * len(invalid)
    assert_close(forecasts[len(invalid) :], in_python(frozen, rows))


@pytest.mark.parametrize("export", [by_expression, by_tables])
def test_columns_may_be_renamed_or_absent_and_curves_of_any_shape(run, dialect, export):
    frozen = context_map([BINARY_MAPS[name]() for name in ("platt", "one knot")], odds=(1, 1, 1))
    rows = awkward_rows(40).drop_columns([ODD_NAME])
    run.load_table(rows.rename_columns({"shop": "entry", "model": "shifts"}))
    columns = {ODD_NAME: None, "shop": "entry", "model": "shifts"}
    assert_close(export(run, dialect, frozen, columns=columns), in_python(frozen, rows))
    forecasts = export(run, dialect, frozen, columns=columns | {"model": None})
    assert_close(forecasts, in_python(frozen, rows.drop_columns("model")))


@pytest.mark.parametrize("column_type", ["DOUBLE PRECISION", "DECIMAL(14, 2)"])
def test_whole_floats_name_the_same_category_as_integers(run, dialect, column_type):
    if isinstance(run, engines.Translated):
        pytest.skip("these engines are told to keep such a column as integers")
    frozen, shops = context_map([BINARY_MAPS["platt"]()]), [3.0, -7.0, 12345678901.0, None]
    shops += [np.nan] * ("DOUBLE" in column_type)
    run.load({"p": [0.3] * len(shops), "shop": shops}, ["DOUBLE PRECISION", column_type])
    columns = dict.fromkeys([*frozen.columns, "model"]) | {"shop": "shop"}
    expected = frozen.calibrate([0.3] * len(shops), context={"shop": shops})
    assert_close(by_expression(run, dialect, frozen, columns=columns), expected)


def test_what_a_live_calibrator_learned_reaches_sql():
    rng = np.random.default_rng(0)
    p, shop, amount = rng.random(6000), rng.integers(0, 40, 6000), rng.exponential(50, 6000)
    live = driftcal.LiveCalibrator(window=10)
    for step, some in enumerate(np.split(np.arange(6000), 6)):
        context = {"shop": shop[some], "amount": amount[some]}
        live.issue(some, p[some], time=step, context=context)
        live.resolve(some, rng.random(1000) < p[some] * (shop[some] % 2), time=step)
    rows = pa.table({"p": p[some], **context})
    expected = live.calibrate(p[some], context=context)
    assert np.abs(expected - live.calibrate(p[some])).max() > 0.05
    with engines.running("duckdb") as run:
        run.load_table(rows)
        for export in (by_expression, by_tables):
            assert_close(export(run, "duckdb", live.freeze(context=True)), expected)


def test_tables_can_be_loaded_twice_and_belong_to_one_map(run, dialect):
    first, second = BINARY_MAPS["auto"](), BINARY_MAPS["steep at both ends"]()
    scores = awkward_scores(first)
    run.load({"p": scores.tolist()}, ["DOUBLE PRECISION"])
    for frozen in (first, first, second):
        assert_close(by_tables(run, dialect, frozen), frozen.calibrate(scores))
    query = to_sql_tables(first, "p", dialect, source="log").query
    assert_close(run.last_column(query), first.calibrate(scores))


def test_margins_of_any_size(run, dialect):
    frozen = MarginMap(MarginScale(-3, 0.01), BINARY_MAPS["auto"]())
    margins = [-np.inf, -1e308, -3.5, -3.12, -3.01, -3.0, -2.95, 1e-320, 1e308, np.inf]
    forecasts = run(to_sql(frozen, "p", dialect), [None, np.nan, *margins])
    assert forecasts[:2] == [None, None]
    assert_close(forecasts[2:], frozen.calibrate(margins))


@pytest.mark.parametrize("export", [by_expression, by_tables])
def test_margins_with_context(run, dialect, export):
    scale, frozen, rows = MarginScale(0.3, 0.05), context_map(), awkward_rows(100)
    run.load_table(rows)
    expected = in_python(frozen, rows, scale.probabilities(rows["p"].to_numpy()))
    assert_close(export(run, dialect, MarginMap(scale, frozen)), expected)


def test_a_value_that_sql_cannot_hold_is_left_out_with_a_warning():
    frozen = context_map([BINARY_MAPS["platt"]()])
    frozen.terms[0].keys[0][:2] = ["a\0b", "\ud800"]
    with pytest.warns(UserWarning, match="NUL"):
        assert b"\0" not in to_sql(frozen, "p").encode()


@pytest.mark.system
def test_postgres_has_little_to_compile():
    """The JIT compiler's time grows with the operators in the plan, which its cost counts."""
    with engines.running("postgres") as run:
        run.load({"p": [0.3]}, ["float8"])
        run.execute("ANALYZE log")
        query = f"SELECT {to_sql(BINARY_MAPS['auto'](), 'p', 'postgres')} FROM log"
        ((plan,),) = run.execute(f"EXPLAIN (FORMAT JSON) {query}")
    assert (plan[0]["Plan"]["Total Cost"] - 1.01) / 0.0025 < 30


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": {"shops": "a"}}, ValueError, "'shops', but the map's columns are"),
        ({"columns": {"shop": 3}}, TypeError, r"columns\['shop'\] is 3"),
        ({"columns": ["shop"]}, TypeError, "must be a dict"),
        ({"source": "shop."}, ValueError, "source is 'shop.'"),
        ({"prefix": None}, TypeError, "prefix is None"),
    ],
)
def test_bad_names_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        to_sql_tables(context_map([BINARY_MAPS["platt"]()]), "p", **{"source": "log"} | options)


@pytest.mark.parametrize("column_type", ["TEXT", "REAL", ""])
def test_sqlite_text_is_a_score_only_if_it_spells_one(column_type):
    frozen = BINARY_MAPS["auto"]()
    values = ["0.3", "3e-1", "", "NaN", "n/a", "0.3%", b"0.3"]
    with engines.running("sqlite") as run:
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
        (None, "a.b", "bigquery", ValueError, "cannot hold a dot"),
        (None, 3, "duckdb", TypeError, "column is 3"),
        (None, "${p}", "spark", ValueError, "Spark expands"),
    ],
)
def test_refusals_name_their_cause(frozen, column, name, error, message):
    with pytest.raises(error, match=message):
        to_sql(frozen or BINARY_MAPS["untrained"](), column, name)


def shops_map(*names):
    """A map with enough shops for a look-up table, and the SQL's arguments for it."""
    known = context_map([BINARY_MAPS["platt"]()])
    keys = [*names, *known.terms[1].keys[0][len(names) :]]
    frozen = replace(known, terms=[replace(known.terms[1], keys=[keys])])
    return frozen, dict.fromkeys([*frozen.columns, "model"]) | {"shop": "shop"}


@pytest.mark.parametrize("export", [by_expression, by_tables])
def test_names_match_exactly_whatever_the_columns_collation_or_padding(run, dialect, export):
    shops = ["ab  ", "AB  ", "Ab  ", "abcd"]
    frozen, columns = shops_map("ab  ", "AB  ", "abcd")
    kinds = {"postgres": "char(4)", "spark": "STRING COLLATE UTF8_LCASE"}
    kinds |= dict.fromkeys(["duckdb", "sqlite"], "TEXT COLLATE NOCASE")
    run.load({"p": [0.3] * 4, "shop": shops}, ["DOUBLE PRECISION", kinds.get(dialect, "TEXT")])
    expected = frozen.calibrate([0.3] * 4, context={"shop": shops})
    assert len(set(expected)) == 4
    assert_close(export(run, dialect, frozen, columns=columns), expected)


def test_the_longest_prefix_works_and_a_longer_one_is_refused(run, dialect):
    frozen = BINARY_MAPS["auto"]()
    run.load({"p": [0.3]}, ["DOUBLE PRECISION"])
    assert_close(by_tables(run, dialect, frozen, prefix="x" * 50), [frozen.calibrate(0.3)])
    with pytest.raises(ValueError, match="63 bytes"):
        to_sql_tables(frozen, "p", "postgres", source="log", prefix="é" * 26)
