"""The methods of TRL's trainer that a user's subclass cannot change."""

from vlm_grpo.errors import ConfigError

NEVER_CALLED = {  # methods of TRL's trainers, past and present, by what to use in their place
    "loss_func": """compute_loss _compute_loss compute_liger_loss get_high_entropy_mask get_off_policy_mask
        get_gamma_weights _get_per_token_logps_and_entropies _get_per_token_logps _get_last_hidden_state""",
    "advantage_func, reward_funcs or rollout_func": "_generate_and_score_completions _prepare_inputs",
    "reward_funcs": "_calculate_rewards",
    "rollout_func": "_generate _generate_single_turn _tokenize_prompts _move_model_to_vllm",
    "tools or environment_factory": "_tool_call_loop _get_tool_suffix_ids",
    "train_dataset, with a list of Tasks for a mixture": """get_train_dataloader _get_train_sampler
        _set_signature_columns_if_needed""",
    "eval_dataset, or an override of evaluate": "get_eval_dataloader _get_eval_sampler prediction_step evaluation_loop",
}


def refuse_idle_overrides(subclass: type, ours: type) -> None:
    for hook, names in NEVER_CALLED.items():
        for name in names.split():
            if getattr(subclass, name, None) is not getattr(ours, name, None):
                raise ConfigError(
                    f"{subclass.__name__} overrides {name}, which would have no effect: {ours.__name__} has a step of "
                    f"its own. Use {hook} in its place (see docs/extending.md)."
                )
