"""A micro-batch as a loss sees it, and the built-in losses, which each give one loss per token."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.grpo.batches import Trajectories, Trajectory
from vlm_grpo.grpo.meter import Tally
from vlm_grpo.packing.logps import TokenScores

DPPO_LIMIT = 0.2  # on how far a token's probability may move from the engine's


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


LossFunc = Callable[[TokenBatch], Tensor]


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


def grpo(batch: TokenBatch) -> Tensor:
    """PPO's clipped objective. `loss_type` grpo, bnpo, dr_grpo, dapo and luspo differ only in how it is averaged."""
    args, advantages, ratio = batch.args, batch.advantages, policy_ratio(batch)
    least, most = 1 - args.epsilon, 1 + args.upper_epsilon
    clipped = ratio.clamp(least, most)
    if args.delta is not None:
        ratio = ratio.clamp(max=args.delta)
    low, high = (ratio < least) & (advantages < 0), (ratio > most) & (advantages > 0)
    for name, tokens in {"low": low, "high": high, "region": low | high}.items():
        batch.log(f"clip_ratio/{name}_mean", tokens)
    batch.log("clip_ratio/low_min", batch.means(low), "min")
    batch.log("clip_ratio/high_max", batch.means(high), "max")
    return -torch.min(ratio * advantages, clipped * advantages) * engine_correction(batch)


def cispo(batch: TokenBatch) -> Tensor:
    ratio, most = policy_ratio(batch).detach(), batch.args.upper_epsilon
    batch.log("cispo_clip_ratio", (ratio > most) & (batch.advantages > 0))
    return -ratio.clamp(max=most) * batch.advantages * batch.policy_logps * engine_correction(batch)


def sapo(batch: TokenBatch) -> Tensor:
    temperatures = torch.where(batch.advantages > 0, batch.args.sapo_temperature_pos, batch.args.sapo_temperature_neg)
    gate = torch.sigmoid(temperatures * (policy_ratio(batch) - 1)) * 4 / temperatures
    return -gate * batch.advantages * engine_correction(batch)


def vespo(batch: TokenBatch) -> Tensor:
    """REINFORCE with the weight w^k × e^(λ(1 − w)), where w is a whole completion's ratio to the engine."""
    args, positive, correction = batch.args, batch.advantages >= 0, engine_correction(batch)
    least, counted = math.log(1e-8), correction > 0
    log_ratio = (batch.policy_logps.detach() - batch.old_logps).clamp(-20, 20) + correction.log().clamp(least, 20)
    log_w = batch.sums(log_ratio * counted).clamp(least, 20)[batch.completion_index]
    k = torch.where(positive, args.vespo_k_pos, args.vespo_k_neg)
    decay = torch.where(positive, args.vespo_lambda_pos, args.vespo_lambda_neg).clamp(min=1e-4)
    weight = (decay + k * log_w - decay * log_w.exp()).exp().nan_to_num(0.0, 0.0, 0.0)
    batch.log("vespo/phi_seq_mean", batch.means(weight))
    return -weight * batch.advantages * batch.policy_logps * counted


def dppo(batch: TokenBatch) -> Tensor:
    """The plain ratio to the engine, less the tokens whose probability has already moved far enough."""
    moved = batch.advantages.sign() * (batch.policy_logps.exp() - batch.rollout_logps.exp()) > DPPO_LIMIT
    batch.log("dppo/masked_share", moved)
    return -batch.advantages * (batch.policy_logps - batch.rollout_logps).exp() * ~moved


LOSSES: dict[str, LossFunc] = {"grpo": grpo, "cispo": cispo, "sapo": sapo, "vespo": vespo, "dppo": dppo}


def policy_ratio(batch: TokenBatch) -> Tensor:
    """[N], π / π_old, of each token or as the geometric mean over its completion."""
    log_ratio = batch.policy_logps - batch.old_logps
    if batch.args.importance_sampling_level == "sequence":
        log_ratio = batch.means(log_ratio)[batch.completion_index]
    return log_ratio.exp()


def engine_correction(batch: TokenBatch) -> Tensor:
    """[N], π_old / π_engine within its bounds: vLLM's arithmetic and weights differ a little from the policy's."""
    args, difference = batch.args, batch.old_logps - batch.rollout_logps
    if not (args.use_vllm and args.vllm_importance_sampling_correction):
        return torch.ones_like(difference)
    level, bound = args.vllm_importance_sampling_mode.split("_")
    raw = (difference if level == "token" else batch.sums(difference)).exp()
    most = args.vllm_importance_sampling_clip_max
    bounded = raw.clamp(args.vllm_importance_sampling_clip_min or 0.0, math.inf if most is None else most)
    ratio = bounded if bound == "truncate" else raw.masked_fill(raw != bounded, 0.0)
    batch.log("sampling/frac_modified_importance_sampling_ratio", raw != bounded)
    for kind in ("min", "mean", "max"):
        batch.log(f"sampling/importance_sampling_ratio/{kind}", ratio, kind)
        batch.log(f"sampling/raw_importance_sampling_ratio/{kind}", raw, kind)
    for kind in ("mean", "max"):
        batch.log(f"sampling/sampling_logp_difference/{kind}", difference.abs(), kind)
    return ratio if level == "token" else ratio[batch.completion_index]
