"""From rewards to advantages, by TRL's rules."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.records import ScoredGroup

EPSILON = 1e-4


def with_advantages(
    groups: Sequence[ScoredGroup], penalties: Sequence[Sequence[float]], args: VLMGRPOConfig, ranks: Ranks
) -> list[ScoredGroup]:
    """`penalties` holds, for each completion, what is taken from its reward."""
    local = [(list(group.rewards.values()), list(penalty)) for group, penalty in zip(groups, penalties, strict=True)]
    gathered = ranks.gather(local)
    everyone = [item for part in gathered for item in part]
    if not everyone:
        return []
    rewards = as_tensor([rewards for rewards, _ in everyone]).transpose(1, 2)
    weights = as_tensor(args.reward_weights or [1.0] * rewards.size(2))
    if args.multi_objective_aggregation == "normalize_then_sum":
        totals = _weighted_sum(_centred(rewards) / (_std(rewards, 1) + EPSILON), weights, rewards)
        advantages = (totals - totals.nanmean()) / (_std(totals, (0, 1)) + EPSILON)
    else:
        totals = _weighted_sum(rewards, weights, rewards) - as_tensor([penalty for _, penalty in everyone])
        advantages = _centred(totals)
        if args.scale_rewards != "none":
            advantages /= _std(totals, 1 if args.scale_rewards == "group" else (0, 1)) + EPSILON
    own = advantages.nan_to_num(0.0).split([len(part) for part in gathered])[ranks.rank]
    return [replace(group, advantages=values) for group, values in zip(groups, own.tolist(), strict=True)]


def as_tensor(values: Sequence) -> Tensor:
    """Nested lists, with NaN for None."""
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _weighted_sum(terms: Tensor, weights: Tensor, rewards: Tensor) -> Tensor:
    """[groups, G, rewards] to [groups, G]; NaN for a completion that no reward applies to."""
    return (terms * weights).nansum(2).masked_fill(rewards.isnan().all(2), torch.nan)


def _centred(values: Tensor) -> Tensor:
    """Less the group's mean. The mean of equal values can be off by a rounding, and these must give exactly 0."""
    shifted = values - values.nanmedian(1, keepdim=True).values
    return shifted - shifted.nanmean(1, keepdim=True)


def _std(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / ((~values.isnan()).sum(dim, keepdim=True) - 1)).sqrt()
