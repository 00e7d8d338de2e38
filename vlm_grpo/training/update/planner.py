"""From scored groups to updates that are ready for the policy pass."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import nan
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.packing.logps import TokenScores
from vlm_grpo.rollout.source import Rollout
from vlm_grpo.training.callbacks.meter import StepMeter
from vlm_grpo.training.update.advantages import with_advantages
from vlm_grpo.training.update.passes import MicroBatch, Passes, note_old_logps
from vlm_grpo.training.update.reference import Reference
from vlm_grpo.training.update.sampled import head_options
from vlm_grpo.training.update.updates import (
    Trajectories,
    Trajectory,
    Update,
    drop_idle,
    rebalance,
    rows_of,
    split_into_updates,
)


@dataclass(frozen=True, kw_only=True)
class Planner:
    args: VLMGRPOConfig
    ranks: Ranks
    passes: Passes
    meter: StepMeter
    accelerator: Accelerator
    model: Any
    reference: Reference
    has_other_terms: bool  # an entropy bonus or a balancing loss, which give a gradient where advantages are zero

    def plan(self, rollout: Rollout) -> tuple[Rollout, deque[Update]]:
        """The rollout with its advantages, and every update that will be made from it, in order."""
        masks = self.args.mask_truncated_completions, self.args.mask_unfinished_episodes
        rows = [rows_of(group, *masks) for group in rollout.kept]
        penalties, metrics = self._kl_penalties(rows)
        kept = with_advantages(rollout.kept, penalties, self.args, self.ranks)
        for group, own in zip(kept, rows, strict=True):
            for row, advantage in zip(own, group.advantages, strict=True):
                row.advantage = advantage
        updates = split_into_updates(rows, self.args.updates_per_rollout, self.ranks)
        needs_every_group = self.args.beta or self.args.top_entropy_quantile < 1 or self.has_other_terms
        for number, update in enumerate(updates):
            update.groups = drop_idle(update.groups, not needs_every_group)
            if self.args.max_tokens_per_micro_batch:
                update.groups = rebalance(update.groups, self.ranks)
            self._cache_features(update.groups)
            if self.args.kl_reward_coef:
                continue  # both passes are done
            if number > 0:  # the first update is on-policy: its own pass gives the old log-probs
                self._old_pass(update.groups)
            if self.args.beta:
                self._reference_pass(update.groups)
        trained = {group.prompt: group for group in kept}
        groups = [trained.get(g.prompt) or replace(g, advantages=[0.0] * len(g.texts)) for g in rollout.groups]
        return Rollout(groups, kept, rollout.metrics | metrics), deque(updates * self.args.num_iterations)

    def _kl_penalties(self, groups: list[Trajectories]) -> tuple[list[list[float]], dict[str, float]]:
        """For each completion, kl_reward_coef × the sum over its tokens of log π_old − log π_ref."""
        if not self.args.kl_reward_coef:
            return [[0.0] * len(rows) for rows in groups], {}
        self._cache_features(groups)
        self._old_pass(groups)
        self._reference_pass(groups)
        penalties = [[self.args.kl_reward_coef * _kl(row) for row in rows] for rows in groups]
        everyone = self.ranks.concat([penalty for group in penalties for penalty in group])
        return penalties, {"rollout/kl_penalty": fmean(everyone) if everyone else nan}

    def _cache_features(self, groups: list[Trajectories]) -> None:
        with self.meter.stage("policy"), self.accelerator.autocast():
            self.passes.cache_features(groups)

    def _old_pass(self, groups: list[Trajectories]) -> None:
        for batch, scores in self._run("old", self.model, self.passes.policy, groups):
            note_old_logps(batch, scores)

    def _reference_pass(self, groups: list[Trajectories]) -> None:
        with self.reference.active() as (model, bare):
            for batch, scores in self._run("reference", model, bare, groups):
                for row, ref_logps in batch.split(scores.logps):
                    row.ref_logps = ref_logps

    def _run(
        self, stage: str, model: Any, bare: Any, groups: list[Trajectories]
    ) -> Iterator[tuple[MicroBatch, TokenScores]]:
        for batch in self.passes.micro_batches(groups):
            scoring = self.passes.scores(model, bare, batch, **head_options(batch, self.args))
            with self.meter.stage(stage), torch.no_grad(), self.accelerator.autocast(), scoring as scores:
                self.meter.tokens[stage] += self.passes.tokens(batch)
            yield batch, scores


def _kl(row: Trajectory) -> float:
    assert row.old_logps is not None and row.ref_logps is not None
    return float(((row.old_logps - row.ref_logps) * torch.tensor(row.loss_mask)).sum())
