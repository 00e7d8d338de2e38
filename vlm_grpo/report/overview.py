"""How a run is going, in words and a few figures, and where its time goes."""

import time
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from vlm_grpo.report.curves import LoggedRun, validation_titles
from vlm_grpo.runlog.health import not_yet_checked

QUIET_SECONDS = 900
TREND_VALUES = 9  # the fewest that show a direction: one step's reward is mostly noise
STAGES = {
    "time/data": "Loading rows",
    "time/sync": "Sending weights",
    "time/generate": "Generating",
    "time/reward": "Rewards",
    "time/old": "Old log-probs",
    "time/reference": "Reference log-probs",
    "time/policy": "Forward and backward",
    "time/optimizer": "Optimiser",
}


class Figure(NamedTuple):
    label: str
    first: str | None  # None where there are too few values so far
    last: str
    basis: str


class Overview:
    def __init__(self, run: LoggedRun) -> None:
        self.run = run
        total, warnings = run.start["max_steps"], run.of_kind("warning")
        gaps = [(later.step, later.time - event.time) for event, later in pairwise(run.events) if later.kind != "start"]
        self.progress = f"Step {run.step:,} of {total:,}, after {_duration(sum(gap for _, gap in gaps))}."
        self.state, self.time_left = "Running", ""
        if run.of_kind("end"):
            has_failed = warnings and warnings[-1].data["code"] == "error"
            self.state = "Failed" if has_failed else "Finished" if run.step >= total else "Stopped early"
        elif run.step:
            pace = sum(gap for step, gap in gaps if step) / run.step  # without the validation before training
            self.time_left = f"About {_duration(pace * max(0, total - run.step))} left."
        else:
            self.progress = "No step has been logged yet."
        # A killed job leaves no last line, so a longer silence is all that tells it from a live one.
        self.logged_at = max((event.time for event in run.events), default=time.time())
        self.quiet_seconds = max([QUIET_SECONDS, *(3 * gap for _, gap in gaps)])
        self.subject = _subject(run.start["config"])
        self.figures = _figures(run)
        self.stages = _stages(run)
        self.unchecked = not_yet_checked(run.series)


def _subject(config: dict[str, Any]) -> dict[str, str]:
    tasks = [config | task for task in config.get("tasks") or [{}]]
    named = {
        "Model": [config.get("model_name_or_path")],
        "Data": [task.get("name") or source for task in tasks for source in task.get("dataset_name") or ()],
        "Rewards": [name for task in tasks for name in task.get("reward_funcs") or ()],
    }
    return {label: ", ".join(dict.fromkeys(map(str, names))) for label, names in named.items() if any(names)}


def _figures(run: LoggedRun) -> list[Figure]:
    training = [
        ("Training reward", "reward", ".3f"),
        ("Training accuracy", "rollout/accuracy", ".3f"),
        ("KL from the teacher", "teacher/kl", ".3f"),
        ("Length in tokens", "completions/mean_length", ",.0f"),
        ("Cut off", "completions/clipped_ratio", ".0%"),
    ]
    if "completions/mean_length" not in run.series and "reward" not in run.series:
        training = [("Training loss", "loss", ".3f")]
    return [
        *(_figure(run, label, key, form, smooth=True) for label, key, form in training if key in run.series),
        *(_figure(run, label, key, ".3f", smooth=False) for key, label in validation_titles(run).items()),
    ]


def _figure(run: LoggedRun, label: str, key: str, form: str, smooth: bool) -> Figure:
    steps, values = run.series[key]
    if len(values) < (TREND_VALUES if smooth else 2):
        basis = f"mean up to step {steps[-1]:,}" if values[1:] else f"step {steps[0]:,}"
        return Figure(label, None, format(fmean(values), form), basis)
    count = min(20, len(values) // 3) if smooth else 1
    first, last = format(fmean(values[:count]), form), format(fmean(values[-count:]), form)
    if count == 1:
        return Figure(label, first, last, f"step {steps[0]:,} → {steps[-1]:,}")
    return Figure(label, first, last, f"first and last {steps[-1] - steps[-count - 1]:,} steps")


def _stages(run: LoggedRun) -> dict[str, float]:
    """The seconds per step. A stage that a step skips, as generation is when rollouts are reused, took none in it."""
    logged = {label: run.series[key] for key, label in STAGES.items() if key in run.series}
    steps = len({step for series in logged.values() for step in series.steps})
    return {label: sum(series.values) / steps for label, series in logged.items() if sum(series.values) > 0}


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
