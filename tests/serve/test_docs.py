import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from driftcal.serve.pages.curl import routes_of
from tests import test_docs
from tests.serve.servers import forecasts
from tests.test_docs import BLOCK, assert_printed, promised_by

ROOT = Path(__file__).parents[2]


def shell_blocks(name):
    return re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.DOTALL)


@pytest.mark.system  # It needs curl.
def test_the_manual_runs_and_prints_what_it_shows(launch, start, tmp_path):
    server = launch(tmp_path / "streams")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    starting, *blocks = shell_blocks("service.md")
    blocks += [block for block in shell_blocks("fleet.md") if "VACUUM INTO" in block]
    assert "driftcal serve --data streams --port 8000" in starting
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command, shown in re.findall(r"^([^#\n].*)\n(?:# (.*)\n)?", "".join(blocks), re.MULTILINE):
        printed = subprocess.check_output(
            command.replace("localhost:8000", server.url),
            shell=True,
            cwd=tmp_path,
            env={**os.environ, "PATH": path, "no_proxy": "*"},
            text=True,
        )
        pattern = ".*".join(map(re.escape, shown.split("…")))
        assert not shown or re.fullmatch(pattern, printed.strip()), command
    assert server.issue(forecasts("a", 0.3), "demo") == pytest.approx([0.1], abs=0.02)
    assert start(tmp_path / "backup").status("demo")["issued"] == 1003


def test_the_client_examples_run_and_print_what_they_show(launch, tmp_path, monkeypatch, capsys):
    server, names = launch(token="sesame"), {}
    server.create("fraud", window="72h", unreported="negative")
    monkeypatch.setenv("DRIFTCAL_TOKEN", "sesame")
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall((ROOT / "docs/service.md").read_text(encoding="utf-8"))
    assert blocks
    for _, code, _ in blocks:
        exec(code.replace("http://localhost:8000", server.url), names)
        assert_printed(promised_by(code) or "...", capsys.readouterr().out)
    assert server.status("fraud")["resolved"] == 1


@pytest.mark.system  # It needs curl.
@pytest.mark.parametrize("name", ["going-live.md", "incident.md"])
def test_a_recipe_runs_beside_a_server(launch, name, tmp_path, monkeypatch, capsys):
    text, host = (ROOT / "docs/recipes" / name).read_text("utf-8"), launch().url.partition("//")[2]
    (page := tmp_path / name).write_text(text.replace("localhost:8000", host), "utf-8")
    monkeypatch.setenv("no_proxy", "*")
    test_docs.test_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys)


@pytest.mark.system  # It needs curl.
def test_the_commands_of_the_docs_page_can_be_pasted_twice_and_leave_nothing(launch, tmp_path):
    server = launch()
    routes = routes_of(server.http.get("/openapi.json").json(), server.url)
    script = " && ".join(f"{route.curl} -sS --fail-with-body --noproxy '*'" for route in routes)
    for _ in range(2):
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
        assert server.http.get("/v1/streams").json() == {"streams": []}
