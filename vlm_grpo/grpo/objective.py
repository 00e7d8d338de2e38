"""From a loss per token to the number that is differentiated: masks, the KL, the entropy bonus and the average.

A micro-batch gives its share of the update's loss, so the gradient does not depend on how an update is split.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.grpo.batches import Update
from vlm_grpo.grpo.hooks import blamed
from vlm_grpo.grpo.loss import LOSSES, LossFunc, TokenBatch

FAULT = "loss_func/not_finite"  # in the tally, so that no micro-batch waits for the device to say so


@dataclass(kw_only=True)
class Objective:
    func: LossFunc
    args: VLMGRPOConfig
    ranks: Ranks
    balancing_coef: float  # of a mixture of experts' loss; 0 if there is none
    entropy_coef: float  # it moves with `use_adaptive_entropy`
    last_entropy: float = math.inf

    @property
    def has_bonus(self) -> bool:
        return bool(self.args.entropy_coef or self.args.use_adaptive_entropy)

    @property
    def needs_advantages(self) -> bool:
        """Whether a group without advantages adds nothing to the gradient, and so can be skipped."""
        other_terms = self.args.beta or self.has_bonus or self.balancing_coef or self.args.top_entropy_quantile < 1
        return self.func in LOSSES.values() and not other_terms

    def entropy_floor(self, entropies: Tensor) -> float:
        """The entropy from which a token counts, among those of every rank's micro-batch."""
        if self.args.top_entropy_quantile >= 1:
            return -math.inf
        everyone = torch.cat(self.ranks.gather(entropies.detach().float().cpu()))
        return float(everyone.quantile(1 - self.args.top_entropy_quantile)) if len(everyone) else math.inf

    def __call__(self, batch: TokenBatch, update: Update, entropy_floor: float, balancing: Tensor | None) -> Tensor:
        counted = batch.entropies >= entropy_floor
        losses = self._token_losses(batch) * counted * self._is_on_policy(batch)
        if self.args.beta:
            losses = losses + self.args.beta * self._kl(batch)
        loss = (losses * self._weights(batch, update)).sum()
        batch.log("entropy", batch.entropies)
        if self.has_bonus:
            batch.log("policy_loss", loss * self.ranks.size)
            loss = loss - self._entropy_bonus(batch, counted) * len(losses) / update.token_count
        if balancing is not None:
            batch.log("aux_loss", balancing)
            loss = loss + self.balancing_coef * balancing * len(batch.trajectories) / update.row_count
        return loss * self.ranks.size  # the ranks' gradients are averaged

    def finish(self, metrics: dict[str, float]) -> None:
        """After the micro-batches of an update, with their metrics, to which it adds."""
        with self.ranks.together(), blamed(self.func, "loss_func"):
            if metrics.pop(FAULT, 0):
                raise ValueError("it gave NaN or infinity, although the log-probs were finite")
        entropy, args = metrics.pop("counted_entropy", None), self.args
        if args.use_adaptive_entropy and entropy is not None:
            change = args.entropy_coef_delta if entropy <= args.entropy_target else -args.entropy_coef_delta
            bound = (min, args.entropy_coef_max) if change > 0 else (max, args.entropy_coef_min)
            self.entropy_coef, self.last_entropy = bound[0](self.entropy_coef + change, bound[1]), entropy
        if self.has_bonus:
            metrics["entropy_coef"] = self.entropy_coef

    def _token_losses(self, batch: TokenBatch) -> Tensor:
        with blamed(self.func, "loss_func"):
            losses = self.func(batch)
            if not isinstance(losses, Tensor) or losses.shape != batch.policy_logps.shape:
                found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
                raise ValueError(f"it gave {found}. Give a tensor of one loss per token: [{len(batch.token_ids)}]")
            if not losses.requires_grad:
                raise ValueError("its loss has no gradient. Compute it from batch.policy_logps or batch.entropies")
        if self.func not in LOSSES.values():  # ours overflow only with the model, and such an update is skipped
            batch.log(FAULT, batch.policy_logps.isfinite().all() & ~losses.isfinite().all(), "max")
        return losses

    def _weights(self, batch: TokenBatch, update: Update) -> Tensor | float:
        """What each token's loss counts for in the update's."""
        match self.args.loss_type:
            case "grpo" | "sapo":
                lengths = batch.sums(torch.ones_like(batch.old_logps))
                return 1 / (lengths[batch.completion_index] * update.row_count)
            case "dr_grpo":
                return 1 / (update.row_count * self.args.max_completion_length)
            case "luspo":
                return 1 / update.row_count
            case "bnpo":
                return 1 / update.token_count
            case _:
                return 1 / update.mean_token_count

    def _is_on_policy(self, batch: TokenBatch) -> Tensor | bool:
        """False for a penalised completion that the policy has already moved away from."""
        if (most := self.args.off_policy_mask_threshold) is None:
            return True
        sampled = batch.rollout_logps if self.args.use_vllm else batch.old_logps
        drift = batch.means(sampled - batch.policy_logps.detach())[batch.completion_index]
        return (batch.advantages >= 0) | (drift <= most)

    def _kl(self, batch: TokenBatch) -> Tensor:
        assert batch.ref_logps is not None
        difference = batch.ref_logps - batch.policy_logps
        kl = difference.exp() - difference - 1
        if self.args.use_bias_correction_kl:
            kl = kl * (batch.policy_logps - batch.old_logps).exp()
        batch.log("kl", kl)
        return kl

    def _entropy_bonus(self, batch: TokenBatch, counted: Tensor) -> Tensor:
        if self.args.use_adaptive_entropy:
            batch.log("counted_entropy", batch.entropies[counted])
        is_on = not self.args.use_adaptive_entropy or self.last_entropy <= self.args.entropy_target
        return is_on * self.entropy_coef * (batch.entropies * counted).sum() / counted.sum().clamp(min=1)
