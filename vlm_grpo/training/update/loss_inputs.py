"""A micro-batch in the form that TRL's `_compute_loss` takes, weighted so that the split does not change the gradient.

TRL averages within a micro-batch and divides by the number of micro-batches, which is right only if they are equal.
Here that divisor becomes the inverse of the micro-batch's share of the update, in whatever the loss averages over.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.packing.logps import TokenScores
from vlm_grpo.training.update.passes import MicroBatch, rollout_logps
from vlm_grpo.training.update.updates import Update

AVERAGED_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")


@dataclass(frozen=True)
class LossInputs:
    tensors: dict[str, Any]  # [rows, C] and the like; rows beyond this rank's are masked
    policy_logps: Tensor  # [rows, C]
    entropies: Tensor  # [rows, C]
    aux_loss: Tensor | None  # weighted by its share of the update
    plain_aux_loss: Tensor | None
    divisor: float  # stands in for the number of accumulation steps


def loss_inputs(batch: MicroBatch, scores: TokenScores, update: Update, args: VLMGRPOConfig) -> LossInputs:
    rows, device = batch.rows, scores.logps.device
    lengths = torch.tensor([len(row.loss_mask) for row in rows] + [0] * (batch.padded_rows - len(rows)), device=device)
    # At least two columns: TRL takes a single one for a value a sequence.
    present = torch.arange(max(2, int(lengths.max())), device=device) < lengths[:, None]

    def spread(values: Tensor) -> Tensor:
        return values.new_zeros(present.shape).masked_scatter(present, values)

    def joined(values: list[Any]) -> Tensor:
        return spread(torch.cat([torch.zeros(0), *values]).to(device))

    mask = joined([torch.tensor(row.loss_mask) for row in rows]).long()
    by_tokens = max(update.token_count, 1) / args.world_size / max(int(mask.sum()), 1)
    by_rows = update.row_count / args.world_size / batch.padded_rows
    # `dapo` and its kin divide by num_items_in_batch × divisor ÷ steps_per_generation: the rollout's mean update.
    divisor = by_rows if args.loss_type in AVERAGED_OVER_ROWS else by_tokens if args.loss_type == "bnpo" else 1.0
    assert scores.entropies is not None
    entropies = _scale_gradient(spread(scores.entropies), divisor / by_tokens)  # the bonus is always a token mean
    tensors = {
        "prompt_ids": mask[:, :0],
        "prompt_mask": mask[:, :0],
        "completion_ids": mask,  # only its shape is read: the model has already run
        "completion_mask": mask,
        "advantages": torch.tensor([row.advantage for row in rows] + [0.0] * (len(mask) - len(rows)), device=device),
        "num_items_in_batch": torch.tensor(update.mean_token_count * args.steps_per_generation, device=device),
    }
    if rows and rows[0].old_logps is not None:
        tensors["old_per_token_logps"] = joined([row.old_logps for row in rows])
    if args.beta:
        tensors["ref_per_token_logps"] = joined([row.ref_logps for row in rows])
    if args.use_vllm:
        tensors["sampling_per_token_logps"] = joined([rollout_logps(row) for row in rows])
    aux_loss = None if scores.aux_loss is None else scores.aux_loss * len(rows) / batch.padded_rows * divisor / by_rows
    return LossInputs(tensors, spread(scores.logps), entropies, aux_loss, scores.aux_loss, divisor)


def _scale_gradient(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values.detach() + factor * (values - values.detach())
