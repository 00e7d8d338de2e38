"""Which weights are trained, and in which precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftConfig
from torch import Tensor, nn
from trl import GRPOConfig
from trl.trainer import grpo_trainer
from trl.trainer.utils import add_fused_lm_head

from vlm_grpo.errors import ConfigError
from vlm_grpo.families.pretrained import load_config


def prepare_weights(model: nn.Module, reference: nn.Module | None, args: Any) -> None:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not trained:
        raise ConfigError(
            "No weight of this model is trainable. Load an adapter with is_trainable=True, and give "
            "lora_target_modules layers that freeze_vision_tower does not freeze."
        )
    if args.deepspeed_plugin is not None or all(weight.element_size() > 2 for weight in trained):
        return
    # DeepSpeed keeps float32 masters. Without it, a step under 1/256 of a bfloat16 weight would be rounded away.
    computes_in_16_bits = args.bf16 or args.fp16
    if getattr(model, "is_quantized", False) or (computes_in_16_bits and hasattr(model, "peft_config")):
        for weight in trained:
            weight.data = weight.data.to(torch.float32)
    else:
        for whole in filter(None, [model, None if computes_in_16_bits else reference]):
            whole.float()


@contextmanager
def tied_float32_head(model: Any, args: GRPOConfig, peft_config: PeftConfig | None) -> Iterator[None]:
    """Around `GRPOTrainer.__init__`. The logits are computed in float32, from weights that keep their dtype."""
    with ExitStack() as stack:
        if args.cast_lm_head_to_fp32:
            revision = (args.model_init_kwargs or {}).get("revision")
            config = load_config(model, args.trust_remote_code, revision) if isinstance(model, str) else model.config
            is_nested = hasattr(config, "vision_config") or peft_config is not None or hasattr(model, "peft_config")
            if is_nested and getattr(config, "tie_word_embeddings", False):
                stack.enter_context(patch.multiple(args, cast_lm_head_to_fp32=False))
                stack.enter_context(patch.multiple(grpo_trainer, add_fused_lm_head=_add_head))
        yield


def _add_head(model: Any, **options: Any) -> None:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        raise ConfigError("cast_lm_head_to_fp32 cannot work with an adapter on lm_head. Drop one of the two.")

    def forward(hidden: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias.float()
        return nn.functional.linear(hidden.float(), head.weight.float(), bias)

    head.forward = forward  # type: ignore[method-assign,assignment]
    add_fused_lm_head(model, **options | {"cast_lm_head_to_fp32": True})
