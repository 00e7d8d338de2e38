"""Reward models as reward functions."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase as Tokenizer
from trl import GRPOConfig, apply_chat_template

from vlm_grpo.errors import ConfigError
from vlm_grpo.rewards import RewardFunction


def as_function(model: RewardFunction, name: str, tokenizer: Tokenizer, args: GRPOConfig) -> RewardFunction:
    """A reward that `GRPOTrainer` has loaded. A model is wrapped in a function of its name."""
    if not isinstance(model, nn.Module):
        return model
    if args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3:
        raise ConfigError(
            "A reward model would be sharded by ZeRO-3, but each rank scores its own rollouts. Use ZeRO-2, or "
            "serve the model elsewhere and call it from a reward function."
        )

    def as_text(prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + completion
        turns = [{**turn, "content": "".join(part.get("text", "") for part in turn["content"])} for turn in prompt]
        options = args.chat_template_kwargs or {}
        return apply_chat_template({"messages": turns + completion}, tokenizer, **options)["text"]

    @torch.inference_mode()
    def reward(prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = list(map(as_text, prompts, completions))
        inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side="right", add_special_tokens=False)
        return model(**inputs.to(args.device)).logits[:, 0].tolist()

    reward.__name__ = name
    return reward
