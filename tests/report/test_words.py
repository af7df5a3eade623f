import math

import pytest

from driftcal.report.words import number, percent, shortened


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.00012345, "0.000123"),
        (0.9996, "1.00"),
        (12345.6, "12,346"),
        (-2.5, "\N{MINUS SIGN}2.50"),
        (3e20, "3.0e+20"),
        (1e-17, "0"),
        (math.inf, "∞"),
        (math.nan, "\N{EN DASH}"),
    ],
)
def test_numbers(value, text):
    assert number(value) == text


def test_percentages():
    assert [percent(share) for share in (0.041, 0.1084, 0.00052)] == ["4.1%", "10.8%", "0.052%"]


def test_names_are_cut_to_their_width_on_screen():
    assert shortened("abcd", 4) == "abcd"
    assert shortened("abcde", 4) == "abc…"
    assert shortened("東京都渋谷", 6) == "東京…"
    assert shortened("a\nb\N{RIGHT-TO-LEFT OVERRIDE}c") == "a b c"
