"""A micro-batch as a loss sees it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.grpo.meter import Tally
from vlm_grpo.packing.logps import TokenScores


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """The trained tokens of some whole completions, one after another. Every tensor is [N]."""

    policy_logps: Tensor  # with a gradient
    entropies: Tensor  # with a gradient
    old_logps: Tensor  # under the policy as it was when the rollout arrived
    rollout_logps: Tensor  # as the engine reported them, or else the old ones
    ref_logps: Tensor | None  # if `beta` or `kl_reward_coef` is set
    advantages: Tensor
    token_ids: Tensor
    completion_index: Tensor  # each token's place in `trajectories`
    extras: dict[str, Tensor]  # from methods, such as `teacher_logps`
    trajectories: Trajectories  # [R], each with its `prompt` and its `completion`
    args: VLMGRPOConfig
    tally: Tally

    def log(self, name: str, values: Tensor | float, kind: str = "mean") -> None:
        """Log the "mean", "min" or "max" of all values that an update gives under this name."""
        self.tally.add(name, values, kind)

    def sums(self, values: Tensor) -> Tensor:
        """[N] to [R], over each completion. Index the result with `completion_index` to get [N] again."""
        return self.old_logps.new_zeros(len(self.trajectories)).index_add(0, self.completion_index, values.float())

    def means(self, values: Tensor) -> Tensor:
        return self.sums(values) / self.sums(torch.ones_like(values)).clamp(min=1)


def token_batch(rows: Trajectories, scores: TokenScores, args: VLMGRPOConfig, tally: Tally) -> TokenBatch:
    """`scores` has a value for every token of `rows`, and each row has its old log-probs."""
    device, trained = scores.logps.device, torch.cat([row.trained for row in rows]).nonzero()[:, 0]

    def joined(of_row: Callable[[Trajectory], Tensor | None]) -> Tensor:
        return torch.cat([torch.as_tensor(of_row(row)).expand(len(row.loss_mask)) for row in rows])[trained].to(device)

    scores, numbers = scores.at(trained.to(device)), {row: number for number, row in enumerate(rows)}
    assert scores.entropies is not None
    old_logps, rollout_logps = joined(lambda row: row.old_logps), joined(lambda row: row.rollout_logps)
    return TokenBatch(
        policy_logps=scores.logps,
        entropies=scores.entropies,
        old_logps=old_logps,
        rollout_logps=torch.where(rollout_logps.isnan(), old_logps, rollout_logps),
        ref_logps=None if rows[0].ref_logps is None else joined(lambda row: row.ref_logps),
        advantages=joined(lambda row: torch.as_tensor(row.advantage)),
        token_ids=joined(lambda row: torch.tensor(row.completion.ids)),
        completion_index=joined(lambda row: torch.tensor(numbers[row])),
        extras=scores.extras,
        trajectories=rows,
        args=args,
        tally=tally,
    )
