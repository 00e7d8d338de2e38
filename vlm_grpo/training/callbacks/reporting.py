"""Gives a trainer all that shows a run: the run log, health warnings, one progress bar and wandb's tables."""

from typing import Any

from transformers import PrinterCallback, Trainer
from transformers.integrations import WandbCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from vlm_grpo.training.callbacks.health import HealthCallback
from vlm_grpo.training.callbacks.progress import ProgressBarCallback
from vlm_grpo.training.callbacks.run_log import RunLogCallback
from vlm_grpo.training.callbacks.wandb_samples import WandbSamplesCallback


def add_reporting(trainer: Trainer, extra_config: dict[str, Any] | None = None) -> None:
    """`extra_config`, and the trainer's `run_flags` and `resumed_from` if it has them, are read as training begins."""
    run_log = RunLogCallback(
        config=lambda: {**(extra_config or {}), **getattr(trainer, "run_flags", {})},
        checkpoint=lambda: getattr(trainer, "resumed_from", None),
    )
    trainer.remove_callback(PrinterCallback if trainer.args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
    trainer.add_callback(run_log)
    trainer.add_callback(ProgressBarCallback())
    trainer.add_callback(HealthCallback(run_log.record_warning))
    if any(isinstance(callback, WandbCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(WandbSamplesCallback())
