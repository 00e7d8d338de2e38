"""Shows a run, on the main rank: the summary, the run log, its health warnings and `report.html`."""

import logging
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from tqdm.auto import tqdm
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_callback import CallbackHandler
from trl.trainer.utils import redact_secrets

from vlm_grpo.checkpoints.digests import code_setting
from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.errors import DataError, VLMGRPOError
from vlm_grpo.evaluation.metrics import RowResult
from vlm_grpo.evaluation.verdict import Verdict
from vlm_grpo.grpo.advantages import ADVANTAGES
from vlm_grpo.grpo.loss import LOSSES
from vlm_grpo.records import ScoredGroup
from vlm_grpo.report import write_report
from vlm_grpo.runlog.facts import RunFacts, TaskFacts
from vlm_grpo.runlog.health import HealthMonitor
from vlm_grpo.runlog.settings import shareable
from vlm_grpo.runlog.writer import RunLog
from vlm_grpo.terminal import printable, tell
from vlm_grpo.training.callbacks.progress import ProgressBarCallback
from vlm_grpo.training.callbacks.summary import summary
from vlm_grpo.training.callbacks.wandb_samples import WandbSamplesCallback

logger = logging.getLogger(__name__)

TRAINING_GROUPS = 2  # kept of a rollout: its first, which are as good as a random draw since rows are shuffled
PAGE_SECONDS, PAGE_SHARE = 60, 0.01  # a live page is written at most this often, and in at most this share of the time


def add_reporting(handler: CallbackHandler, facts: Callable[[], RunFacts]) -> None:
    """`facts` is called when training begins, since the flags and the checkpoint are not known before."""
    handler.remove_callback(PrinterCallback)
    handler.remove_callback(DEFAULT_PROGRESS_CALLBACK)
    handler.add_callback(ReportingCallback(facts))
    handler.add_callback(ProgressBarCallback())
    if any(isinstance(callback, WandbCallback) for callback in handler.callbacks):
        handler.add_callback(WandbSamplesCallback())


class ReportingCallback(TrainerCallback):
    def __init__(self, facts: Callable[[], RunFacts]) -> None:
        self._facts = facts
        self._log: RunLog | None = None  # stays None off the main rank, and for an `evaluate()` with no `train()`
        self._health = HealthMonitor()
        self._totals: dict[str, Any] = {}
        self._page_due = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, model: Any, **__: Any) -> None:
        if not state.is_world_process_zero:
            return
        facts = self._facts()
        tell(summary(args, state, facts, model))
        self._log = RunLog(args.output_dir, state.global_step, facts.checkpoint, redact_secrets)
        self._log.start(state.global_step, state.max_steps, _config(args, facts, model))
        hooks = {facts.given.get(code_setting(name, "hook")) for name in ("advantage_func", "loss_func")}
        built_in = {hook.__name__ for table in (ADVANTAGES, LOSSES) for hook in table.values()}
        self._health = HealthMonitor(has_own_loss=not hooks <= {None, *built_in})
        # After a resume, the checkpoint's metrics refill the windows and use up the warnings already given.
        for logs in state.log_history:
            self._health.observe(logs["step"], logs)
        self._write_report()  # or the folder would show an earlier run's page
        self._page_due = 0.0

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "train_runtime" in logs:  # Transformers' totals for the whole run, which are no step's metrics
            self._totals = dict(logs)
        elif self._log:
            self._log.metrics(state.global_step, logs)
            for warning in self._health.observe(state.global_step, logs):
                tqdm.write(printable(f"Warning at step {warning.step}: {warning.problem} {warning.advice}"), sys.stderr)
                self._log.warning(*warning)
            if time.monotonic() >= self._page_due or state.global_step <= args.logging_steps:
                self._write_report()

    def on_rollouts(self, args: VLMGRPOConfig, state: TrainerState, *_: object, groups: list[ScoredGroup]) -> None:
        if self._log:  # filed under the step that they feed, whose metrics describe them
            rows = None if args.dynamic_sampling_rounds else args.prompts_per_rollout
            first_of_task = {group.example.task: group for group in reversed(groups)}
            kept = dict.fromkeys([*groups[:TRAINING_GROUPS], *first_of_task.values()])
            self._log.groups(state.global_step + 1, list(kept), rows=rows)

    def on_validation_rows(self, _: object, state: TrainerState, *__: object, name: str, rows: list[RowResult]) -> None:
        if self._log:
            self._log.rows(state.global_step, name, [row.outcome for row in rows], [row.asked for row in rows])

    def on_verdict(self, _: object, state: TrainerState, *__: object, name: str, verdict: Verdict) -> None:
        if self._log:
            tell(f"Did training help? {name}: {verdict}")
            shown = {"rows": len(verdict.pairs), "figures": verdict.figures(), "findings": verdict.findings()}
            self._log.verdict(state.global_step, set=name, result=verdict.result, **shown)
            self._write_report()

    def on_failure(self, _: object, state: TrainerState, *__: object, error: Exception) -> None:
        if self._log:
            cause = shareable(redact_secrets(str(error)))[:2000]
            self._log.warning(state.global_step, "error", "The run ended with an error.", cause)
            self.on_train_end(_, state)

    def on_validation_samples(
        self, args: TrainingArguments, state: TrainerState, *_: object, name: str, groups: list[ScoredGroup], rows: int
    ) -> None:
        if self._log:
            self._log.groups(state.global_step, groups, name, rows)

    def on_save(self, *_: object, **__: object) -> None:
        self._write_report()  # so that a run which is killed has a page too

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self._log:
            self._log.end(state.global_step, self._totals)
        self._write_report()

    def _write_report(self) -> None:
        began = time.monotonic()
        try:
            if self._log:
                write_report(self._log.folder)
        except VLMGRPOError as error:  # the page can be written later, and the model cannot
            logger.warning(f"The report was not written. {printable(error)}")
        self._page_due = began + max(PAGE_SECONDS, (time.monotonic() - began) / PAGE_SHARE)


def _config(args: TrainingArguments, facts: RunFacts, model: PreTrainedModel) -> dict[str, Any]:
    """The flags, with what a Python script gave in their place."""
    config = {**args.to_dict(), "world_size": args.world_size}
    if "model_name_or_path" not in facts.flags and hasattr(model, "config"):
        tasks = [_as_flags(task, facts) for task in facts.tasks]
        config["model_name_or_path"] = model.config.name_or_path
        config |= {"tasks": tasks} if tasks[0]["name"] else tasks[0]
        config.pop("name", None)
    if len(facts.tasks) == 1:
        config["accuracy_reward"] = facts.accuracy_reward  # the one in use, whether or not the flag named it
    return config | ({"tool_names": list(facts.tools)} if facts.tools else {}) | dict(facts.flags)


def _as_flags(task: TaskFacts, facts: RunFacts) -> dict[str, Any]:
    source = None
    with suppress(DataError):
        source = re.match(r"Row \d+ of (.+?)(?:, line | \(|$)", task.examples[0].origin)
    style, video = task.examples.style, ("video_fps", "max_frames", "video_total_pixels", "frame_list_fps")
    return {
        "name": task.name,
        "dataset_name": [source[1] if source else "rows from Python"],
        "reward_funcs": [name + " (from Python)" * bool(facts.given.get(code_setting(name))) for name in task.rewards],
        "reward_weights": list(task.rewards.values()) or None,
        "accuracy_reward": task.accuracy_reward,
        **{
            name: getattr(style, name)
            for name in ("system_prompt", "question_template", "show_options", "show_context")
        },
        **dict(zip(video, astuple(style.video), strict=True)),
        **facts.given.get("task_settings", {}).get(task.name, [{}])[-1],  # its reward flags
    }
