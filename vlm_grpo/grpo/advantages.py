"""From rewards to advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.grpo.hooks import blamed
from vlm_grpo.records import Completion, Example, ScoredGroup

EPSILON = 1e-4


@dataclass(frozen=True)
class RewardGroup:
    """What an `advantage_func` gets. A completion with no reward is not in it, and gets no advantage."""

    rewards: Tensor  # [G], the weighted totals, less any KL penalty
    rewards_by_name: dict[str, Tensor]  # [G] each; NaN where that reward does not apply
    completions: list[Completion]
    texts: list[str]
    example: Example
    rollout_std: float  # of the totals of the whole rollout, on all ranks
    args: VLMGRPOConfig


AdvantageFunc = Callable[[RewardGroup], Tensor | Sequence[float] | Sequence[Tensor]]
"""For each completion, a number or one value per token of its `ids`."""


def grpo(group: RewardGroup) -> Tensor:
    by_sum = group.args.multi_objective_aggregation == "sum_then_normalize"
    scale, centred = group.args.scale_rewards if by_sum else "batch", _centred(group.rewards)
    if scale == "none":
        return centred
    return centred / ((group.rewards.std() if scale == "group" else group.rollout_std) + EPSILON)


def maxrl(group: RewardGroup) -> Tensor:
    """Hard prompts weigh more, as in maximising the log of the pass rate."""
    if group.rewards.min() < 0:
        raise ValueError(f"a reward is {group.rewards.min():g}, and a negative one can flip the sign. Use grpo")
    mean = group.rewards.mean()
    return _centred(group.rewards) / mean if mean else torch.zeros_like(group.rewards)


ADVANTAGES: dict[str, AdvantageFunc] = {"grpo": grpo, "maxrl": maxrl}


@dataclass(frozen=True)
class Advantages:
    func: AdvantageFunc
    weights_of: Callable[[Example], Sequence[float]]  # of a row's rewards
    args: VLMGRPOConfig
    ranks: Ranks

    def assign(self, scored: Sequence[ScoredGroup], groups: Sequence[Trajectories]) -> dict[str, float]:
        """Set each trajectory's advantage. Returns metrics."""
        penalties = [_tensor([self._kl_penalty(row) for row in rows]) for rows in groups]
        totals = [self._totals(group) - penalty for group, penalty in zip(scored, penalties, strict=True)]
        everyone = self.ranks.concat([value for own in totals for value in own[~own.isnan()].tolist()])
        rollout_std = stdev(everyone) if len(everyone) > 1 else 0.0
        with self.ranks.together():
            for group, rows, own in zip(scored, groups, totals, strict=True):
                self._assign(group, rows, own, rollout_std)
        if not self.args.kl_reward_coef:
            return {}
        paid = self.ranks.concat([value for own in penalties for value in own.tolist()])
        return {"rollout/kl_penalty": fmean(paid)} if paid else {}

    def _assign(self, group: ScoredGroup, rows: Trajectories, totals: Tensor, rollout_std: float) -> None:
        graded = (~totals.isnan()).nonzero()[:, 0].tolist()
        if len(graded) < 2:  # there is no baseline
            return
        by_name = {name: _tensor(values)[graded] for name, values in group.rewards.items()}
        completions, texts = [group.completions[at] for at in graded], [group.texts[at] for at in graded]
        given = RewardGroup(totals[graded], by_name, completions, texts, group.example, rollout_std, self.args)
        with blamed(self.func, "advantage_func", f" on {group.example.origin}"):
            values = self.func(given)
            if len(values) != len(graded):
                raise ValueError(f"it gave {len(values)} advantages for {len(graded)} completions")
            for at, value in zip(graded, values, strict=True):
                rows[at].advantage = _checked(value, len(rows[at].loss_mask))

    def _totals(self, group: ScoredGroup) -> Tensor:
        """[G], NaN for a completion that no reward applies to, or whose reward failed."""
        if not group.rewards:
            return _tensor([0.0] * len(group.texts))
        totals = _tensor(group.totals)
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            return totals
        rewards = _tensor(list(group.rewards.values())).masked_fill(totals.isnan(), torch.nan)  # [rewards, G]
        centred = _centred(rewards)
        std = (centred.square().nansum(1) / ((~rewards.isnan()).sum(1) - 1)).sqrt()
        weights = _tensor(self.weights_of(group.example)) / (std + EPSILON)
        return (centred * weights[:, None]).nansum(0).masked_fill(totals.isnan(), torch.nan)

    def _kl_penalty(self, row: Trajectory) -> float:
        """kl_reward_coef × the sum over a completion's tokens of log π_old − log π_ref."""
        if row.old_logps is None or row.ref_logps is None:
            return 0.0
        return self.args.kl_reward_coef * float((row.old_logps - row.ref_logps)[row.trained].sum())


def _checked(given: object, tokens: int) -> Tensor | float:
    value = torch.as_tensor(given).detach().float().cpu()
    if value.shape not in ((), (tokens,)):
        raise ValueError(f"it gave shape {list(value.shape)} for a completion, not a number or [{tokens}] tokens")
    if not value.isfinite().all():
        raise ValueError("it gave NaN or infinity. A group's rewards can all be equal, and their std is then 0")
    return value if value.dim() else float(value)


def _centred(values: Tensor) -> Tensor:
    """Less the group's mean. The mean of equal values can be off by a rounding, and these must give exactly 0."""
    shifted = values - values.nanmedian(-1, keepdim=True).values
    return shifted - shifted.nanmean(-1, keepdim=True)


def _tensor(values: Sequence) -> Tensor:
    """With NaN for None."""
    return torch.from_numpy(np.array(values, dtype=np.float64))
