"""The methods under study, and the tables that report on them."""

import numpy as np

import driftcal


def every_method(n_buckets):
    """The binary methods at their published defaults, by their command-line names."""
    return {
        "auto": driftcal.AutoCalibrator(),
        "mwu": driftcal.MWUCalibrator(n_buckets),
        "sgd": driftcal.OnlineSGD(n_buckets),
        "ema": driftcal.PerBucketEMA(n_buckets),
        "platt": driftcal.PlattScaling(),
        "isotonic": driftcal.IsotonicCalibrator(),
        "temperature": driftcal.TemperatureScaling(),
        "online-platt": driftcal.OnlinePlattScaling(),
        "streaming-isotonic": driftcal.StreamingIsotonicCalibrator(n_buckets),
    }


def forecasts_by(methods, p, y):
    """Each method's forecasts for scores and outcomes of shape (batches, rows)."""
    return {"raw": p} | {
        name: np.array([method.update(*batch) for batch in zip(p, y, strict=True)])
        for name, method in methods.items()
    }


def with_best_in_bold(values, style):
    cells = [format(value, style) for value in values]
    return [f"**{cell}**" if cell == format(min(values), style) else cell for cell in cells]


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
