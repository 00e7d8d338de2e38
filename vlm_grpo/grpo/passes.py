"""Passes through a model, made so that every rank calls the same modules in the same order."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.distributed.zero3 import unsharded
from vlm_grpo.families import Family
from vlm_grpo.grpo.batches import MicroBatch, Trajectories, equal_sets, shape_of, spans_with_images
from vlm_grpo.grpo.meter import Meter
from vlm_grpo.packing import budget
from vlm_grpo.packing.attention import ragged_sdpa
from vlm_grpo.packing.cpu_linear import fast_cpu_linear
from vlm_grpo.packing.features import cache_features, lacking_features
from vlm_grpo.packing.hooks import segmented_tower
from vlm_grpo.packing.layout import Piece
from vlm_grpo.packing.logps import TokenScores, packed_scores, padded_scores
from vlm_grpo.records import Completion

logger = logging.getLogger(__name__)


class Passes:
    def __init__(
        self,
        policy: Any,
        family: Family,
        args: VLMGRPOConfig,
        ranks: Ranks,
        meter: Meter,
        autocast: Callable[[], AbstractContextManager],
        balances_experts: bool = False,
    ) -> None:
        """`policy` is the Transformers model inside any wrappers."""
        self.policy, self.family, self.args = policy, family, args
        self.ranks, self.meter, self.autocast = ranks, meter, autocast
        obstacle = family.why_not_packable() if args.share_prompt else None
        if obstacle and ranks.is_main:
            logger.warning("This model is trained on padded rows, with no shared prompt: %s.", obstacle)
        self.packed = args.share_prompt and not obstacle
        # Equal completions are computed once, unless the loss depends on what else is in a micro-batch.
        self.merges = args.share_prompt and not balances_experts and args.top_entropy_quantile >= 1
        self.reuses_features = family.takes_features and not any(
            weight.requires_grad for module in family.tower(policy) for weight in module.parameters()
        )
        tokens = args.max_tokens_per_micro_batch
        self.token_budget: int | None = tokens if isinstance(tokens, int) else None  # "auto" is resolved later
        self.copies = 1  # of a micro-batch that a method runs at once
        self._lockstep = ranks.size > 1 or args.deepspeed_plugin is not None
        self._fillers = {with_image: family.filler(with_image) for with_image in (False, True)}

    def micro_batches(self, groups: Sequence[Trajectories], has_images: bool = False) -> list[MicroBatch]:
        """The same number on every rank. With `has_images`, the vision encoder gets a gradient, if only of zeros."""
        sets = [equal_sets(rows) if self.merges else [[row] for row in rows] for rows in groups]
        shapes = [shape_of([equal[0] for equal in own]) for own in sets]
        plan = self._plan(shapes, at_least=1)
        if len(plan) < (most := max(self.ranks.gather(len(plan)))):
            plan = self._plan(shapes, most)
        plan += [[]] * (max(self.ranks.gather(len(plan))) - len(plan))
        needs_tower = self.needs_tower(is_idle=has_images and not spans_with_images(groups))
        return [MicroBatch([[sets[group][n] for n in own] for group, own in chosen], needs_tower) for chosen in plan]

    def needs_tower(self, is_idle: bool = False) -> bool:
        return self.family.has_tower and not self.reuses_features and (self._lockstep or is_idle)

    @contextmanager
    def scores(self, model: nn.Module, bare: Any, batch: MicroBatch, **options: Any) -> Iterator[TokenScores]:
        """A value for each token of `batch.rows`. `model` wraps or is `bare`. A backward pass belongs in the block."""
        computed = batch.computed
        pieces = [Piece(rows[0].prompt, [row.completion for row in rows]) for rows in computed]
        has_target = any(any(row.completion.loss_mask) for row in batch.rows)
        if not has_target or (batch.needs_tower and not spans_with_images(computed)):
            ending = Completion.of([self.family.tokenizer.eos_token_id], None, truncated=False)
            pieces.append(Piece(self._fillers[batch.needs_tower], [ending]))
        run, options = packed_scores if self.packed else padded_scores, self._sampled_from(computed) | options
        with self._kernels(bare), run(model, bare, self.family, pieces, **options) as scores:
            yield scores.at(batch.sources().to(scores.logps.device) if computed else slice(0))

    def without_gradient(
        self, stage: str, model: nn.Module, bare: Any, groups: Sequence[Trajectories]
    ) -> Iterator[tuple[MicroBatch, TokenScores]]:
        for batch in self.micro_batches(groups):
            with self.meter.stage(stage), torch.no_grad(), self.autocast(), self.scores(model, bare, batch) as scores:
                self.meter.tokens[stage] += self.tokens(batch)
            yield batch, scores

    def note_old(self, model: nn.Module, groups: Sequence[Trajectories]) -> None:
        self.cache_features(groups)
        for batch, scores in self.without_gradient("old", model, self.policy, groups):
            note_old_logps(batch, scores)

    def tokens(self, batch: MicroBatch, shared: bool = True) -> int:
        """What a pass computes, less any padding. Without `shared`, what it would with a row for each completion."""
        if shared:
            return sum(shape_of(rows).tokens(shared=self.packed) for rows in batch.computed)
        return sum(shape_of([row]).tokens() for row in batch.rows)

    def cache_features(self, groups: Sequence[Trajectories]) -> None:
        """Those of a frozen vision encoder, unless the engine has already left them there."""
        spans = lacking_features(spans_with_images(groups))
        if self.reuses_features and any(self.ranks.gather(bool(spans))):
            tower = unsharded(self.family.tower(self.policy))
            with self.meter.stage("policy"), self.autocast(), tower, self._kernels(self.policy):
                cache_features(self.policy, self.family, spans)

    @contextmanager
    def _kernels(self, bare: Any) -> Iterator[None]:
        args = self.args
        tower = segmented_tower(bare, self.family) if args.share_prompt else nullcontext()
        linear = nullcontext() if args.bf16 or args.fp16 or args.deepspeed_plugin else fast_cpu_linear(bare)
        with ragged_sdpa(), tower, linear:
            yield

    def _plan(self, shapes: Sequence[budget.GroupLengths], at_least: int) -> list[budget.Selection]:
        if self.token_budget is None:
            return budget.by_rows(shapes, self.args.per_device_train_batch_size)
        tokens = self.token_budget // self.copies
        return budget.by_tokens(shapes, tokens, at_least) if self.packed else budget.by_padded_tokens(shapes, tokens)

    def _sampled_from(self, groups: Sequence[Trajectories]) -> dict[str, Any]:
        """What the model's head must know of the distribution that the engine drew from."""
        supports = [ids for rows in groups for row in rows if (ids := row.completion.support_ids) is not None]
        if not supports:
            return {"suppressed": (self.args.generation_kwargs or {}).get("suppress_tokens", ())}
        width = max(ids.size(1) for ids in supports)
        return {"support_ids": torch.cat([pad(ids, (0, width - ids.size(1)), value=-1) for ids in supports])}


def note_old_logps(batch: MicroBatch, scores: TokenScores) -> None:
    """Keep the first log-probs that the policy gives each row, and their distance from the engine's."""
    for row, both in batch.split(torch.stack([scores.logps, scores.allowed_logps], dim=1)):
        if row.old_logps is None:
            row.old_logps, row.gap = both[:, 0].clone(), (both[:, 1] - row.rollout_logps).abs()
