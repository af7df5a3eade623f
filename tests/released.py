"""What a release promises. `python -m tests.released` records this version's promises."""

import dataclasses
import importlib
import inspect
import json
import tempfile
from pathlib import Path

import typer

import driftcal
from driftcal.cli import app
from tests.serve.servers import InProcess

RECORDS = Path(__file__).with_name("fixtures")
INTEGRATIONS = ("sklearn", "river", "sql", "onnx", "spark")
MODULES = ("", ".client", ".report", ".tables", *(f".integrations.{name}" for name in INTEGRATIONS))


def parameters_of(function):
    """Each parameter's name, kind and default, where that is a plain value."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None

    def default_of(parameter):
        if parameter.default is parameter.empty:
            return "required"
        is_plain = isinstance(parameter.default, str | int | float | None)
        return repr(parameter.default) if is_plain else "optional"

    return [[p.name, p.kind.name, default_of(p)] for p in parameters]


def names_of(module_name):
    module, names = importlib.import_module(module_name), {}
    for name in module.__all__:
        thing = getattr(module, name)
        names[name] = None if inspect.isabstract(thing) else parameters_of(thing)
        if not inspect.isclass(thing):
            continue
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        ours = (base for base in thing.__mro__ if base.__module__.startswith("driftcal"))
        for member in {*(field.name for field in fields), *(m for b in ours for m in vars(b))}:
            if not member.startswith("_"):
                value = getattr(thing, member, None)
                is_method = inspect.isroutine(value) and not member.endswith("_request")
                names[f"{name}.{member}"] = parameters_of(value) if is_method else None
    return names


def flags():
    commands = typer.main.get_command(app).commands
    return sorted(
        f"{name} {flag}"
        for name, command in commands.items()
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    )


def routes():
    with tempfile.TemporaryDirectory() as folder:
        server = InProcess(Path(folder))
        server.stop()
    return sorted(
        f"{verb} {route.path}"
        for route in server.app.routes
        for method in getattr(route, "methods", ())
        for verb in ((method, "HEAD") if method == "GET" else (method,))
    )


def main():
    modules = {f"driftcal{name}": names_of(f"driftcal{name}") for name in MODULES}
    record = {"modules": modules, "flags": flags(), "routes": routes()}
    with (RECORDS / f"released-{driftcal.__version__}.json").open("x") as file:  # Never remade.
        file.write(json.dumps(record, sort_keys=True).replace(']], "', ']],\n"') + "\n")


if __name__ == "__main__":
    main()
