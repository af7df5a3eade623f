import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from driftcal import Tally
from driftcal.core import grid

rows = st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 0.5, 1]), st.integers(0, 9)))


def tally_of(some_rows):
    return Tally.of(*np.reshape(some_rows, (-1, 3)).T)


def columns(tally):
    return [tally.weight, tally.positives, tally.score_sum]


@given(rows, rows, rows)
def test_tallies_add_like_their_rows(a, b, c):
    whole = tally_of(a + b + c)
    for total in (sum(map(tally_of, (c, a, b))), tally_of(a) + (tally_of(b) + tally_of(c))):
        assert total.n_rows == whole.n_rows
        assert_allclose(columns(total), columns(whole))
    assert whole + tally_of([]) == whole == pickle.loads(pickle.dumps(whole))


def test_cells_follow_the_written_definition_on_and_beside_every_edge():
    p = np.concatenate([grid.EDGES, np.nextafter(grid.EDGES, 0), np.nextafter(grid.EDGES, 1)])
    above, below = (np.searchsorted(grid.EDGES, p, side) - 1 for side in ("right", "left"))
    cells = np.where(p <= 0.5, above, below)
    assert_allclose(Tally.of(p, p, p).weight, np.bincount(cells, p, 186), rtol=1e-15)
    assert Tally.of(-0.0, 0).weight[0] == 1


def test_a_tally_cannot_be_changed_through_its_columns():
    tally = Tally.of([0.3], [1])
    tally.weight[:] = 9
    assert tally.weight.sum() == 1


@pytest.mark.parametrize(
    ("column", "value", "name"),
    [(0, -1, "weight"), (0, np.nan, "weight"), (1, 2, "positives"), (2, 0.9, "score_sum")],
)
def test_impossible_sums_are_refused(column, value, name):
    sums = columns(Tally.of([0.3], [1]))
    cell = sums[0].argmax()
    sums[column][cell] = value
    with pytest.raises(ValueError, match=rf"{name}\[{cell}\] is"):
        Tally(*sums, n_rows=1)
