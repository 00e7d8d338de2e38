"""Ends a run that does not learn, and says why: its rewards teach it nothing, or validation has stopped improving."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState
from trl.trainer.utils import redact_secrets

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import ConfigError, TrainingError
from vlm_grpo.records import ScoredGroup
from vlm_grpo.rewards import find_answer
from vlm_grpo.runlog.events import finite
from vlm_grpo.terminal import shorten, tell

# The fewest groups that show it, so that small batches with rare successes go on.
GROUPS_AT_START, GROUPS_AFTER_LEARNING = 48, 256
NEARLY_ALL = 0.9
ALWAYS_RIGHT = "The model is always right on these rows. Use harder rows, or a higher --temperature."


class _Seen(NamedTuple):
    """A group, as shares of its completions."""

    right: float
    cut_off: float
    unanswered: float
    shown: str


class StuckCallback(TrainerCallback):
    def __init__(self, ranks: Ranks, has_own_advantage: bool, fail: Callable[[TrainingError], None]) -> None:
        self.ranks, self.has_own_advantage, self.fail = ranks, has_own_advantage, fail

    def on_train_begin(self, args: VLMGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        self._idle: list[_Seen] = []  # of all ranks, since the last group with signal
        self._rollouts, self._has_learnt, self._is_done = 0, False, False

    def on_rollouts(
        self, args: VLMGRPOConfig, state: TrainerState, *_: object, groups: list[ScoredGroup], **__: object
    ) -> None:
        either = any if self.has_own_advantage else all  # the curriculum may leave out groups whose rewards differ
        if any(self.ranks.gather(any(either([g.rewards_differ, any(g.advantages)]) for g in groups))):
            self._idle, self._rollouts, self._has_learnt = [], 0, True
            return
        self._idle += self.ranks.concat(list(map(_seen, groups)))
        self._rollouts += 1
        enough = GROUPS_AFTER_LEARNING if self._has_learnt else GROUPS_AT_START
        if not 0 < args.max_idle_rollouts <= self._rollouts or len(self._idle) < enough:
            return
        cause = self._cause(args)
        message = (
            f"No group had an advantage in the last {self._rollouts} rollouts ({len(self._idle):,} prompts), so the "
            f"run stops at step {state.global_step + 1}. {cause}\n{self._idle[0].shown}\n{self._idle[-1].shown}\n"
            "To go on regardless, pass --max_idle_rollouts 0."
        )
        self._is_done = cause == ALWAYS_RIGHT and (self._has_learnt or state.global_step >= self._rollouts)
        if not self._is_done:
            self.fail(TrainingError(message))
        elif self.ranks.is_main:  # it has learnt all that there is, which is no failure
            tell(message)

    def on_step_end(self, args: VLMGRPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._is_done:
            control.should_training_stop = True
            control.should_save, control.should_evaluate = args.save_strategy != "no", args.eval_strategy != "no"

    def _cause(self, args: VLMGRPOConfig) -> str:
        *shares, _ = zip(*self._idle, strict=True)
        right, cut_off, unanswered = map(fmean, shares)
        if right >= NEARLY_ALL:
            return ALWAYS_RIGHT
        if cut_off >= NEARLY_ALL:
            return (
                f"Completions are always cut off, at max_completion_length={args.max_completion_length}. Raise it, or "
                "ask for a shorter answer with --question_template."
            )
        if unanswered >= NEARLY_ALL:
            return (
                "No answer is found in the completions. Ask for the answer in a form that the model follows with "
                "--question_template, or teach it the format with `vlm-grpo sft`."
            )
        if right <= 1 - NEARLY_ALL:
            return (
                "The model is never right. Check the references with `vlm-grpo check`. Then try easier rows, more "
                "--num_generations, `vlm-grpo sft` or --teacher_model_name_or_path. If your reward gives partial "
                "credit, say what counts as right with --right_threshold."
            )
        return "Each prompt gets the same reward every time. Raise --temperature or --num_generations."


def _seen(group: ScoredGroup) -> _Seen:
    example, completions = group.example, group.completions
    shown = f"{example.origin}, whose answer is {shorten(str(example.solution), 80)!r}, got a reward of "
    return _Seen(
        right=fmean(map(bool, group.right)),
        cut_off=fmean(completion.reached_limit for completion in completions),
        unanswered=fmean(find_answer(text) is None for text in group.texts),
        shown=f"  {shown}{group.totals[0]} for {shorten(redact_secrets(group.texts[0]), 300)!r}",
    )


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
        tell(
            f"The run ends at step {state.global_step:,}: {key} has not improved in the {len(later)} validations since "
            f"step {best:,}. To go on, resume with a higher --early_stopping_patience, or 0."
        )
    return True
