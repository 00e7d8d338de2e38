"""Flags that cannot work, refused before anything is loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vlm_grpo.config.inherited import check_inherited
from vlm_grpo.engines.vllm.settings import VLLMSettings, check_settings
from vlm_grpo.errors import ConfigError
from vlm_grpo.flags import check_flags
from vlm_grpo.sampling.curriculum import CurriculumSettings

if TYPE_CHECKING:
    from transformers import TrainingArguments

    from vlm_grpo.config.grpo import VLMGRPOConfig

GENERATION_KWARGS = ("suppress_tokens", "eos_token_id", "stop_token_ids")
MOST_SUPPRESSED = 1021  # on a GPU vLLM biases at most 1,024 tokens, and up to three are placeholders


def check_checkpointing(args: TrainingArguments) -> None:
    """For `train` and `sft`, after the parent has read the JSON."""
    every = (args.gradient_checkpointing_kwargs or {}).get("every_n_layers", 1)
    if args.gradient_checkpointing and not (isinstance(every, int | float) and every):
        raise ConfigError(
            f"every_n_layers={every!r} in gradient_checkpointing_kwargs cannot work: it must be 1 or more. To "
            "recompute no layer, pass --gradient_checkpointing false."
        )


def check_before_parent(args: VLMGRPOConfig) -> None:
    """What TRL's own checks would change, or refuse with a remedy that does not always work here."""
    check_flags(args)
    if str(args.pad_to_multiple_of).isdigit():
        raise ConfigError("pad_to_multiple_of is not supported: packed rows have no padding. Drop the flag.")
    if args.use_vllm and args.vllm_importance_sampling_correction and not args.top_k and (args.top_p < 1 or args.min_p):
        raise ConfigError(
            "top_p and min_p change the importance ratio between vLLM and the policy. To correct for that, vLLM must "
            "report the tokens that they leave, which it does only with top_k. Add --top_k 512, or drop them "
            "(validation has --eval_top_p)."
        )


def check_config(args: VLMGRPOConfig) -> None:
    check_inherited(args)
    check_batch(args)
    _check_together(args)
    if args.use_vllm:
        check_settings(VLLMSettings.of(args, sleep=args.vllm_enable_sleep_mode))
    args.prompt_style  # noqa: B018  (building it checks it)
    CurriculumSettings.from_dict(args.curriculum_settings or {})  # type: ignore[arg-type]


def check_batch(args: VLMGRPOConfig) -> None:
    """Each rank's share of an update is whole groups, and a rollout is whole updates."""
    size, steps, group = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.num_generations
    if size * steps % group:
        sizes = [n for n in range(1, size + group + 1) if n * steps % group == 0]
        counts = [n for n in range(1, steps + group + 1) if size * n % group == 0]
        raise ConfigError(
            f"A rank's share of an update is per_device_train_batch_size × gradient_accumulation_steps = {size} × "
            f"{steps} = {size * steps} completions, which is not whole groups of num_generations={group}. Use "
            f"--per_device_train_batch_size {min(sizes, key=lambda n: abs(n - size))} or "
            f"--gradient_accumulation_steps {min(counts, key=lambda n: abs(n - steps))}."
        )
    update, rollout = size * steps * args.world_size, args.generation_batch_size
    if rollout is not None and rollout % update:
        updates = max(1, round(rollout / update))
        raise ConfigError(
            f"A rollout of {rollout} completions is not whole updates of {size} × {steps} × {args.world_size} rank(s) "
            f"= {update}. Use --generation_batch_size {updates * update} or --steps_per_generation {updates * steps}."
        )


def _check_together(args: VLMGRPOConfig) -> None:
    corrected = args.use_vllm and args.vllm_importance_sampling_correction
    by_token = args.vllm_importance_sampling_mode.startswith("token")
    sums_rewards = args.multi_objective_aggregation == "sum_then_normalize"
    staleness, updates = args.max_staleness, args.updates_per_rollout * args.num_iterations
    runs_ahead = args.overlap_rollouts or staleness is not None
    context = (args.max_prompt_length or 0) + (args.max_completion_length or 0)
    share = (args.vllm_engine_kwargs or {}).get("gpu_memory_utilization", 1)  # type: ignore[union-attr]
    if args.fsdp:
        raise ConfigError("fsdp is not supported. Shard the model with DeepSpeed: launch/accelerate_zero3.yaml.")
    if unknown := sorted(set(args.generation_kwargs or ()) - set(GENERATION_KWARGS)):
        raise ConfigError(
            f"generation_kwargs takes only {', '.join(GENERATION_KWARGS)}, not {', '.join(unknown)}. Use the flags "
            "temperature, top_p, top_k, min_p, repetition_penalty and max_completion_length."
        )
    if args.use_vllm and len((args.generation_kwargs or {}).get("suppress_tokens", ())) > MOST_SUPPRESSED:
        raise ConfigError(
            f"vLLM can ban at most {MOST_SUPPRESSED:,} suppress_tokens. List fewer, or pass --use_vllm false."
        )
    if corrected and args.loss_type == "vespo" and not by_token:
        raise ConfigError("loss_type=vespo needs --vllm_importance_sampling_mode token_truncate or token_mask.")
    if runs_ahead and not (corrected and by_token and args.vllm_mode == "dedicated"):
        raise ConfigError(
            f"{'overlap_rollouts' if args.overlap_rollouts else 'max_staleness'} trains on tokens that older weights "
            "drew, on another device. It needs --use_vllm true, --vllm_mode dedicated, "
            "--vllm_importance_sampling_correction true and a token_ mode for that."
        )
    if staleness is not None and staleness < updates - 1:
        raise ConfigError(
            f"A rollout gives {updates} updates, so the last is already {updates - 1} behind its weights, over "
            f"max_staleness={staleness}. Use --max_staleness {2 * updates - 1} to keep two rollouts under way, or "
            "lower steps_per_generation, generation_batch_size or num_iterations."
        )
    if args.vllm_recompute_after_sync and staleness is None:
        raise ConfigError("vllm_recompute_after_sync has no effect without --max_staleness. Add that, or drop it.")
    if args.vllm_data_parallel_size != 1 and not args.use_vllm:
        raise ConfigError("vllm_data_parallel_size counts vLLM engines. Add --use_vllm true, or drop it.")
    if args.use_vllm and (args.vllm_max_model_length or context) < context:
        raise ConfigError(
            f"vllm_max_model_length={args.vllm_max_model_length} is under max_prompt_length + max_completion_length = "
            f"{context}. Drop it, or lower those."
        )
    if args.use_vllm and not (isinstance(share, int | float) and 0 < share <= 1):
        raise ConfigError(
            f"gpu_memory_utilization={share!r} in vllm_engine_kwargs cannot work: it must be above 0 and at most 1."
        )
    if not args.use_vllm and not args.ds3_gather_for_generation:
        raise ConfigError(
            "The Transformers engine needs the whole model on each rank. Drop ds3_gather_for_generation=False, or "
            "pass --use_vllm true."
        )
    if args.top_entropy_quantile < 1 and args.max_tokens_per_micro_batch:
        raise ConfigError(
            "top_entropy_quantile ranks the tokens of a micro-batch, so the gradient would depend on "
            "max_tokens_per_micro_batch. Drop one of the two."
        )
    if args.kl_reward_coef and not sums_rewards:
        raise ConfigError(
            "kl_reward_coef is taken from the summed reward, so it needs --multi_objective_aggregation "
            "sum_then_normalize. Or put the KL in the loss, with --beta."
        )
    if args.advantage_func == "maxrl" and (args.kl_reward_coef or not sums_rewards):
        raise ConfigError(
            "maxrl needs rewards of 0 or more. Drop kl_reward_coef and normalize_then_sum, which give negative ones."
        )
    if args.curriculum and args.pass_rate_sampling:
        raise ConfigError("curriculum and pass_rate_sampling both pick rows. Drop one.")
    if args.perception_entropy_coef != type(args).perception_entropy_coef and not args.perception_coef:
        raise ConfigError("perception_entropy_coef has no effect without --perception_coef. Add that, or drop it.")
    if args.curriculum_settings and not args.curriculum:
        raise ConfigError("curriculum_settings needs --curriculum true.")
