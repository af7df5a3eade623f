"""MkDocs hooks: the pages that are made from the code, and those that live outside `docs`."""

import importlib
import re
import tempfile
from pathlib import Path

import typer
from mkdocs.structure.files import File

from driftcal.cli import app
from tests.released import MODULES
from tests.serve.servers import InProcess

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {
        "index.md": _from_root("README.md"),
        "changelog.md": _from_root("CHANGELOG.md"),
        "api.md": "\n\n".join(_api()),
        "flags.md": "\n\n".join(_flags()),
        "routes.md": "\n\n".join(_routes()),
    }
    pages |= {f"deploy/{each.name}": each.read_text("utf-8") for each in ROOT.glob("deploy/*.y*ml")}
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown, **_):
    return markdown.replace("../deploy/", "deploy/")


def _from_root(name):
    text = (ROOT / name).read_text("utf-8")
    return text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")


def _api():
    yield "# Python API"
    for module in (f"driftcal{name}" for name in MODULES):
        yield f"## `{module}`"
        if module.endswith(".spark"):
            yield "See [Spark](spark.md)."  # Importing it needs pyspark.
        else:
            yield from (f"::: {module}.{name}" for name in importlib.import_module(module).__all__)


def _flags():
    yield "# Commands and flags"
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"driftcal {name}", terminal_width=88)
        yield f"## `driftcal {name}`\n\n```text\n{command.get_help(context)}\n```"


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        (server := InProcess(Path(folder))).stop()
    described = server.app.openapi()
    yield "# HTTP routes\n\nA running [service](service.md) has these, and the replies, at `/docs`."
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            yield f"## `{method.upper()} {path}`\n\n{route.get('description', '')}"
            given = [(p["name"], p) for p in route.get("parameters", ()) if p["in"] != "path"]
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {})
            given += _fields(body.get("schema", {}), described)
            yield _table("Argument", given)
            yield _table("Status", sorted(route["responses"].items()))


def _fields(schema, described, prefix=""):
    """A body's fields, followed by those of the objects in its lists, as `events[].id`."""
    if "$ref" in schema:
        schema = described["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, field
        yield from _fields(field.get("items", {}), described, f"{prefix}{name}[].")


def _table(heading, named):
    rows = [(name, re.sub(r"\s+", " ", each.get("description", ""))) for name, each in named]
    lines = [f"| `{name}` | {meaning} |" for name, meaning in rows]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *lines]) if lines else ""
