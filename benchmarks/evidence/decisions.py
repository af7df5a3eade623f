"""Thresholds against MAPIE's, and estimates of performance against NannyML's, on the flights."""

import subprocess
from pathlib import Path

import numpy as np

import driftcal
from benchmarks.evidence import timeline
from benchmarks.evidence.common import markdown
from benchmarks.evidence.timeline import DAY

PRECISION, CUT = 0.4, 0.3
SIZES, DRAWS = (300, 3000), 100
REFERENCE, MEMORY, ASKED_AT, ASKED_OF = 28 * DAY, 7 * DAY, 22 * 3600, 3 * 3600
MAPIE = {"bonferroni_holm": "MAPIE, Holm", "fixed_sequence": "MAPIE, fixed sequence"}
CBPE = {"p": "CBPE on the raw score", "served": "CBPE on our forecasts"}


def play(log, dates):
    """The forecasts, and at each date the cut-offs and the estimates for the last few hours."""
    live, served = driftcal.LiveCalibrator(window=DAY), np.empty(log.p.size)
    by_news, cuts, estimates = np.argsort(log.heard, kind="stable"), [], []
    heard = log.heard[by_news]
    for now in np.unique(np.concatenate([log.issued, heard[heard <= log.issued[-1]], dates])):
        if (known := by_news[heard.searchsorted(now) : heard.searchsorted(now, "right")]).size:
            live.resolve(known, log.y[known], time=now)
        if now in dates:
            cuts.append([live.threshold(precision=PRECISION, confidence=c) for c in (0.95, 0.5)])
            estimates.append(live.performance(CUT, since=now - ASKED_OF)[:2])
        if (rows := np.arange(*log.issued.searchsorted([now, now + 1]))).size:
            served[rows] = live.issue(rows, log.p[rows], time=now)
    return served, np.array([[each.value for each in own] for own in cuts]), np.array(estimates)


def against_rivals(folder, environment):
    log, rng = timeline.flights(), np.random.default_rng(0)
    start, labelled = log.issued[0] // DAY * DAY, np.flatnonzero(~np.isnan(log.y))
    dates = np.arange(start + REFERENCE + ASKED_AT, log.issued[-1] - DAY, DAY)
    served, live_cuts, estimates = play(log, dates)

    def between(since, until):
        return np.arange(*log.issued.searchsorted([since, until]))

    draws = [rng.choice(labelled, size) for size in SIZES for _ in range(DRAWS)]
    samples = draws + [np.flatnonzero((log.heard > d - MEMORY) & (log.heard <= d)) for d in dates]
    asked = [between(date - ASKED_OF, date) for date in dates]
    theirs = ask_rivals(
        folder,
        environment,
        **{name: getattr(log, name) for name in ("y", "p", "issued")},
        served=served,
        acted=served >= CUT,
        precision=PRECISION,
        samples=np.concatenate(samples),
        ends=np.cumsum([rows.size for rows in samples]),
        reference=np.flatnonzero(log.heard < start + REFERENCE),
        asked=np.concatenate(asked),
    )
    ours = [driftcal.threshold(log.y[r], log.p[r], precision=PRECISION).value for r in samples]
    cuts = {"`driftcal.threshold`": ours} | {name: theirs[key] for key, name in MAPIE.items()}
    table = [
        [f"{size:,} random rows", name, *kept(log.y, log.p, own[k * DRAWS :], [labelled] * DRAWS)]
        for k, size in enumerate(SIZES)
        for name, own in cuts.items()
    ]
    days = [np.intersect1d(between(date, date + DAY), labelled) for date in dates]
    table += [
        ["The last week", name, *kept(log.y, log.p, own[len(draws) :], days)]
        for name, own in cuts.items()
    ]
    table += [
        ["The stream", f"`live.threshold`{name}", *kept(log.y, served, own, days)]
        for name, own in zip(("", ", best guess"), live_cuts.T, strict=True)
    ]
    header = ["Labels", "Method", "Finds a cut-off", "Misses the goal", "Precision", "Recall"]
    every = {"`live.performance`": estimates} | {name: theirs[key] for key, name in CBPE.items()}
    return f"{markdown(header, table)}\n\n{errors(log.y, served >= CUT, asked, every)}"


def ask_rivals(folder, environment, **arrays):
    if not (python := environment / "bin" / "python").exists():
        raise ModuleNotFoundError(
            f"MAPIE and NannyML are not in {environment}: run `make evidence`"
        )
    folder.mkdir(parents=True, exist_ok=True)
    questions, answers = folder / "questions.npz", folder / "answers.npz"
    np.savez(questions, **arrays)
    script = Path(__file__).with_name("decision_rivals.py")
    subprocess.run([python, "-I", script, questions, answers], check=True)
    with np.load(answers) as saved:
        return dict(saved)


def kept(y, scores, cuts, trials):
    """Each cut-off is applied to the rows of its trial. Precision and recall pool all trials."""
    cuts = np.array(cuts[: len(trials)])
    acted = [rows[scores[rows] >= cut] for cut, rows in zip(cuts, trials, strict=True)]
    hits, sizes = np.array([(y[rows].sum(), rows.size) for rows in acted]).T
    positives = sum(y[rows].sum() for rows in trials)
    shares = np.isfinite(cuts).mean(), (hits < PRECISION * sizes).mean()
    pooled = hits.sum() / max(sizes.sum(), 1), hits.sum() / positives
    return [f"{share:.0%}" for share in (*shares, *pooled)]


def errors(y, is_acted, asked, estimates):
    """On the days when some flight that was acted on has landed in the end."""
    asked = [rows[~np.isnan(y[rows])] for rows in asked]
    counts = np.array([[y[r] @ is_acted[r], is_acted[r].sum(), y[r].sum()] for r in asked])
    is_judged = counts[:, 1:].all(axis=1)
    final, table = counts[is_judged, :1] / counts[is_judged, 1:], []
    for name, own in estimates.items():
        value, low, high = np.moveaxis(own[is_judged], 2, 0)
        figures = np.abs(value - final), (low <= final) & (final <= high), high - low
        means = np.nanmean(figures, axis=1).T.ravel()
        table.append([name, *map(format, means, [".3f", ".0%", ".2f"] * 2)])
    header = ["Precision: error", "Covers", "Width", "Recall: error", "Covers", "Width"]
    return markdown([f"Method, on {is_judged.sum()} days", *header], table)
