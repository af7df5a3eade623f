"""The manual's examples run and print what they show, and its links lead somewhere.

A Python block shows its output in a `text` block straight after it, or in a comment beside or below
each `print`. A `console` block shows it under each command.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RUN_BESIDE_THEIR_SERVERS = {"spark.md", "service.md", "fleet.md", "going-live.md", "incident.md"}
BLOCK = re.compile(
    r"^```(python|console)\n(.*?)^```(?:\s*^```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page.name not in RUN_BESIDE_THEIR_SERVERS and BLOCK.search(page.read_text("utf-8"))
]


def promised_by(code):
    """What the example says it prints: the comment after each `print(...)`, or the lines below."""
    found = re.findall(r"^ *print\(.*\)(?:  # (.*)|((?:\n# .*)+))?$", code, re.MULTILINE)
    return "\n".join(beside or below.replace("\n# ", "\n") or "..." for beside, below in found)


def assert_printed(promised, printed):
    """Spacing is free, and "..." or "…" stands for anything."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    promised, printed = (text.replace("…", "...").strip() + "\n" for text in (promised, printed))
    is_same = doctest.OutputChecker().check_output(promised, printed, flags)
    assert is_same, f"The page says:\n{promised}\nIt printed:\n{printed}"


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples_run_and_print_what_they_show(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    for language, text, output in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(compile(text, page.name, "exec"), vars(module))
            printed = capsys.readouterr().out
            assert_printed((output if printed else "") or promised_by(text) or "...", printed)
            continue
        for step in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, _, shown = step.partition("\n")
            ran = subprocess.run(
                command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            assert ran.returncode == 0, ran.stdout
            assert_printed(shown.strip() or "...", ran.stdout)


def test_a_wrong_output_is_noticed():
    assert_printed(promised_by("print(x)  # 0.20...\nprint(y)\n# a\n# b"), "0.204\na\nb")
    with pytest.raises(AssertionError, match="It printed"):
        assert_printed(promised_by("print(x)  # 0.21"), "0.2")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"
    link = f"({page.relative_to(ROOT).as_posix()})"
    assert page == PAGES[0] or link in PAGES[0].read_text("utf-8")
