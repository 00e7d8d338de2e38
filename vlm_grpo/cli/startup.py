"""The start and the end of `train` and `sft`."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from signal import SIGINT
from typing import Any

from vlm_grpo.report import REPORT_NAME
from vlm_grpo.terminal import library_bars, printable
from vlm_grpo.training.callbacks.stopping import Interrupted


def run_and_report(build: Callable[[], Any], save: Callable[[Any], None], args: Any) -> int:
    """Build a trainer, train, save the model and say where it is. Returns the command's exit status."""
    with library_bars(shown=args.process_index == 0):
        trainer = build()
    with library_bars(shown=False), trainer.checkpoints.locked():
        with suppress(Interrupted):
            trainer.train()
        if signal := trainer.stopping.signal:
            cause, step = "Ctrl-C" if signal == SIGINT else signal.name, trainer.state.global_step
            summary = f"{cause} stopped the run at step {step}. To go on, add --resume_from_checkpoint auto."
        else:
            save(trainer)
            summary = f"Model: {args.output_dir}"
    if trainer.ranks.is_main:
        print(printable(f"{summary}\nReport: {Path(args.output_dir).resolve() / REPORT_NAME}"), file=sys.stderr)
    trainer.ranks.leave_at_exit()
    return 128 + signal if signal else 0  # as a shell would, so that no script takes a stopped run for a finished one
