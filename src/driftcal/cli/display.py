"""Terminal output: progress bars, fields, findings and JSON."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from driftcal.live import Finding

_MAX_FINDINGS = 5


@contextmanager
def progress(work: str, rows: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if stderr is a terminal. Yields a function that advances it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(work, total=rows)
        yield lambda done: bar.advance(task, done)


def print_json(document: Mapping[str, Any]) -> None:
    """Print strict JSON, with null for a figure that does not exist."""
    print(json.dumps(_finite(document), indent=2, allow_nan=False))


def _finite(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_fields(fields: Mapping[str, Any], indent: str = "") -> None:
    """Print a field a line, with a group's fields indented beneath it."""
    width = max(map(len, map(printable, fields)), default=0)
    for name, value in fields.items():
        if isinstance(value, Mapping):
            print(f"{indent}{printable(name)}")
            print_fields(value, f"{indent}  ")
        else:
            print(f"{indent}{printable(name):{width}}  {printable(value)}")


def print_findings(findings: Sequence["Finding"], clock: Callable[[float], str]) -> None:
    """Print the first few findings with their times and sizes, and each piece of advice once."""
    from driftcal.report.findings import entry_of

    entries = [entry_of(finding, clock) for finding in findings[:_MAX_FINDINGS]]
    rest = f", the worst {len(entries)} of {len(findings):,}" * (len(findings) > len(entries))
    print(f"Findings{rest}")
    advised = {""}
    for rank, entry in enumerate(entries, 1):
        print(f"  {rank}. {entry.text}")
        print(f"     {'; '.join(filter(None, [entry.when, entry.size]))}")
        if entry.advice not in advised:
            print(f"     {entry.advice}")
            advised.add(entry.advice)


def printable(value: object) -> str:
    """A value as one line that cannot send commands to the terminal."""
    if isinstance(value, list):
        return ", ".join(map(printable, value))
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)
