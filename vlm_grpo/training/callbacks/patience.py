"""Ends a run whose validation has stopped improving. It reads only the Trainer's state, which a checkpoint holds."""

import sys

from transformers import TrainerCallback, TrainerControl, TrainerState

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.errors import ConfigError
from vlm_grpo.runlog.events import finite


class PatienceCallback(TrainerCallback):
    def __init__(self, args: VLMGRPOConfig) -> None:
        if args.early_stopping_patience and args.eval_strategy == "no":
            raise ConfigError("early_stopping_patience needs validation. Give --eval_dataset_name, or drop it.")

    def on_train_begin(self, args: VLMGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        if _has_run_out(args, state):
            state.max_steps = state.global_step  # as for a finished run, a resume takes no more steps

    def on_evaluate(self, args: VLMGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if _has_run_out(args, state):
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"


def _has_run_out(args: VLMGRPOConfig, state: TrainerState) -> bool:
    """Says so too. As for the best checkpoint, the validation before training does not count."""
    if not args.early_stopping_patience or state.best_metric is None or state.global_step >= state.max_steps:
        return False
    key, sign = f"eval_{args.metric_for_best_model.removeprefix('eval_')}", 1 if args.greater_is_better else -1
    scores = {it["step"]: it[key] for it in state.log_history if it["step"] and finite(it.get(key)) is not None}
    best = state.best_global_step or next((step for step, score in scores.items() if score == state.best_metric), 0)
    later = [score for step, score in scores.items() if step > best]
    if len(later) < args.early_stopping_patience or sign * later[-1] > sign * state.best_metric:
        return False
    if state.is_world_process_zero:
        print(
            f"The run ends at step {state.global_step:,}: {key} has not improved in the {len(later)} validations since "
            f"step {best:,}. To go on, resume with a higher --early_stopping_patience, or 0.",
            file=sys.stderr,
        )
    return True
