import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import positive_data_acceptance

from tests.serve.servers import Process, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Process(tmp_path_factory.mktemp("openapi") / "data")
    yield server
    server.stop()


@pytest.fixture(scope="module")
def description(server):
    return schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())


def test_every_route_keeps_to_its_description(server, description):
    description.validate()
    seen = set()

    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(data=strategies.data())
    def check(cases, data):
        case = data.draw(cases)
        if case.method != "PUT" and case.path_parameters:
            server.http.put(
                f"/v1/streams/{case.path_parameters.get('name')}", json={"window": 0.01}
            )
        # A schema cannot say that a time must be recent, or that a score must suit its stream.
        reply = case.call_and_validate(server.url, excluded_checks=[positive_data_acceptance])
        seen.add((case.operation.label, reply.status_code))

    for result in description.get_all_operations():
        operation = result.ok()
        check(operation.as_strategy())
        if operation.path_parameters:
            check(operation.as_strategy(generation_mode=GenerationMode.NEGATIVE))
    for kind in ("forecasts", "outcomes"):
        assert {(f"POST /v1/streams/{{name}}/{kind}", status) for status in (200, 422)} <= seen


def test_the_status_of_a_stream_that_has_learned_is_as_described(server, description):
    server.create("busy", window=0.2, unreported="negative")
    server.send_biased("a", name="busy")
    eventually(lambda: server.status("busy")["remembered"] == 0)
    operation = description["/v1/streams/{name}"]["GET"]
    operation.Case(path_parameters={"name": "busy"}).call_and_validate(server.url)
