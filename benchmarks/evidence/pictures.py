"""Recovery after a shift, error against step size, and time against stream length."""

import time

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from scipy.special import expit, logit

import driftcal
from benchmarks.evidence import scenarios
from benchmarks.evidence.common import every_method, forecasts_by
from benchmarks.streams import binary_batch

COLOURS = {
    "auto": "#000000",
    "mwu": "#d55e00",
    "ema": "#e69f00",
    "streaming-isotonic": "#009e73",
    "online-platt": "#0072b2",
    "platt": "#56b4e9",
    "isotonic": "#cc79a7",
    "raw": "#999999",
}
STEP_SIZES = np.geomspace(0.01, 1, 9)
WITH_STEP = {
    "mwu": ("eta / 10", lambda step: driftcal.MWUCalibrator(eta=10 * step)),
    "ema": ("alpha", lambda step: driftcal.PerBucketEMA(alpha=step)),
    "streaming-isotonic": (
        "1 - decay",
        lambda s: driftcal.StreamingIsotonicCalibrator(decay=1 - s),
    ),
}


def plot(axes, x, y, name, label=None):
    axes.plot(
        x, y, color=COLOURS[name], linewidth=2.6 if name == "auto" else 1.5, label=label or name
    )


def shown_methods():
    return {name: method for name, method in every_method(50).items() if name in COLOURS}


def recovery(figure, seeds):
    rows, before, after = 200, 100, 50
    runs = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        p = rng.beta(2, 5, (before + after, rows))
        truth = expit(logit(p) + (np.arange(len(p)) >= before)[:, None])
        forecasts = forecasts_by(shown_methods(), p, rng.random(p.shape) < truth)
        runs.append([np.abs(q - truth).mean(axis=1) for q in forecasts.values()])
    axes, shown = figure.subplots(), slice(before - 10, None)
    for name, errors in zip(forecasts, np.mean(runs, axis=0), strict=True):
        plot(axes, rows * (np.arange(len(p)) - before)[shown], errors[shown], name)
    axes.set(xlabel="Rows since the shift", ylabel="Mean |forecast - true probability|", ylim=0)
    figure.suptitle("A calibrated model's log-odds suddenly move by 1 (batches of 200)")


def step_size(figure, seeds):
    panels = figure.subplots(1, 3, sharey=True)
    for axes, scenario in zip(panels, ("none", "wave", "jump"), strict=True):
        streams = [scenarios.simulate(scenario, seed) for seed in range(seeds)]

        def loss_of(make, *step, streams=streams):
            runs = [(t, forecasts_by({"it": make(*step)}, p, y)["it"]) for p, y, t in streams]
            return np.mean([scenarios.excess_loss(*run) for run in runs])

        for name, (setting, make) in WITH_STEP.items():
            losses = [loss_of(make, step) for step in STEP_SIZES]
            plot(axes, STEP_SIZES, losses, name, f"{name}: {setting}")
        plot(axes, STEP_SIZES[[0, -1]], [loss_of(driftcal.AutoCalibrator)] * 2, "auto")
        axes.set(xscale="log", yscale="log", xlabel="Step size", title=f"Drift: {scenario}")
    panels[0].set(ylabel="Log loss above the truth's (%)")
    figure.suptitle("The best step size depends on the drift; auto has none to set")


def time_per_batch(figure, seeds):
    batches, axes = [binary_batch(2000, seed) for seed in range(100)], figure.subplots()
    for name, method in shown_methods().items():
        laps = np.empty((3, len(batches)))
        for lap in laps:
            method.reset()
            for index, batch in enumerate(batches):
                start = time.thread_time()
                method.update(*batch)
                lap[index] = time.thread_time() - start
        plot(axes, 2000 * np.arange(1, len(batches) + 1), 1e6 * laps.min(axis=0), name)
    axes.set(xlabel="Rows seen", ylabel="Microseconds per batch of 2,000", yscale="log")
    figure.suptitle("Streaming methods cost the same for ever; refits do not")


def draw_all(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for draw in (recovery, step_size, time_per_batch):
        figure = Figure(figsize=(9, 4.2), layout="constrained")
        draw(figure, seeds)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(*labels, loc="outside right center", frameon=False)
        paths.append(folder / f"{draw.__name__.replace('_', '-')}.png")
        figure.savefig(paths[-1], dpi=110)
    return "\n".join(f"Wrote {path}" for path in paths)
