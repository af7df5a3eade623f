import pickle

import numpy as np
import pytest

from driftcal.core.maps.shapes import LogisticMap, SoftmaxMap
from driftcal.evaluate import groups
from driftcal.evaluate.record import MAX_MAPS, PROBES, RAW, ReplayRecord, map_curve
from tests.metrics import samples

START = np.datetime64("2024-01-01T00:00:00", "s")


def recorded(rows, cuts=()):
    """A log of one row a second, cut into chunks."""
    y, p = samples.binary(rows)
    w, segment = samples.repeats(rows), np.random.default_rng(2).choice(list("edcba"), rows)
    record = ReplayRecord(["half"])
    for part in np.split(np.arange(rows), cuts):
        forecasts = {RAW: p[part], "half": p[part] / 2}
        record.add(y[part], forecasts, w[part], START + part, {"segment": segment[part]})
    return record, (y, p, w, segment)


@pytest.mark.parametrize("rows", [3, 512, 513, 1024, 5000])
def test_blocks_hold_the_sums_and_times_of_their_rows(rows):
    record, (y, p, w, _) = recorded(rows)
    edges, blocks = record.timeline.edges, record.timeline.blocks("half")
    assert min(rows, 257) <= len(blocks) <= 512
    losses = -np.log(np.where(y, p / 2, 1 - p / 2))
    for field, values in zip(groups.FIELDS, (1, y, p / 2, (y - p / 2) ** 2, losses), strict=True):
        assert blocks[field] == pytest.approx(np.add.reduceat(w * values, edges[:-1]))
    assert np.array_equal(record.timeline.times, START + np.minimum(edges, rows - 1))


def test_chunking_changes_no_bit():
    whole, _ = recorded(5000)
    cut, _ = recorded(5000, [0, 1, 511, 512, 513, 513, 2049, 4096, 4999])
    assert cut.columns["segment"].lines == whole.columns["segment"].lines
    np.testing.assert_allclose(*(each.columns["segment"].sums[:, :5] for each in (cut, whole)))
    assert np.array_equal(cut.timeline.times, whole.timeline.times)
    for name in whole.methods:
        assert np.array_equal(cut.timeline.blocks(name), whole.timeline.blocks(name))
        assert cut.summaries[name].ece == whole.summaries[name].ece


def test_its_size_does_not_grow_with_the_rows():
    small, large = (len(pickle.dumps(recorded(rows)[0])) for rows in (1000, 200_000))
    assert large < small + 100


def test_segments_hold_the_sums_of_their_rows():
    record, (y, p, w, segment) = recorded(2000, [700])
    breakdown = record.columns["segment"]
    for name, line in breakdown.lines.items():
        terms = np.array([y * 0 + 1, y, p, p / 2, (y - p) ** 2, (y - p / 2) ** 2])
        assert breakdown.sums[:, line].sum(axis=0) == pytest.approx(terms @ (w * (segment == name)))


def test_values_past_the_limit_are_pooled():
    n = groups.MAX_VALUES + 7
    record, p = ReplayRecord(["same"]), np.full(n, 0.5)
    for _ in range(2):
        record.add(p, {RAW: p, "same": p}, columns={"shop": np.arange(n).astype(str)})
    breakdown = record.columns["shop"]
    assert list(breakdown.lines)[-2:] == ["9999", groups.OTHER_VALUES]
    assert breakdown.sums[:, 9999:10_001, groups.WEIGHT].sum(axis=0).tolist() == [2, 14]


def test_classes_hold_their_counts_and_forecasts():
    (y, p), w = samples.multiclass(500), samples.repeats(500)
    record = ReplayRecord(["even"], class_names=list("abcd"))
    record.add(y, {RAW: p, "even": np.full_like(p, 0.25)}, w)
    sums = record.classes.sums.sum(axis=0)
    assert sums[:, groups.OBSERVED] == pytest.approx(np.bincount(y, w))
    assert sums[:, groups.EXPECTED] == pytest.approx(w @ p)
    assert record.summaries["even"].log_loss == pytest.approx(np.log(4))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"forecasts": {RAW: [0.5, 0.5], "half": [0.5, np.nan]}}, "nan"),
        ({"forecasts": {RAW: [0.5, 0.5], "half": np.full((2, 2), 0.5)}}, "4 values for 2 rows"),
        ({"times": np.zeros(3)}, "times has 3 values"),
        ({"columns": {"shop": np.zeros(3)}}, "shop has 3 values"),
    ],
)
def test_a_refused_chunk_leaves_no_trace(fault, message):
    record, _ = recorded(10)
    before = pickle.dumps(record)
    with pytest.raises(ValueError, match=message):
        record.add([0, 1], **{"forecasts": {RAW: [0.5, 0.5], "half": [0.5, 0.5]}, **fault})
    assert pickle.dumps(record) == before


@pytest.mark.parametrize("rows", [1000, 77_700, 10**6])
def test_a_few_maps_are_kept_from_all_through_the_log(rows):
    record = ReplayRecord(["any"])
    for row in range(10, rows + 1, 10):
        if row >= record.next_map_row or row == rows:
            record.add_map(LogisticMap(1.0, row / rows), row)
    assert 5 <= len(record.maps) <= MAX_MAPS
    assert np.diff([0, *record.maps]).max() < rows / 3
    assert np.array_equal(record.maps[rows], LogisticMap(1.0, 1.0).calibrate(PROBES))


@pytest.mark.parametrize("takes", ["logits", "probabilities"])
def test_a_multiclass_map_is_drawn_for_one_class_against_even_others(takes):
    own, others = np.sqrt(PROBES), 49 * np.sqrt((1 - PROBES) / 49)
    curve = map_curve(SoftmaxMap.of_temperature(takes, 2.0), 50)
    assert curve == pytest.approx(own / (own + others))
