import pytest

from tests.integrations.maps import BINARY_MAPS


@pytest.fixture(params=BINARY_MAPS)
def binary_map(request):
    return BINARY_MAPS[request.param]()


@pytest.fixture(scope="session")
def session(tmp_path_factory):
    """One Spark for every test, with two real executors."""
    import pyspark
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        # Generated code that is too large must fail, not fall back to something slower.
        "spark.sql.codegen.fallback": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_HOME", pyspark.__path__[0])
        patch.setenv("PYSPARK_PYTHON", "false")  # A row that passes through Python fails the job.
        builder = SparkSession.builder.master("local-cluster[2,1,1024]").config(map=settings)
        with builder.getOrCreate() as session:
            yield session
