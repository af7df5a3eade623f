"""Run the quality studies: tables go to standard output, and pictures to a folder."""

import argparse
import sys
from pathlib import Path

from benchmarks.evidence import context, decisions, logs, pictures, published, scenarios

STUDIES = {
    "published": lambda args: published.last_batch(args.seeds),
    "scenarios": lambda args: scenarios.six_drifts(args.seeds),
    "harm": lambda args: scenarios.harm(5 * args.seeds),  # Its worst case is rare.
    "logs": lambda args: logs.real_logs(args.logs),
    "context": lambda args: context.against_rivals(args.out),
    "decisions": lambda args: decisions.against_rivals(args.out, args.rivals),
    "pictures": lambda args: pictures.draw_all(args.out, args.seeds),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--seeds", type=int, default=20, help="20 is as published")
    parser.add_argument("--logs", type=Path, help=f"a folder of logs. {logs.LAYOUT}")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/evidence"),
        help="for pictures, and the results of rivals",
    )
    parser.add_argument(
        "--rivals",
        type=Path,
        default=Path(sys.prefix, "rivals", "decisions"),
        help="the environment that has MAPIE and NannyML",
    )
    args = parser.parse_args()
    if args.logs and not logs.files_in(args.logs):
        parser.error(f"there is no .csv or .parquet file in {args.logs}")
    for name in args.only:
        print(f"\n### {name}\n\n{STUDIES[name](args)}", flush=True)


if __name__ == "__main__":
    main()
