"""`driftcal inspect`."""

from typing import Any

from driftcal.cli import audit, display, options
from driftcal.core.calibrator import Calibrator
from driftcal.core.maps.context_map import ContextMap
from driftcal.core.maps.frozen import FrozenMap
from driftcal.core.names import UNNAMED
from driftcal.core.tally import Tally
from driftcal.evaluate.replaying.plan import format_duration
from driftcal.live.calibrator import LiveCalibrator
from driftcal.metrics import RunningSummary
from driftcal.report.words import moment
from driftcal.tables.messages import format_time
from driftcal.tables.saved_state import load_saved
from driftcal.tables.steering import settings_of

_SAMPLE_SCORES = (0.001, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_INSTANTS = {"as_of", "clock", "horizon", "since", "raised", "settled"}
_STEERING = "expect_late", "watch", "drop", "odds_within", "goals"


def inspect(state: options.StateFile, as_json: options.AsJson = False) -> None:
    """Describe a saved state: its findings, settings, counts and map."""
    saved, data, columns, updates, _ = load_saved(state)
    kind = next(c for c in type(saved).__mro__ if not c.__name__.startswith("_"))
    fields: dict[str, Any] = {"kind": data.kind, "class": kind.__name__}
    if isinstance(saved, LiveCalibrator):
        fields["settings"] = {
            "window": format_duration(saved.window.total_seconds()),
            "unreported": saved.unreported,
            "keep_rate": saved.keep_rate,
        }
        fields["settings"] |= {name: getattr(settings_of(saved), name) for name in _STEERING}
        fields["settled"] = saved.settled
        fields["status"] = saved.status().to_dict()
    else:
        fields["settings"] = data.settings
    if isinstance(saved, Calibrator):
        fields["n_seen"] = saved.n_seen
    if isinstance(saved, Tally):
        fields["n_rows"] = saved.n_rows
    if isinstance(saved, RunningSummary):
        fields["scores"] = {name: getattr(saved, name) for name in ("log_loss", "brier", "ece")}
    if columns:
        fields["columns"] = columns.without(fields["settings"].get("watch", ())).to_dict()
    if updates:
        fields["as_of"] = updates.settings.get("as_of")
    if isinstance(saved, Calibrator | FrozenMap | LiveCalibrator):
        fields |= _mapping(saved)
    is_live = isinstance(saved, LiveCalibrator)
    if as_json:
        for name in ("findings", "exclusions", "changes") if is_live else ():
            fields[name] = [each.to_dict() for each in getattr(saved, name)()]
        display.print_json(fields)
    elif is_live:
        _print_live(saved, fields)
    else:
        display.print_fields(_readable(fields))


def _print_live(live: LiveCalibrator, fields: dict[str, Any]) -> None:
    if found := live.findings():
        display.print_findings(sorted(found, key=lambda each: each.about != "feed"), moment)
        print()
    else:
        fields["findings"] = "none"
    for name in ("alarm", "raw_alarm"):  # An alarm that has ended must not read as an open one.
        own = fields["status"][name]
        fields["status"][name] = (
            f"on: {own['direction']}" if own["active"] else "off"
        ) + f"; findings so far: {own['count']:,}"
    display.print_fields(_readable(fields))
    for title, lines in (
        ("Exclusions", map(audit.format_exclusion, live.exclusions())),
        ("Audit trail", map(audit.format_change, live.changes())),
    ):
        if text := "\n  ".join(lines):
            print(f"\n{title}\n  {text}")


def _mapping(forecaster: Any) -> dict[str, Any]:
    if forecaster.inputs != "binary":
        temperature = getattr(forecaster, "temperature", None)
        return {
            "inputs": forecaster.inputs,
            "n_classes": forecaster.n_classes,
            "temperature": temperature,
        }
    fields: dict[str, Any] = {
        "inputs": "binary",
        "map": {str(p): forecaster.calibrate(p) for p in _SAMPLE_SCORES},
    }
    if isinstance(forecaster, LiveCalibrator):
        forecaster = forecaster.freeze(context=True)
    if isinstance(forecaster, ContextMap) and forecaster.thresholds:
        fields["cut_offs"] = dict(forecaster.thresholds)
    if isinstance(forecaster, ContextMap) and forecaster.models != [UNNAMED]:
        return {"map_of_model": forecaster.meant_by(UNNAMED), **fields}
    return fields


def _readable(fields: dict[str, Any]) -> dict[str, Any]:
    shown = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _readable(value) or None
        elif name in _INSTANTS and isinstance(value, float):
            value = format_time(value)
        if value not in (None, []):
            shown[name or "(unnamed)"] = value
    return shown
