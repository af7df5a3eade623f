"""What late outcomes cost, on simulated streams: `python -m benchmarks.study_live`."""

from dataclasses import replace

import numpy as np

from benchmarks import live_scenarios as simulation
from benchmarks.live_scenarios import Scenario

RARE = Scenario()
COMMON = Scenario(rate=0.3, per_hour=200, positive_delay=3, negative_delay=12)
NEGATIVES_FIRST = replace(COMMON, positive_delay=12, negative_delay=3)
WEEKDAYS = Scenario(rate=0.03, window=72, positive_delay=1.5, days_off=2)
WEEKLY = replace(WEEKDAYS, window=170, days_off=0, report_every=168)

LATE_OUTCOMES = {
    "Calibrated, 0.1%": replace(RARE, rate=0.001),
    "Calibrated, 1%": RARE,
    "Calibrated, 1%, 300 like segments": replace(RARE, segments=300),
    "Calibrated, 1%, reports in a daily file": replace(RARE, report_every=24),
    "Calibrated, 3%, none at weekends (72 h window)": WEEKDAYS,
    "Calibrated, 3%, a weekly file (170 h window)": WEEKLY,
    "Calibrated, 30%, positives first": COMMON,
    "Calibrated, 30%, negatives first": NEGATIVES_FIRST,
    "Odds double, 0.1%": replace(RARE, rate=0.001, step=0.7),
    "Odds double, 1%": replace(RARE, step=0.7),
    "Odds double, 1%, reports in a daily file": replace(RARE, step=0.7, report_every=24),
    "Odds fall to a fifth, 1%": replace(RARE, step=-1.6),
    "Odds double, 30%, positives first": replace(COMMON, step=0.7),
    "Odds double, 30%, negatives first": replace(NEGATIVES_FIRST, step=0.7),
    "Odds double, 30%, a tenth labelled": replace(COMMON, step=0.7, labelled=0.1),
    "Bursts, 1%": replace(RARE, bursts=0.5),
    "Bursts, 30%, positives first": replace(COMMON, bursts=0.5),
    "Redeploys, 1%": replace(RARE, redeploy_spread=0.6),
    "300 unlike segments, 1%": replace(RARE, segments=300, segment_spread=0.6),
    "300 unlike segments, 30%": replace(COMMON, segments=300, segment_spread=0.6),
}


def print_table(header: list[str], rows) -> None:
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(row) + " |", flush=True)
    print()


def late_outcomes(seeds: int = 5) -> None:
    methods = {
        "Raw": lambda _, events: events.scores,
        "Learning on arrival": simulation.on_arrival,
        "Learning on closing": simulation.on_closing,
        "`LiveCalibrator`": simulation.live,
    }

    def row(name: str, scenario: Scenario) -> list[str]:
        losses = []
        for seed in range(seeds):
            events = simulation.simulate(scenario, seed)
            forecasts = (method(scenario, events) for method in methods.values())
            losses.append([simulation.excess_loss(events, each) for each in forecasts])
        return [name, *(f"{loss:.2%}" for loss in np.mean(losses, axis=0))]

    print_table(["Stream", *methods], (row(*each) for each in LATE_OUTCOMES.items()))


if __name__ == "__main__":
    late_outcomes()
