"""One progress bar with the reward and the time left; in a log file, a line now and then instead."""

import math
import sys
import time
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils import is_in_notebook

from vlm_grpo.runlog.events import finite, validation_scores
from vlm_grpo.terminal import printable, tell

BAR_FORMAT = "step {n_fmt}/{total_fmt} |{bar}| {desc}"
SECONDS_BETWEEN_LINES = 30


class ProgressBarCallback(TrainerCallback):
    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._reset(0)

    def _reset(self, step: int) -> None:
        self._figures = ""
        self._began = self._stepped_at = time.monotonic()
        self._first_step, self._printed_step, self._printed_at = step, step, -math.inf
        self._validations: list[float] = []  # the seconds of each

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._close()
        self._reset(state.global_step)
        if state.is_world_process_zero and not args.disable_tqdm and (sys.stderr.isatty() or is_in_notebook()):
            self._bar = tqdm(
                total=state.max_steps, initial=state.global_step, bar_format=BAR_FORMAT, dynamic_ncols=True
            )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._stepped_at = time.monotonic()
        if not control.should_log:  # otherwise `on_log` follows, with new figures
            self._show_step(args, state)

    def on_prediction_step(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        spent = tqdm.format_interval(time.monotonic() - self._stepped_at)
        self.on_validation_batch(args, state, done=f"{spent} so far")

    def on_validation_batch(self, args: TrainingArguments, state: TrainerState, *_: object, done: str) -> None:
        is_due = time.monotonic() - max(self._printed_at, self._stepped_at) >= SECONDS_BETWEEN_LINES
        self._show(state, f"validating, {done}", is_due)

    def on_evaluate(self, *_: object, **__: object) -> None:
        self._validations.append(time.monotonic() - self._stepped_at)
        self._stepped_at = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if state.is_world_process_zero and (scores := _validation_figures(logs)):
            tqdm.write(f"validation at step {state.global_step}: {printable(scores)}", file=sys.stderr)
        elif figures := _training_figures(logs):
            self._figures = figures
            self._show_step(args, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._show_step(args, state, is_last=True)
        self._close()

    def _show_step(self, args: TrainingArguments, state: TrainerState, is_last: bool = False) -> None:
        """Steps and validations have a pace each."""
        step, steps_left = state.global_step, max(0, state.max_steps - state.global_step)
        left = (time.monotonic() - self._began - sum(self._validations)) / max(1, step - self._first_step) * steps_left
        if self._validations and steps_left and args.eval_strategy != "no":
            every = state.eval_steps if args.eval_strategy == "steps" else state.max_steps / state.num_train_epochs
            left += fmean(self._validations) * (math.ceil(state.max_steps / every) - step // every)
        is_due = is_last or not steps_left or time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LINES
        text = ", ".join(filter(None, [f"{tqdm.format_interval(left)} left", self._figures]))
        if self._show(state, text, is_due and step > self._printed_step):
            self._printed_step = step

    def _show(self, state: TrainerState, text: str, is_due: bool) -> bool:
        """Whether it printed a line."""
        if self._bar is not None:
            self._bar.n = state.global_step
            self._bar.set_description_str(printable(text))
        elif is_due and state.is_world_process_zero:
            self._printed_at = time.monotonic()
            tell(f"step {state.global_step}/{state.max_steps}, {text}")
            return True
        return False

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _training_figures(logs: dict[str, Any]) -> str:
    shown = {"reward": "reward {:.3f}", "rollout/accuracy": "accuracy {:.3f}", "teacher/kl": "teacher KL {:.3f}"}
    if "reward" not in logs and "teacher/kl" not in logs:  # supervised training
        shown = {"loss": "loss {:.4f}"}
    return ", ".join(form.format(logs[key]) for key, form in shown.items() if finite(logs.get(key)) is not None)


def _validation_figures(logs: dict[str, Any]) -> str:
    """Each set's score. The run log has the rest."""
    scores = {name: logs[key] for key, name in validation_scores(logs).items()}
    return ", ".join(f"{name} {'n/a' if value is None else format(value, '.3f')}" for name, value in scores.items())
