"""The disk space that a run's checkpoints and its final model fill."""

import shutil
from collections.abc import Sequence
from math import ceil, inf
from pathlib import Path

from transformers import TrainingArguments

from vlm_grpo.errors import ConfigError
from vlm_grpo.planning.memory import optimizer_state
from vlm_grpo.planning.run import Weights

MARGIN = 1.05  # for a checkpoint's small files, and the logs


def model_bytes(weights: Weights) -> float:
    """Of the saved model, or of the adapter alone."""
    return weights.model.adapter * weights.trainable_bytes or weights.model.parameters * weights.weight_bytes


def checkpoint_bytes(weights: Weights) -> float:
    if weights.args.save_only_model:
        return model_bytes(weights)
    # DeepSpeed's own files repeat the weights: all of them below stage 3, and the frozen ones at stage 3.
    repeated = model_bytes(weights) if weights.deepspeed and weights.zero.stage < 3 else 0
    if weights.zero.stage == 3 and not weights.model.adapter:
        repeated = weights.model.frozen * weights.weight_bytes
    return model_bytes(weights) + optimizer_state(weights) + repeated


def disk_bytes(weights: Weights, rows: int | None, done: Sequence[int] = ()) -> float | None:
    """The final model, and the most checkpoints at once beyond those that a resumed run has, of the steps in `done`.

    An old one is deleted only after the new one is whole, and the best is kept beside the newest. None if they pile
    up for an unknown number of steps.
    """
    args, steps = weights.args, step_count(weights.args, rows)
    kept = max(args.save_total_limit, 2 if args.metric_for_best_model else 1) if args.save_total_limit else inf
    saves = 0 if args.save_strategy == "no" else inf if steps is None else _saves(args, steps, max(done, default=0))
    count = min(saves, max(1, kept + 1 - len(done)))
    merged = weights.model.parameters * weights.loaded_bytes if weights.model.adapter and _is_sft(args) else 0
    return None if count == inf else count * checkpoint_bytes(weights) + model_bytes(weights) + merged


def step_count(args: TrainingArguments, rows: int | None) -> int | None:
    """None if it depends on a data set that is not known."""
    if args.max_steps > 0:
        return args.max_steps
    if rows is None:
        return None
    update = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    if _is_sft(args):
        return ceil(args.num_train_epochs * ceil(rows / update))
    rollouts = max(1, rows * args.num_generations // (update * args.updates_per_rollout))
    return ceil(args.num_train_epochs * rollouts * args.updates_per_rollout * args.num_iterations)


def _is_sft(args: TrainingArguments) -> bool:
    return not hasattr(args, "num_generations")


def _saves(args: TrainingArguments, steps: int, done: int) -> int:
    interval = args.eval_steps if args.save_strategy == "best" else args.save_steps
    if args.save_strategy == "epoch" or not interval:
        interval = ceil(steps / ceil(args.num_train_epochs))
    intervals = [interval, args.eval_steps] if args.metric_for_best_model and args.eval_steps else [interval]
    # Each new best is saved too.
    return max(0, *(ceil((steps - done) / (each if each >= 1 else ceil(steps * each))) for each in intervals))


def check_disk(weights: Weights, rows: int | None, resumes: bool) -> None:
    """Unless it `resumes` the run that is in the folder, that one is about to be deleted."""
    folder = Path(weights.args.output_dir).absolute()
    disk = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    saved = {int(path.name[11:]): path for path in folder.glob("checkpoint-*") if path.name[11:].isdigit()}
    free, done = disk.free, list(saved)
    if not resumes:
        replaced = [*folder.glob("*.safetensors"), *(file for path in saved.values() for file in path.rglob("*"))]
        free, done = free + sum(file.stat().st_size for file in replaced if file.is_file()), []

    def needed(limit: int | None) -> float:
        return MARGIN * (disk_bytes(weights.with_flags(save_total_limit=limit), rows, done) or 0)

    if (wanted := needed(weights.args.save_total_limit)) <= free or not disk.total:  # some mounts report no size
        return
    each = checkpoint_bytes(weights)
    limit = next((limit for limit in range(len(done) + int(free // each), 0, -1) if needed(limit) <= free), None)
    keep_fewer = f"Pass --save_total_limit {limit}, make" if limit else "Make"
    raise ConfigError(
        f"The run's checkpoints, of {each / 1e9:,.1f} GB each, and its final model need {wanted / 1e9:,.1f} GB more. "
        f"{folder} has room for {free / 1e9:,.1f} GB. {keep_fewer} room on that disk, or choose another --output_dir."
    )
