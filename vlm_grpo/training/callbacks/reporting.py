"""Adds all that shows a run: the summary, the run log and its page, one progress bar and wandb's tables."""

from collections.abc import Callable

from transformers import PrinterCallback
from transformers.integrations import WandbCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK
from transformers.trainer_callback import CallbackHandler

from vlm_grpo.runlog.facts import RunFacts
from vlm_grpo.training.callbacks.progress import ProgressBarCallback
from vlm_grpo.training.callbacks.run_log import RunLogCallback
from vlm_grpo.training.callbacks.summary import SummaryCallback
from vlm_grpo.training.callbacks.wandb_samples import WandbSamplesCallback


def add_reporting(handler: CallbackHandler, facts: Callable[[], RunFacts]) -> None:
    """`facts` is called when training begins, since the flags and the checkpoint are not known before."""
    handler.remove_callback(PrinterCallback)
    handler.remove_callback(DEFAULT_PROGRESS_CALLBACK)
    handler.add_callback(SummaryCallback(facts))
    handler.add_callback(RunLogCallback(facts))
    handler.add_callback(ProgressBarCallback())
    if any(isinstance(callback, WandbCallback) for callback in handler.callbacks):
        handler.add_callback(WandbSamplesCallback())
