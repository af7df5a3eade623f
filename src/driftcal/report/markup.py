"""Renders HTML templates, with plots embedded so that a page needs no network."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jinja2
import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from driftcal.report import words

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("driftcal.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["short"] = words.shortened

_INK = "#39424e"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # The browser sets the text, so any script that it knows will do.
    "svg.hashsalt": "driftcal",  # Equal plots give equal bytes.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.edgecolor": "#aab2bc",
    "axes.labelcolor": _INK,
    "text.color": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
}
_WIDTH = 4.4  # Inches: narrow enough that the text is still legible on a phone.
_DRAWING = threading.Lock()  # Matplotlib's settings belong to the whole process.


def picture(draw: Callable[[Axes], object], height: float = 3.0) -> str:
    """Whatever `draw` puts on fresh axes, as the data URL of an SVG. It never touches pyplot."""
    svg = io.BytesIO()
    with _DRAWING, matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
