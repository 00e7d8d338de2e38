"""The disk space that a run's checkpoints and its final model fill."""

import shutil
from collections.abc import Sequence
from copy import copy
from math import ceil, inf
from pathlib import Path
from typing import Any

from vlm_grpo.errors import ConfigError
from vlm_grpo.planning.memory import optimizer_state
from vlm_grpo.planning.run import Run

MARGIN = 1.05  # for a checkpoint's small files, and the logs


def model_bytes(run: Run) -> float:
    """Of the saved model, or of the adapter alone."""
    return run.model.adapter * run.trainable_bytes or run.model.parameters * run.weight_bytes


def checkpoint_bytes(run: Run, args: Any) -> float:
    if args.save_only_model:
        return model_bytes(run)
    # DeepSpeed's own files repeat the weights: all of them below stage 3, and the frozen ones at stage 3.
    repeated = 0 if run.deepspeed is None else model_bytes(run) if run.stage < 3 else 0
    if run.stage == 3 and not run.model.adapter:
        repeated = run.model.frozen * run.weight_bytes
    return model_bytes(run) + optimizer_state(run) + repeated


def disk_bytes(run: Run, args: Any, steps: int | None, done: Sequence[int] = ()) -> float | None:
    """The final model, and the most checkpoints at once beyond those that a resumed run has, of the steps in `done`.

    An old one is deleted only after the new one is whole, and the best is kept beside the newest.
    """
    kept = max(args.save_total_limit, 2 if args.metric_for_best_model else 1) if args.save_total_limit else inf
    saves = 0 if args.save_strategy == "no" else inf if steps is None else _saves(args, steps, max(done, default=0))
    count = min(saves, max(1, kept + 1 - len(done)))
    return None if count == inf else count * checkpoint_bytes(run, args) + model_bytes(run)


def _saves(args: Any, steps: int, done: int) -> int:
    interval = args.eval_steps if args.save_strategy == "best" else args.save_steps
    if args.save_strategy == "epoch" or not interval:
        interval = ceil(steps / ceil(args.num_train_epochs))
    intervals = [interval, args.eval_steps] if args.metric_for_best_model and args.eval_steps else [interval]
    # Each new best is saved too.
    return max(0, *(ceil((steps - done) / (each if each >= 1 else ceil(steps * each))) for each in intervals))


def check_disk(run: Run, args: Any, steps: int | None) -> None:
    """A run that is already in the folder is either resumed or replaced."""
    folder = Path(args.output_dir).absolute()
    disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    saved = {int(path.name[11:]): path for path in folder.glob("checkpoint-*") if path.name[11:].isdigit()}
    free, done = disk.free, list(saved)
    if args.overwrite_output_dir and not args.resume_from_checkpoint:
        replaced = [*folder.glob("*.safetensors"), *(file for path in saved.values() for file in path.rglob("*"))]
        free, done = free + sum(file.stat().st_size for file in replaced if file.is_file()), []

    def needed(limit: int | None) -> float:
        limited = copy(args)
        limited.save_total_limit = limit
        return MARGIN * (disk_bytes(run, limited, steps, done) or 0)

    if (wanted := needed(args.save_total_limit)) <= free or not disk.total:  # some mounts report no size
        return
    each = checkpoint_bytes(run, args)
    limit = next((limit for limit in range(len(done) + int(free // each), 0, -1) if needed(limit) <= free), None)
    keep_fewer = f"Pass --save_total_limit {limit}, make" if limit else "Make"
    raise ConfigError(
        f"The run's checkpoints, of {each / 1e9:,.1f} GB each, and its final model need {wanted / 1e9:,.1f} GB more. "
        f"{folder} has room for {free / 1e9:,.1f} GB. {keep_fewer} room on that disk, or choose another --output_dir."
    )
