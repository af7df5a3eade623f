import json
from pathlib import Path
from typing import NamedTuple

import pytest

from driftcal.cli import main


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, *causes):
        return self.code != 0 and not self.out and all(cause in self.err for cause in causes)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        return Run(main([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture
def replay(run):
    """Replay the columns p and y of a file that holds this text."""

    def replay(text, *flags, name="log.csv"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return run("replay", name, "--score", "p", "--outcome", "y", "--json", *flags)

    return replay
