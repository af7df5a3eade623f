"""What late outcomes cost, and how the alarm behaves, on simulated streams.

python -m benchmarks.study_live [late] [alarm]
"""

import sys
from dataclasses import replace

import numpy as np
from river.drift import ADWIN

import driftcal
from benchmarks import live_scenarios as simulation
from benchmarks.live_scenarios import HOUR, Events, Scenario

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


def our_alarms(s: Scenario, events: Events, which: str = "raw_alarm", **settings) -> list[int]:
    """The hours at which an alarm fired."""
    live = driftcal.LiveCalibrator(s.window * HOUR, unreported=s.unreported, **settings)
    counts = [live.status()[which].count for _ in simulation.live_hours(s, events, live)]
    return np.repeat(np.arange(s.hours), np.diff(counts, prepend=0)).tolist()


def adwin_alarms(s: Scenario, events: Events, on_arrival: bool) -> list[int]:
    """The hours at which ADWIN, at its defaults, saw a change in the raw model's residuals."""
    detector, hours, residuals = ADWIN(), [], events.outcomes - events.scores
    for hour in range(s.hours):
        if on_arrival:
            known = residuals.flat[simulation.arrivals(s, events, hour)]
        else:
            known = residuals[hour - s.window - 1] if hour > s.window else np.empty(0)
        for residual in known.tolist():
            detector.update(residual)
            if detector.drift_detected:
                hours.append(hour)
    return hours


DETECTORS = {
    "driftcal": our_alarms,
    "driftcal, `tolerance=0`": lambda s, events: our_alarms(s, events, tolerance=0),
    "ADWIN on arrival": lambda s, events: adwin_alarms(s, events, on_arrival=True),
    "ADWIN on closing": lambda s, events: adwin_alarms(s, events, on_arrival=False),
}


def false_alarm_rate(every: int = 20_000, seeds: int = 10) -> None:
    """The promise at its weakest: no tolerance, and a threshold low enough to count alarms."""

    def row(name: str, s: Scenario) -> list[str]:
        judged, cells = seeds * (s.hours - s.window - 1) * s.per_hour, [name]
        streams = [simulation.simulate(s, seed) for seed in range(seeds)]
        for which in ("raw_alarm", "alarm"):
            settings = {"false_alarm_every": every, "tolerance": 0}
            alarms = sum(len(our_alarms(s, events, which, **settings)) for events in streams)
            cells.append(f"{judged / max(alarms, 1):,.0f} ({alarms} alarms)")
        return cells

    scenarios = {
        "1%": RARE,
        "30%, positives first": COMMON,
        "30%, negatives first": NEGATIVES_FIRST,
    }
    header = [f"Events between false alarms; {every:,} asked", "`raw_alarm`", "`alarm`"]
    print_table(header, (row(*each) for each in scenarios.items()))


def detection(seeds: int = 20) -> None:
    def cell(s: Scenario, runs: list[list[int]]) -> str:
        if not s.step:
            return f"fired on {sum(map(bool, runs))} of {seeds}"
        change = 0.6 * s.hours
        delays = [min((h - change for h in run if h >= change), default=np.inf) for run in runs]
        return f"{np.median(delays):.0f} h" if np.isfinite(np.median(delays)) else "missed"

    def row(name: str, s: Scenario) -> list[str]:
        streams = [simulation.simulate(s, seed) for seed in range(seeds)]
        runs = ([detector(s, events) for events in streams] for detector in DETECTORS.values())
        return [name, *(cell(s, each) for each in runs)]

    changes = {"calibrated": 0.0, "odds × 1.35": 0.3, "odds × 2": 0.7, "odds ÷ 2": -0.7}
    rows = (
        row(f"{name}, {change}", replace(scenario, step=step))
        for name, scenario in (("1%", RARE), ("30%", COMMON))
        for change, step in changes.items()
    )
    print_table(["Stream", *DETECTORS], rows)


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["late", "alarm"]
    if "late" in wanted:
        late_outcomes()
    if "alarm" in wanted:
        false_alarm_rate()
        detection()
