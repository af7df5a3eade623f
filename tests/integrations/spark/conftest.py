import importlib

import pyarrow as pa
import pytest


@pytest.fixture(scope="session")
def spark():
    """The module under test, which cannot be imported without pyspark."""
    return importlib.import_module("driftcal.integrations.spark")


@pytest.fixture(scope="session")
def frame(session):
    """Makes a DataFrame from a dictionary of columns, spread over the executors."""
    return lambda columns, parts=2: session.createDataFrame(pa.table(columns)).repartition(parts)
