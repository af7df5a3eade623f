import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("extra", "library"),
    [("sklearn", "sklearn"), ("river", "river"), ("onnx", "onnx"), ("spark", "pyspark")],
)
def test_a_missing_library_names_its_extra(monkeypatch, extra, library):
    for name in {library, *(name for name in sys.modules if name.startswith(f"{library}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"driftcal.integrations.{extra}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"driftcal.integrations.{extra}")
