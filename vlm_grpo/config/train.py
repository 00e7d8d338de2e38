"""The flags of `train`. Some are TRL's, declared again with our defaults and rules."""

from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.config.shared import SharedFlags
from vlm_grpo.engines.flags import TrainingEngineFlags
from vlm_grpo.flags import (
    FIXED,
    HARMLESS,
    IGNORED,
    POSITIVE,
    REBATCHES,
    REORDERS,
    RESCORES,
    SHARE,
    Check,
    at_least,
    flag,
)
from vlm_grpo.rewards.flags import RewardFlags
from vlm_grpo.tools.flags import ToolFlags

RANK_TIMEOUT = 300.0  # seconds
SWITCH: dict[str, Any] = {"nargs": "?", "const": True}  # HfArgumentParser gives these only to a plain bool
BUDGET = Check(lambda value: value == "auto" or POSITIVE.holds(value), "a number or `auto`")


@dataclass
class RewardArguments:
    reward_funcs: list[str] = flag(
        ["accuracy", "format"], "Rewards: built-in names, file.py:function, module:function or a reward model's id."
    )
    tasks: list[dict[str, Any]] = field(default_factory=list)  # a recipe's; no flag


@dataclass
class TrainFlags(SharedFlags, TrainingEngineFlags, RewardFlags, ToolFlags):
    # The batch. These count completions, as in TRL.
    num_generations: int = flag(8, "Completions per prompt.", at_least(1), FIXED)
    per_device_train_batch_size: int = flag(
        None,
        "Completions per device in one micro-batch (default: 8, if any batch flag is given).",
        at_least(1),
        HARMLESS,
    )
    gradient_accumulation_steps: int = flag(
        None, "Micro-batches per update. With no batch flag, an update has 32 prompts or more.", at_least(1), HARMLESS
    )
    generation_batch_size: int = flag(None, "Completions in a rollout, on all ranks.", at_least(1), REBATCHES)
    steps_per_generation: int = flag(None, "Micro-batches in a rollout.", at_least(1), IGNORED)
    num_iterations: int = flag(1, "Passes over each rollout.", at_least(1), REBATCHES)
    max_tokens_per_micro_batch: int | str | None = flag(
        None, "Size micro-batches by tokens: a number, or `auto` (the default with no batch flag).", BUDGET, HARMLESS
    )
    share_prompt: bool = flag(
        True, "Compute a group's prompt and images once. False gives padded rows.", on_resume=HARMLESS
    )

    # The objective
    learning_rate: float = flag(
        None, "Default: 1e-6, × 10 for LoRA, and × 20 for a model under 1B parameters.", at_least(0), HARMLESS
    )
    lr_scheduler_type: str = flag(None, "Transformers' name of a schedule (default: constant).", on_resume=HARMLESS)
    freeze_vision_tower: bool = flag(
        None,
        "Train the language model only, and encode each image once (default: under 1B parameters, with no batch flag).",
        on_resume=FIXED,
        **SWITCH,
    )
    reward_weights: list[float] | None = flag(None, "One weight per reward.")
    advantage_func: str = flag("grpo", "From a group's rewards to advantages: grpo, maxrl or file.py:function.")
    loss_func: str | None = flag(
        None, "The loss per token: grpo, cispo, sapo, vespo, dppo or file.py:function (default: that of loss_type)."
    )
    beta: float = flag(0.0, "The weight of the KL penalty against the starting model.", at_least(0))
    kl_reward_coef: float = flag(
        0.0, "Take this × a completion's KL from its reward. `beta` is the KL in the loss.", at_least(0)
    )
    teacher_model_name_or_path: str | None = flag(
        None, "A model that scores the student's tokens. With `--reward_funcs none`, only it teaches."
    )
    teacher_coef: float = flag(1.0, "The weight of the teacher's term beside the rewards' advantage.", POSITIVE)
    teacher_kl: str = flag(
        "sampled", "From the sampled tokens, or the exact reverse KL over the vocabulary.", choices=["sampled", "full"]
    )
    perception_coef: float = flag(
        0.0, "Reward the KL to the policy with most of each image blackened. Its authors use 0.01 or 0.02.", at_least(0)
    )
    perception_entropy_coef: float = flag(0.03, "The entropy penalty that guards that term.", at_least(0))
    mask_unfinished_episodes: bool = flag(
        False, "Take episodes that reach a limit out of the loss. Their rewards stay in the baseline."
    )
    vllm_importance_sampling_mode: str = flag(
        "token_truncate",
        "How the ratio of the policy's probabilities to the engine's is bounded.",
        choices=["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"],
    )

    # Rollouts
    max_completion_length: int = flag(
        None, "The most tokens in a completion (default: 2,048 if that fits, or 512 under 1B).", at_least(1), RESCORES
    )
    temperature: float = flag(1.0, "The sampling temperature.", POSITIVE)
    overlap_rollouts: bool = flag(
        False, "Let a dedicated vLLM sample the next rollout during this update.", on_resume=HARMLESS
    )
    max_staleness: int | None = flag(
        None, "Let a dedicated vLLM run this many updates ahead of training, such as 4.", at_least(0)
    )
    vllm_max_model_length: int | None = flag(
        None, "The engine's context length (default: max_prompt_length + max_completion_length).", on_resume=HARMLESS
    )
    dataloader_num_workers: int = flag(0, "Threads that prepare the next rollout's images. 0 is 1.", on_resume=HARMLESS)
    dynamic_sampling_rounds: int = flag(
        0, "Rounds of fresh prompts that may replace groups with equal rewards.", at_least(0)
    )
    curriculum: bool = flag(False, "Draw prompts with the frontier curriculum.", on_resume=REORDERS)
    pass_rate_sampling: bool = flag(
        False, "Prefer the rows that the model gets right about half of the time.", on_resume=REORDERS
    )
    curriculum_settings: dict | str | None = flag(None, "The curriculum's settings, as JSON.")

    # Validation
    validation_size: float | None = flag(
        None,
        "Rows to hold out, or a fraction under 1, or 0 (default: a fifth, up to 500, of a set of 100 rows or more).",
        at_least(0),
        HARMLESS,
    )
    eval_strategy: str = flag(
        None,
        "When to validate (default: steps, if there are rows).",
        on_resume=HARMLESS,
        choices=["no", "steps", "epoch"],
    )
    eval_on_start: bool | None = flag(None, "Validate before training (default: true).", on_resume=IGNORED, **SWITCH)
    load_best_model_at_end: bool | None = flag(
        None, "End with the weights that validated best (default: true).", on_resume=HARMLESS, **SWITCH
    )
    per_device_eval_batch_size: int = flag(
        32, "Validation prompts that a rank hands to the engine at a time.", at_least(1), HARMLESS
    )
    eval_temperature: float | None = flag(
        None, "Validation's temperature; 0 is greedy (default: 0 for one completion).", at_least(0), HARMLESS | RESCORES
    )
    eval_top_p: float | None = flag(None, "Validation's top-p (default: training's).", SHARE, HARMLESS | RESCORES)
    eval_sampling: dict | str | None = flag(
        None, 'Settings by set, as {"aime": {"n": 16, "temperature": 0.7}}.', on_resume=HARMLESS | RESCORES
    )
    eval_samples_to_log: int = flag(4, "Groups of each validation set that go into the run log.", at_least(0), HARMLESS)
    early_stopping_patience: int = flag(
        0, "End the run after this many validations in a row with no new best. 0 is never.", at_least(0), HARMLESS
    )

    # The run
    save_steps: float = flag(
        None, "Save every this many updates (default: 500, keeping only the newest and the best).", on_resume=HARMLESS
    )
    max_skipped_updates: int = flag(
        3, "Non-finite gradients in a row before the run saves and stops.", at_least(1), HARMLESS
    )
    max_idle_rollouts: int = flag(
        16,
        "Rollouts in a row with no advantage in any group before the run stops. 0 is no limit.",
        at_least(0),
        HARMLESS,
    )
    rank_timeout: float = flag(
        RANK_TIMEOUT, "Seconds without a sign of life from a rank before the others exit.", POSITIVE, HARMLESS
    )
