"""Keeps the run log, its health warnings and `report.html`, on the main rank."""

import logging
import sys
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerState, TrainingArguments

from vlm_grpo.errors import VLMGRPOError
from vlm_grpo.records import ScoredGroup
from vlm_grpo.report import write_report
from vlm_grpo.runlog import RunLog
from vlm_grpo.runlog.facts import RunFacts
from vlm_grpo.runlog.health import HealthMonitor
from vlm_grpo.terminal import printable

logger = logging.getLogger(__name__)

TRAINING_GROUPS = 2  # kept of a rollout: its first, which are as good as a random draw since rows are shuffled


class RunLogCallback(TrainerCallback):
    def __init__(self, facts: Callable[[], RunFacts]) -> None:
        self._facts = facts
        self._log: RunLog | None = None  # stays None off the main rank, and for an `evaluate()` with no `train()`
        self._health = HealthMonitor()
        self._totals: dict[str, Any] = {}
        self._validation_rows: dict[str, int] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if not state.is_world_process_zero:
            return
        facts = self._facts()
        self._log = RunLog(args.output_dir, state.global_step, facts.checkpoint)
        config = {**args.to_dict(), "world_size": args.world_size, **facts.flags}
        config["accuracy_reward"] = facts.accuracy_reward  # the one in use, whether or not the flag named it
        if facts.tools:  # from flags or from Python objects
            config["tool_names"] = list(facts.tools)
        self._validation_rows = {name or "validation": rows for name, rows in facts.validation_rows.items()}
        self._log.start(state.global_step, state.max_steps, config)
        # After a resume, the checkpoint's metrics refill the windows and use up the warnings already given.
        self._health = HealthMonitor()
        for logs in state.log_history:
            self._health.observe(logs["step"], logs)
        self._write_report()  # or the folder would show an earlier run's page until the first checkpoint

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "train_runtime" in logs:  # Transformers' totals for the whole run, which are no step's metrics
            self._totals = dict(logs)
        elif self._log:
            self._log.metrics(state.global_step, logs)
            for warning in self._health.observe(state.global_step, logs):
                tqdm.write(f"Warning at step {warning.step}: {warning.problem} {warning.advice}", file=sys.stderr)
                self._log.warning(warning.step, warning.code, warning.problem, warning.advice)

    def on_rollouts(self, args: Any, state: TrainerState, *_: Any, groups: list[ScoredGroup], **__: Any) -> None:
        if self._log:  # filed under the step that they feed, whose metrics describe them
            rows = None if args.dynamic_sampling_rounds else args.prompts_per_rollout
            self._log.groups(state.global_step + 1, groups[:TRAINING_GROUPS], rows=rows)

    def on_validation_samples(
        self, args: TrainingArguments, state: TrainerState, *_: Any, name: str, groups: list[ScoredGroup], **__: Any
    ) -> None:
        if self._log:
            self._log.groups(state.global_step, groups, name, self._validation_rows.get(name))

    def on_save(self, *_: Any, **__: Any) -> None:
        self._write_report()  # so that a run which is killed has a page too

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._log:
            self._log.end(state.global_step, self._totals)
        self._write_report()

    def _write_report(self) -> None:
        try:
            if self._log:
                write_report(self._log.folder)
        except VLMGRPOError as error:  # the page can be written later, and the model cannot
            logger.warning(f"The report was not written. {printable(error)}")
