"""What to do after a replay."""

from typing import NamedTuple

from driftcal.core.context import MODEL
from driftcal.evaluate.record import ReplayRecord
from driftcal.report import words
from driftcal.report.verdict import Verdict, better_method

_OF_UPDATES = ("id", "time", "outcome time")


class Step(NamedTuple):
    """A recommendation, and any arguments to add or command to run."""

    text: str
    code: str = ""


def next_steps(record: ReplayRecord, judged: Verdict) -> list[Step]:
    """The most urgent first, as flags if the log was a file and otherwise as Python."""

    def step(text: str, flags: str, python: str) -> Step:
        return Step(text, flags if "score" in record.settings else python)

    effect, current = judged.effect, [each for each in record.findings if each.until is None]
    steps = [Step(f"{each.text} {each.advice}") for each in current if each.about == "feed"]
    is_off_now = any(each.about == "scores" and each.kind != "moved" for each in current)
    if record.caveats:
        return [*steps, Step("Resolve the problem above, and replay. Until then, change nothing.")]
    if effect == "too few rows":
        return [*steps, Step("Replay a longer log, or this one when more of its outcomes are in.")]
    if effect == "helped" and record.settings.get("delay") == "0 rows":
        text = "This replay knew each outcome at once. If yours come late, replay with"
        flags = "--time COL --outcome-time COL"
        steps.append(step(text, flags, "time=..., outcome_time=..."))
    if best := better_method(record):
        name = words.shortened(best)
        text = "Another method did better in hindsight. Confirm that on other rows, with"
        steps.append(step(text, f"--method {name}", f"methods={name!r}"))
    if effect == "helped" or (is_off_now and effect != "harmed"):
        steps.append(_how_to_use(record))
    elif judged.is_calibrated:
        steps.append(Step("Keep the raw scores, and replay again as outcomes come in."))
    else:
        text = (
            "The scores were off, but calibration did not clearly gain on this log: outcomes came "
            "too late or too few to follow the error. Keep the raw scores, and replay again with "
            "more of them."
        )
        steps.append(Step(text))
    if not record.columns.keys() - {MODEL}:
        text = "Errors in parts of the traffic can cancel in the whole. To look for them, add"
        steps.append(step(text, "--context COL", "context={...}"))
    if not (record.costs or record.class_names):
        text = "To see what calibration saves in decisions, give the costs of the two errors with"
        steps.append(step(text, "--cost-fp 1 --cost-fn 5", "cost_fp=1, cost_fn=5"))
    return steps


def _how_to_use(record: ReplayRecord) -> Step:
    """How to deploy the calibrator so that it keeps learning, which the gain depends on."""
    settings, text = record.settings, "The gain lasts only while learning goes on."
    if "score" not in settings:
        return Step(f"{text} Give new scores and outcomes to a", "driftcal.LiveCalibrator")
    update = "driftcal update STATE FILE" + " --outcomes FILE" * bool(settings.get("outcomes"))
    text += f" Run `{update}` each night, and then `driftcal apply STATE FILE`"
    flags = [f"--{name.replace(' ', '-')} COL" for name in _OF_UPDATES if name not in settings]
    if record.is_saved and not flags:
        return Step(f"{text} on new scores.")
    return Step(f"{text}. To make that state, replay with", " ".join([*flags, "--save STATE"]))
