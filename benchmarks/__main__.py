"""Run every benchmark, or those named: `python -m benchmarks [published auto ...]`.

Each `bench_NAME.py` has a `run()` that yields results. The exit status is 1 if a target is missed.
"""

import importlib
import sys
from pathlib import Path

from benchmarks.harness import Result


def table_row(result: Result) -> str:
    limits = (("≥", result.at_least), ("≤", result.at_most))
    target = ", ".join(f"{sign} {limit:,g}" for sign, limit in limits if limit is not None)
    value = f"{result.value:,.0f}" if result.value >= 100 else f"{result.value:.3g}"
    verdict = "" if result.met else " **missed**"
    return f"| {result.work} | {value}{result.unit} | {target}{verdict} | {result.detail} |"


def main() -> int:
    known = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(
            f"no benchmark is called {', '.join(sorted(unknown))}; there are {', '.join(known)}"
        )
    missed = False
    for name in sys.argv[1:] or known:
        print(f"\n### {name}\n\n| Work | Measured | Target | Detail |\n|---|---|---|---|")
        for result in importlib.import_module(f"benchmarks.bench_{name}").run():
            print(table_row(result), flush=True)
            missed |= not result.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
