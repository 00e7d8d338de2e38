"""The flags whose default depends on the model, the data or the run that is resumed.

Such a flag is None until it is chosen. `args.chosen` holds what was chosen, so a value that differs was given.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import ceil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlm_grpo.config.grpo import VLMGRPOConfig

SMALL = 1e9  # parameters. A smaller model learns at a far higher rate, from small batches of short completions.
BATCH_FLAGS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
    "steps_per_generation",
)
PROMPTS, PROMPTS_PER_RANK = 32, 8  # in an update: whichever is more. A small model has only the second
RATE, LORA_FACTOR, SMALL_FACTOR = 1e-6, 10, 20
COMPLETION_LIMITS, SMALL_LIMIT = (2048, 1024, 512), 512  # the first that fits
HELD_OUT_SHARE, MOST_HELD_OUT, FEWEST_ROWS = 0.2, 500, 100
VALIDATIONS, LONGEST_INTERVAL = 10, 100
SCHEDULE_FLAGS = ("eval_strategy", "eval_steps", "eval_on_start", "eval_temperature", "load_best_model_at_end")

Saved = Mapping[str, Any]  # the settings of the checkpoint that is resumed; empty for a new run


def first_values(args: VLMGRPOConfig) -> dict[str, Any]:
    """For the flags that were not given, until the model and the data are known."""
    has_plateau = str(args.lr_scheduler_type).lower().endswith(("plateau", "greedy"))
    values = {
        "learning_rate": RATE,
        "lr_scheduler_type": "constant_with_warmup" if args.warmup_steps else "constant",
        "max_completion_length": _longest(args, COMPLETION_LIMITS[0]),
        **dict.fromkeys(SCHEDULE_FLAGS),
        "eval_strategy": "steps" if has_plateau else "no",
        "eval_on_start": False,
        "load_best_model_at_end": False,
        "metric_for_best_model": None,
        "save_steps": 500,
        "save_total_limit": None,
    }
    # `top_entropy_quantile` ranks the tokens of a micro-batch, which a token budget would make a matter of chance.
    if all(getattr(args, name) is None for name in BATCH_FLAGS) and args.top_entropy_quantile >= 1:
        values |= {"per_device_train_batch_size": max(1, args.num_generations), "gradient_accumulation_steps": 1}
        values |= {"max_tokens_per_micro_batch": "auto", "freeze_vision_tower": False}
    else:  # TRL's, which are not chosen again
        fixed = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "freeze_vision_tower": False}
        args.__dict__.update({name: value for name, value in fixed.items() if getattr(args, name) is None})
    return {name: value for name, value in values.items() if getattr(args, name) is None}


def choose_batch(args: VLMGRPOConfig, is_small: bool = False, saved: Saved | None = None) -> None:
    if "per_device_train_batch_size" not in args.chosen:
        return
    prompts = PROMPTS_PER_RANK if is_small else max(PROMPTS_PER_RANK, ceil(PROMPTS / args.world_size))
    # The token budget divides an update, so it is one batch to the Trainer.
    sizes = {"per_device_train_batch_size": prompts * args.num_generations, "gradient_accumulation_steps": 1}
    _choose(args, saved or {}, **sizes, max_tokens_per_micro_batch="auto", freeze_vision_tower=is_small)
    args.steps_per_generation = (saved or {}).get("steps_per_generation") or args.gradient_accumulation_steps
    args.generation_batch_size = args.per_device_train_batch_size * args.steps_per_generation * args.world_size


def choose_for_model(
    args: VLMGRPOConfig, parameters: float, has_adapter: bool, saved: Saved, fits: Callable[[], bool]
) -> None:
    """`fits` says whether the run fits in memory with `args` as they are at that moment."""
    is_small = parameters < SMALL
    choose_batch(args, is_small, saved)
    rate = float(f"{RATE * (LORA_FACTOR if has_adapter else 1) * (SMALL_FACTOR if is_small else 1):.2g}")
    _choose(args, saved, learning_rate=rate, lr_scheduler_type=args.lr_scheduler_type)
    for limit in [SMALL_LIMIT] if is_small else COMPLETION_LIMITS:
        _choose(args, saved, max_completion_length=_longest(args, limit))
        if saved or is_small or "max_completion_length" not in args.chosen or fits():
            break


def held_out_size(args: VLMGRPOConfig, rows: int) -> float:
    """For a training set of `rows` that comes with no validation set."""
    if (size := args.validation_size) is not None:
        return size if size >= 1 else ceil(size * rows)
    is_off = args.eval_strategy == "no" and "eval_strategy" not in args.chosen
    return 0 if is_off or rows < FEWEST_ROWS else min(MOST_HELD_OUT, round(HELD_OUT_SHARE * rows))


def choose_validation(args: VLMGRPOConfig, rows: int | None, held_out: int, saved: Saved) -> None:
    """`rows` is the training set's length, if it has one, and `held_out` that of all validation sets."""
    has_schedule, chosen = saved.get("eval_strategy", "no") != "no", args.chosen
    kept = saved if has_schedule else {}
    strategy = "epoch" if args.save_strategy == "epoch" and "eval_steps" in chosen else "steps"
    _choose(args, kept if held_out else {}, eval_strategy=strategy if held_out else "no")
    validates = args.eval_strategy != "no"
    is_sampled = (args.num_generations_eval or 1) > 1 or args.eval_top_p or args.eval_sampling
    can_go_back = args.save_strategy != "no" and not (args.save_only_model and args.deepspeed_plugin)
    _choose(
        args,
        kept if validates else {},
        eval_steps=(_interval(args, rows, held_out) if "save_steps" in chosen else args.save_steps)
        if validates
        else None,
        eval_on_start=validates,
        eval_temperature=None if is_sampled else 0.0,
        load_best_model_at_end=validates and can_go_back,
        metric_for_best_model="eval_mean" if validates else None,
    )
    keeps_all = "save_steps" not in chosen or args.save_strategy != "steps"
    _choose(args, saved, save_steps=args.save_steps, save_total_limit=None if keeps_all else 2)
    if args.greater_is_better is None and args.metric_for_best_model:
        args.greater_is_better = not args.metric_for_best_model.endswith("loss")


def _interval(args: VLMGRPOConfig, rows: int | None, held_out: int) -> int:
    """A tenth of the run, but so that training sees twice as many prompts as validation."""
    updates = args.updates_per_rollout * args.num_iterations
    epoch = (rows or 0) // args.prompts_per_rollout * updates
    steps = args.max_steps if args.max_steps > 0 else args.num_train_epochs * epoch
    return max(
        min(ceil(steps / VALIDATIONS), LONGEST_INTERVAL), ceil(2 * held_out / args.prompts_per_rollout) * updates
    )


def _longest(args: VLMGRPOConfig, limit: int) -> int:
    room = (args.vllm_max_model_length or 0) - (args.max_prompt_length or 0)
    return min(limit, room) if args.use_vllm and room > 0 else limit


def _choose(args: VLMGRPOConfig, saved: Saved, **values: Any) -> None:
    """Set those that were not given. A resumed run keeps its own."""
    for name, value in values.items():
        if name in args.chosen and getattr(args, name) == args.chosen[name]:
            args.set_chosen(name, saved.get(name, value))
        else:  # a program may have set it since
            args.chosen.pop(name, None)
