"""What to do after a replay."""

from typing import NamedTuple

from driftcal.evaluate.record import ReplayRecord
from driftcal.report import words
from driftcal.report.verdict import Effect, better_method


class Step(NamedTuple):
    """A thing to do, and what to add to the replay or to run."""

    text: str
    code: str = ""


def next_steps(record: ReplayRecord, effect: Effect) -> list[Step]:
    """The most pressing first, in flags for a log in a file and otherwise in Python."""

    def step(text: str, flags: str, python: str) -> Step:
        return Step(text, flags if "score" in record.settings else python)

    current = [each for each in record.findings if each.until is None]
    steps = [Step(f"{each.text} {each.advice}") for each in current if each.about == "feed"]
    is_off_now = any(each.about == "scores" for each in current)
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
    else:
        steps.append(Step("Keep the raw scores for now, and replay again as outcomes come in."))
    if not record.has_context:
        text = "Errors in parts of the traffic can cancel in the whole. To look for them, add"
        steps.append(step(text, "--context COL", "context={...}"))
    if not (record.costs or record.class_names):
        text = "To see what calibration saves in decisions, give the costs of the two errors with"
        steps.append(step(text, "--cost-fp 1 --cost-fn 5", "cost_fp=1, cost_fn=5"))
    return steps


def _how_to_use(record: ReplayRecord) -> Step:
    if record.is_saved:
        return Step(
            "To calibrate new scores with the saved state, run", "driftcal apply STATE FILE"
        )
    if "score" in record.settings:
        text = "To calibrate new scores with `driftcal apply model.state FILE`, replay with"
        return Step(text, "--save model.state")
    return Step("To calibrate new scores, use", f"result.calibrators[{record.headline!r}]")
