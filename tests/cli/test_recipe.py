"""The nightly recipe runs from start to end, and prints what it shows."""

import pytest

from tests import test_docs

pytestmark = pytest.mark.slow


def test_the_nightly_recipe(tmp_path, monkeypatch, capsys):
    page = test_docs.ROOT / "docs/recipes/nightly.md"
    test_docs.test_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys)
