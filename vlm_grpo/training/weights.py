"""Which weights are trained, and in which precision."""

from typing import Any

import torch
from torch import nn

from vlm_grpo.errors import ConfigError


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
