"""What the model's head must know of the distribution that a micro-batch was sampled from."""

from typing import Any

import torch
from torch.nn.functional import pad

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.training.update.passes import MicroBatch


def head_options(batch: MicroBatch, args: VLMGRPOConfig) -> dict[str, Any]:
    """Keywords for `packed_scores` and `padded_scores`."""
    supports = [support for row in batch.rows if (support := row.completion.support_ids) is not None]
    if not supports:
        return {"suppressed": (args.generation_kwargs or {}).get("suppress_tokens", ())}
    width = max(support.size(1) for support in supports)
    return {"support_ids": torch.cat([pad(support, (0, width - support.size(1)), value=-1) for support in supports])}
