"""One update: its micro-batches forwards and backwards, and the optimiser's step."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from math import nan
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.training.callbacks.meter import StepMeter
from vlm_grpo.training.update.loss_inputs import LossInputs, loss_inputs
from vlm_grpo.training.update.passes import MicroBatch, Passes, note_old_logps
from vlm_grpo.training.update.sampled import head_options
from vlm_grpo.training.update.updates import Update


@dataclass(kw_only=True)
class Learner:
    """Its methods take the model as the Trainer has wrapped it, for DDP or DeepSpeed."""

    args: VLMGRPOConfig
    ranks: Ranks
    passes: Passes
    meter: StepMeter
    accelerator: Accelerator
    loss: Callable[[Any, LossInputs], Tensor]  # TRL's
    record: Callable[[dict[str, float]], None]
    balances_experts: bool
    skipped_in_a_row: int = 0

    def apply(self, model: Any, update: Update) -> Tensor:
        """Returns this rank's loss. Without DeepSpeed, the Trainer then steps the optimiser."""
        loss = torch.zeros((), device=self.args.device)
        with self.meter.stage("policy"):
            with self.accelerator.autocast():
                self.passes.cache_features(update.groups)  # already done, unless the update comes from a checkpoint
            batches = self.passes.micro_batches(update.groups, update.has_images)
            for batch in batches:
                loss += self._accumulate(model, update, batch, is_last=batch is batches[-1])
        with self.meter.stage("optimizer"):
            skipped = bool(batches) and not self._step_if_finite(model)
        self.record({"rollout/logp_gap": self._logp_gap(update), "update/skipped": float(skipped)})
        if not self.args.fp16:  # whose loss scale is found by overflowing
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        return loss

    def _accumulate(self, model: Any, update: Update, batch: MicroBatch, is_last: bool) -> Tensor:
        """Add one micro-batch's gradient, and return its share of the loss."""
        self.accelerator.gradient_state._set_sync_gradients(is_last)
        with_deepspeed = self.args.deepspeed_plugin is not None
        options = head_options(batch, self.args) | ({"output_router_logits": True} if self.balances_experts else {})
        with (
            nullcontext() if is_last or with_deepspeed else self.accelerator.no_sync(model),
            self.passes.scores(model, self.passes.policy, batch, **options) as scores,
        ):
            loss = self.loss(model, loss_inputs(batch, scores, update, self.args))
            if with_deepspeed:  # accelerate would also step the optimiser in here
                model.set_gradient_accumulation_boundary(is_last)
                model.backward(loss, scale_wrt_gas=False)
            else:
                self.accelerator.backward(loss)
        note_old_logps(batch, scores)
        self.meter.tokens.update(policy=self.passes.tokens(batch), unshared=self.passes.tokens(batch, shared=False))
        return loss.detach()

    def _step_if_finite(self, model: Any) -> bool:
        """Step DeepSpeed, which skips a non-finite gradient itself, or drop one before the Trainer steps."""
        if self.args.deepspeed_plugin is not None:
            model.step()
            return model.was_step_applied()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        finite = bool(torch.nn.utils.get_total_norm(gradients).isfinite())
        if not finite and self.accelerator.scaler is None:  # a scaler must see the overflow
            model.zero_grad()
        return finite

    def _logp_gap(self, update: Update) -> float:
        """The mean absolute difference per token between the engine's log-probs and the policy's."""
        rows = [row for rows in update.groups for row in rows]
        written = [row.gap[torch.tensor(row.completion.loss_mask).bool()] for row in rows if row.gap is not None]
        gaps = torch.cat([torch.zeros(0), *written])
        sums = self.ranks.gather((float(gaps.nansum()), int((~gaps.isnan()).sum())))
        total, count = (sum(column) for column in zip(*sums, strict=True))
        return total / count if count else nan
