"""The `driftcal` command."""

import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from driftcal import __version__
from driftcal.cli import (
    apply,
    explain,
    export,
    inspect,
    move,
    options,
    replay,
    serve,
    steer,
    update,
    warm,
)
from driftcal.core.pairing import PairingWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)
_ON_FILES = replay.replay, update.update, apply.apply, inspect.inspect, export.export
_STEERING = explain.explain, steer.exclude, steer.configure, steer.erase
for command in (*_ON_FILES, *_STEERING, serve.serve, move.move):
    app.command(cls=options.Command, no_args_is_help=True)(command)
app.command()(warm.warm)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"driftcal {__version__}")
        raise typer.Exit


@app.callback()
def _driftcal(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Keep a deployed classifier's probabilities true as outcomes arrive and the world drifts."""


@contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that temporary files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal would interrupt the clean-up.
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except SystemExit as done:
        raise SystemExit(128 + received[0] if received and done.code else done.code) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Bad input prints a message, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        warnings.simplefilter("ignore", PairingWarning)  # The commands word this themselves.
        try:
            with _unwinding_when_terminated():
                typer.main.get_command(app).main(args, "driftcal")
        except SystemExit as done:
            return int(done.code or 0)
        except (ValueError, OSError, ImportError) as error:
            path = getattr(error, "filename", None)
            cause = f"{path}: {error.strerror}" if path and isinstance(error, OSError) else error
            print(f"error: {cause}", file=sys.stderr)
    return 1
