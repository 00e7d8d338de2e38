"""The policy, old and reference passes, made so that every rank calls the same modules in the same order."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families import Family
from vlm_grpo.packing import budget
from vlm_grpo.packing.attention import ragged_sdpa
from vlm_grpo.packing.features import cache_features, lacking_features
from vlm_grpo.packing.layout import Piece
from vlm_grpo.packing.logps import TokenScores, packed_scores, padded_scores
from vlm_grpo.packing.tower import segmented_tower
from vlm_grpo.training.update.updates import Trajectories, Trajectory, shape_of, spans_with_images
from vlm_grpo.training.zero3.gathering import unsharded

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MicroBatch:
    parts: list[Trajectories]  # each of one group; none on a rank that only keeps the others company
    padded_rows: int  # the most rows that any rank has in this micro-batch
    needs_tower: bool  # the tower must run even if no part has an image

    @property
    def rows(self) -> Trajectories:
        return [row for part in self.parts for row in part]

    def split(self, values: Tensor) -> Iterator[tuple[Trajectory, Tensor]]:
        """One value a completion token, as each row's own on the host."""
        return zip(self.rows, values.detach().cpu().split([len(row.loss_mask) for row in self.rows]), strict=True)


class Passes:
    def __init__(self, policy: Any, family: Family, args: VLMGRPOConfig, ranks: Ranks) -> None:
        """`policy` is the Transformers model inside any wrappers."""
        self.policy, self.family, self.args, self.ranks = policy, family, args, ranks
        obstacle = family.why_not_packable() if args.share_prompt else None
        if obstacle and ranks.is_main:
            logger.warning("This model is trained on padded rows, with no shared prompt: %s.", obstacle)
        self.packed = args.share_prompt and not obstacle
        self.reuses_features = family.takes_features and not any(
            weight.requires_grad for module in family.tower(policy) for weight in module.parameters()
        )
        tokens = args.max_tokens_per_micro_batch
        self.token_budget: int | None = tokens if isinstance(tokens, int) else None  # "auto" is resolved later
        self._lockstep = ranks.size > 1 or args.deepspeed_plugin is not None
        self._fillers = {with_image: family.filler(with_image) for with_image in (False, True)}

    def micro_batches(self, groups: Sequence[Trajectories], has_images: bool = False) -> list[MicroBatch]:
        """The same number on every rank. With `has_images`, the tower gets a gradient, if only of zeros."""
        plan = self._plan(groups, at_least=1)
        most = max(self.ranks.gather(len(plan)))
        plan = self._plan(groups, most) if len(plan) < most else plan
        batches = [[[groups[group][row] for row in rows] for group, rows in batch] for batch in plan]
        counts = self.ranks.gather([sum(map(len, parts)) for parts in batches])
        tower_idle = has_images and not spans_with_images(groups)
        needs_tower = self.family.has_tower and not self.reuses_features and (self._lockstep or tower_idle)
        return [
            MicroBatch(batches[n] if n < len(batches) else [], max(c[n] for c in counts if n < len(c)), needs_tower)
            for n in range(max(map(len, counts)))
        ]

    @contextmanager
    def scores(self, model: Any, bare: Any, batch: MicroBatch, **options: Any) -> Iterator[TokenScores]:
        """Run a micro-batch through `model`, which wraps or is `bare`. A backward pass belongs inside the block."""
        pieces = [Piece(part[0].prompt, [row.completion for row in part]) for part in batch.parts]
        has_target = any(any(row.completion.loss_mask) for row in batch.rows)
        if not has_target or (batch.needs_tower and not spans_with_images(batch.parts)):
            pieces.append(Piece(self._fillers[batch.needs_tower], [[self.family.tokenizer.eos_token_id]]))
        run = packed_scores if self.packed else padded_scores
        with self._attention(bare), run(model, bare, self.family, pieces, **options) as scores:
            yield scores.first(sum(len(row.loss_mask) for row in batch.rows))

    def tokens(self, batch: MicroBatch, shared: bool = True) -> int:
        """What a pass computes, less any padding."""
        return sum(shape_of(part).tokens(shared=shared and self.packed) for part in batch.parts)

    def cache_features(self, groups: Sequence[Trajectories]) -> None:
        if not self.reuses_features:
            return
        spans = lacking_features(spans_with_images(groups))
        if any(self.ranks.gather(bool(spans))):
            with unsharded(self.family.tower(self.policy)), self._attention(self.policy):
                cache_features(self.policy, self.family, spans)

    @contextmanager
    def _attention(self, bare: Any) -> Iterator[None]:
        with ragged_sdpa(), segmented_tower(bare, self.family) if self.args.share_prompt else nullcontext():
            yield

    def _plan(self, groups: Sequence[Trajectories], at_least: int) -> list[budget.Selection]:
        shapes, tokens = [shape_of(rows) for rows in groups], self.token_budget
        if tokens is None:
            return budget.by_rows(shapes, self.args.per_device_train_batch_size)
        return budget.by_tokens(shapes, tokens, at_least) if self.packed else budget.by_padded_tokens(shapes, tokens)


def note_old_logps(batch: MicroBatch, scores: TokenScores) -> None:
    """Keep the first log-probs that the policy gives each row, and their distance from the engine's."""
    for (row, old_logps), (_, allowed) in zip(
        batch.split(scores.logps), batch.split(scores.allowed_logps), strict=True
    ):
        if row.old_logps is None:
            row.old_logps = old_logps
            if row.completion.rollout_logps is not None:
                row.gap = (allowed - rollout_logps(row)).abs()


def rollout_logps(row: Trajectory) -> Tensor:
    """[C], with NaN where the engine gave none."""
    values: Sequence[float | None] = row.completion.rollout_logps or [None] * len(row.loss_mask)
    return torch.tensor([torch.nan if value is None else value for value in values])
