"""Every method on real logs: the flights example, and any folder of others."""

from pathlib import Path

import polars as pl

import driftcal
from benchmarks.evidence.common import markdown, with_best_in_bold

LAYOUT = "Each is CSV or Parquet, in time order, with columns y and either p or logits z0, z1, …"
FLIGHTS = Path(__file__).parents[2] / "examples" / "flights.parquet"
REGIMES = {"batch": (200, 0), "late": (50, 1000)}  # Batch size, and delay in rows.


def files_in(folder):
    return sorted([*folder.glob("*.csv"), *folder.glob("*.parquet")])


def read_logs(folder):
    flights = pl.read_parquet(FLIGHTS)
    yield "flights", flights["p_late"].to_numpy(), flights["late"].to_numpy()
    for path in files_in(folder) if folder else []:
        table = pl.read_csv(path) if path.suffix == ".csv" else pl.read_parquet(path)
        scores = table["p"] if "p" in table.columns else table.select(r"^z\d+$")
        if "y" not in table.columns or scores.is_empty():
            raise SystemExit(f"{path} has the columns {table.columns}. {LAYOUT}")
        yield path.stem, scores.to_numpy(), table["y"].to_numpy()


def real_logs(folder):
    """Log loss, in one table for the binary logs and one for the multiclass."""
    tables = {}
    for name, scores, y in read_logs(folder):
        inputs = "binary" if scores.ndim == 1 else "logits"
        for regime, (size, delay) in REGIMES.items():
            result = driftcal.replay(scores, y, "all", inputs=inputs, batch_size=size, delay=delay)
            losses = with_best_in_bold([s["log_loss"] for s in result.scores.values()], ".4f")
            tables.setdefault(tuple(result.scores), []).append([name, regime, *losses])
    return "\n\n".join(markdown(["Log", "Regime", *methods], r) for methods, r in tables.items())
