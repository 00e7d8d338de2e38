"""The rules of the flags that we inherit from Transformers and TRL as they are, and of a run's other settings."""

from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from vlm_grpo.config.shared import ModelFlags, SFTFlags
from vlm_grpo.config.train import TrainFlags
from vlm_grpo.data import DataArguments
from vlm_grpo.flags import (
    FIXED,
    HARMLESS,
    IGNORED,
    POSITIVE,
    REBATCHES,
    REORDERS,
    RESCORES,
    RULES,
    SHARE,
    Rule,
    at_least,
    declared_in,
    one_of,
)

# The first line with a matching pattern counts. A flag that is not here has no check, and makes a resume sample again.
INHERITED = {
    "gold_meanings": Rule(on_resume=IGNORED),  # what the data decided, for a later `eval`
    "loss_type": Rule(one_of("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")),
    "scale_rewards": Rule(one_of("group", "batch", "none")),
    "importance_sampling_level": Rule(one_of("token", "sequence")),
    "multi_objective_aggregation": Rule(one_of("sum_then_normalize", "normalize_then_sum")),
    "top_p": Rule(SHARE),
    "top_k": Rule(at_least(0)),
    "repetition_penalty": Rule(POSITIVE),
    "num_generations_eval": Rule(at_least(1), HARMLESS | RESCORES),
    "vllm_server_* vllm_group_port": Rule(unsupported="the trainer starts its own engine, so there is no server"),
    "vllm_structured_outputs_regex": Rule(
        unsupported="a grammar changes the distribution that the importance ratio assumes"
    ),
    "cache_implementation *transformers_continuous_batching*": Rule(
        unsupported="the Transformers engine has its own cache and batching; for more speed, use --use_vllm true"
    ),
    "torch_compile use_liger_kernel liger_kernel_config ddp_static_graph": Rule(
        unsupported="it has not been tested with packed rows, whose shape changes at every step"
    ),
    "parallelism_config": Rule(unsupported="models are sharded with DeepSpeed (launch/accelerate_zero3.yaml)"),
    "label_smoothing_factor label_names": Rule(unsupported="GRPO has no labels"),
    "enable_jit_checkpoint": Rule(unsupported="SIGTERM always saves a checkpoint"),
    "save_on_each_node": Rule(
        unsupported="all machines must share output_dir, where a checkpoint is completed in one step"
    ),
    "remove_unused_columns": Rule(None, IGNORED, "rewards need the rows' other columns"),
    "*16_full_eval eval_accumulation_steps batch_eval_metrics eval_use_gather_object include_for_metrics": Rule(
        None,
        HARMLESS,
        "validation generates and scores completions with the training precision, and gathers no predictions",
    ),
    "train_sampling_strategy": Rule(None, REORDERS, "rows are drawn by --shuffle_dataset or --curriculum"),
    "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order": Rule(
        None,
        HARMLESS,
        "loader workers are threads that prepare the next rollout in order; only dataloader_num_workers applies",
    ),
    "ignore_data_skip local_rank world_size row_count do_eval held_out_rows dataset_kwargs": Rule(on_resume=IGNORED),
    "lora_dropout": Rule(),
    """ranks zero_stage lora lora_* dtype load_in_* *bnb_* sync_ref_model optim optim_* optimizers adam_*
    weight_decay""": Rule(on_resume=FIXED),
    "seed data_seed shuffle_dataset dataloader_drop_last": Rule(on_resume=REORDERS),
    "update_size": Rule(on_resume=REBATCHES),
    "metric_for_best_model greater_is_better validation_rows": Rule(on_resume=HARMLESS | RESCORES),
    "task_names": Rule(on_resume=REORDERS),
    "task_weights tasks": Rule(on_resume=HARMLESS),
    "the?list?of?tools task_settings": Rule(on_resume=RESCORES),
    """run_name project disable_tqdm debug log_* logging_* save_* hub_* push_to_hub trackio_* wandb_* include_* do_*
    num_completions_to_print skip_memory_metrics restore_callback_states_from_checkpoint lr_scheduler_* warmup_*
    max_grad_norm ref_model_* eval_* load_best_model_at_end gradient_checkpointing* activation_checkpointing*
    torch_empty_cache_steps attn_implementation model_init_kwargs dataloader_* ddp_* accelerator_config use_cpu
    vllm_enable_sleep_mode model_revision trust_remote_code dataset_*""": Rule(on_resume=HARMLESS),
}


@cache
def rule_of(name: str) -> Rule:
    if declared := declared_in([SFTFlags, ModelFlags, DataArguments, TrainFlags]).get(name):
        return RULES[declared]
    matches = (rule for names, rule in INHERITED.items() if any(fnmatchcase(name, each) for each in names.split()))
    return next(matches, Rule())


def check_inherited(args: Any) -> None:
    """For `train`, once TRL has resolved its flags."""
    for each in fields(args):
        rule_of(each.name).apply(each, args)
