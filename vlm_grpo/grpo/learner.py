"""One update: its micro-batches forwards and backwards, and the optimiser's step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import TrainingError
from vlm_grpo.grpo.batches import MicroBatch, Trajectories, Update
from vlm_grpo.grpo.loss import LossFunc, TokenBatch, token_batch
from vlm_grpo.grpo.meter import Meter, Tally
from vlm_grpo.grpo.objective import Objective
from vlm_grpo.grpo.passes import Passes, note_old_logps
from vlm_grpo.packing.logps import TokenScores

Scoring = Callable[[MicroBatch], AbstractContextManager[TokenScores]]


class Method(Protocol):
    """Wraps the policy's pass and the loss. Every rank calls `prepare` before an update, and `scores` alike."""

    def prepare(self, groups: Sequence[Trajectories], step: int) -> None: ...
    def scores(self, run: Scoring, batch: MicroBatch) -> AbstractContextManager[TokenScores]: ...
    def loss(self, inner: LossFunc, batch: TokenBatch) -> Tensor: ...


@dataclass(kw_only=True)
class Learner:
    """Its methods take the model as the Trainer has wrapped it, for DDP or DeepSpeed."""

    args: VLMGRPOConfig
    ranks: Ranks
    passes: Passes
    objective: Objective
    meter: Meter
    accelerator: Accelerator
    record: Callable[[dict[str, float]], None]
    methods: Sequence[Method] = ()
    skipped_in_a_row: int = 0
    _failure: TrainingError | None = None

    def apply(self, model: Any, update: Update, step: int) -> Tensor:
        """Returns this rank's loss. Without DeepSpeed, the Trainer then steps the optimiser."""
        loss, tally, self._failure = torch.zeros((), device=self.args.device), Tally(self.args.device), None
        self.passes.cache_features(update.groups)
        for method in self.methods:
            method.prepare(update.groups, step)
        with self.meter.stage("policy"):
            batches = self.passes.micro_batches(update.groups, update.has_images)
            for batch in batches:
                loss += self._accumulate(model, update, batch, tally, is_last=batch is batches[-1])
        with self.ranks.together():
            if self._failure:
                raise self._failure
        self._compare_with_engine(update, step, tally)
        metrics = tally.totals(self.ranks)
        self.objective.finish(metrics)
        with self.meter.stage("optimizer"):
            skipped = bool(batches) and not self._step_if_finite(model)
        self.record(metrics | {"update/skipped": float(skipped)})
        if not self.args.fp16:  # whose loss scale is found by overflowing
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
        return loss

    def _accumulate(self, model: Any, update: Update, batch: MicroBatch, tally: Tally, is_last: bool) -> Tensor:
        """Add one micro-batch's gradient, and return its share of the loss."""
        self.accelerator.gradient_state._set_sync_gradients(is_last)
        with_deepspeed = self.args.deepspeed_plugin is not None
        options: dict[str, Any] = {"output_router_logits": True} if self.objective.balancing_coef else {}
        run: Scoring = partial(self.passes.scores, model, self.passes.policy, **options)
        for method in self.methods:
            run = partial(method.scores, run)
        with nullcontext() if is_last or with_deepspeed else self.accelerator.no_sync(model), run(batch) as scores:
            note_old_logps(batch, scores)
            # Every rank goes backwards through the same modules, even with no tokens or after its `loss_func` failed.
            nothing = sum(values[:0].sum() for values in (scores.logps, *scores.extras.values()))
            loss = self._loss(batch, scores, update, tally) + nothing
            if with_deepspeed:  # accelerate would also step the optimiser in here
                model.set_gradient_accumulation_boundary(is_last)
                model.backward(loss, scale_wrt_gas=False)
            else:
                self.accelerator.backward(loss)
        self.meter.tokens.update(policy=self.passes.tokens(batch), unshared=self.passes.tokens(batch, shared=False))
        return loss.detach()

    def _loss(self, batch: MicroBatch, scores: TokenScores, update: Update, tally: Tally) -> Tensor:
        tokens = token_batch(batch.rows, scores, self.args, tally) if batch.rows else None
        floor = self.objective.entropy_floor(tokens.entropies if tokens else torch.zeros(0))
        if tokens and len(tokens.token_ids) and not self._failure:
            try:
                return self.objective(tokens, update, floor, scores.aux_loss if self.objective.balancing_coef else None)
            except TrainingError as error:
                self._failure = error
        return scores.logps.new_zeros(())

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

    def _compare_with_engine(self, update: Update, step: int, tally: Tally) -> None:
        """How far the engine's log-probs are from the policy's, and how old its weights were."""
        rows = [row for rows in update.groups for row in rows]
        written = [row.gap[torch.tensor(row.completion.loss_mask).bool()] for row in rows if row.gap is not None]
        gaps = torch.cat([torch.zeros(0), *written])
        tally.add("rollout/logp_gap", gaps[~gaps.isnan()])
        if self.args.max_staleness is not None:
            versions = (min(turn.versions) for row in rows for turn in row.completion.turns if turn.versions)
            tally.add("rollout/version_lag", step - min(versions, default=step), "max")
