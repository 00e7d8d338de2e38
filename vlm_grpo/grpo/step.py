"""One training step."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.grpo.advantages import Advantages
from vlm_grpo.grpo.batches import Trajectories, Update, drop_idle, rebalance, split_into_updates, trajectories_of
from vlm_grpo.grpo.learner import Learner
from vlm_grpo.grpo.rollouts import Rollout, RolloutQueue
from vlm_grpo.records import ScoredGroup

Annotator = Callable[[Sequence[Trajectories]], None]
"""Adds some model's log-probs to trajectories. Every rank calls it."""


@dataclass(kw_only=True)
class Step:
    args: VLMGRPOConfig
    ranks: Ranks
    rollouts: RolloutQueue
    advantages: Advantages
    learner: Learner
    old: Annotator
    reference: Annotator
    report: Callable[[Rollout], None]  # logs its metrics
    show: Callable[[list[ScoredGroup]], None]  # hands its groups to the callbacks
    updates: deque[Update] = field(default_factory=deque)  # still to be made from the last rollout

    def __call__(self, model: nn.Module, step: int) -> Tensor:
        """Make update number `step`, and return this rank's loss. After an error, no row has been used up."""
        rollout = None
        if not self.updates:
            with self.rollouts.taken(step) as rollout:  # sampled and scored
                rollout, updates = self._plan(rollout)
                self.report(rollout)
            self.updates += updates * self.args.num_iterations
        self.rollouts.before_update(step, len(self.updates))  # the engine may start on a later rollout
        loss = self.learner.apply(model, self.updates[0], step)
        self.updates.popleft()
        if rollout:
            self.show(rollout.groups)
        return loss

    def _plan(self, rollout: Rollout) -> tuple[Rollout, list[Update]]:
        """The rollout with its advantages, and the updates of one pass over it."""
        args, groups = self.args, [trajectories_of(group, self.args) for group in rollout.kept]
        if args.kl_reward_coef:  # the advantages need both passes
            self.old(groups)
            self.reference(groups)
        metrics = self.advantages.assign(rollout.kept, groups)
        updates = split_into_updates(groups, args.updates_per_rollout, self.ranks)
        for number, update in enumerate(updates):
            update.groups = drop_idle(update.groups, self.learner.objective.needs_advantages)
            if args.max_tokens_per_micro_batch:
                update.groups = rebalance(update.groups, self.ranks)
            if not args.kl_reward_coef:
                self._annotate(update.groups, is_on_policy=number == 0)
        return replace(rollout, groups=_shown(rollout.groups, groups), metrics=rollout.metrics | metrics), updates

    def _annotate(self, groups: Sequence[Trajectories], is_on_policy: bool) -> None:
        """Each pass runs only if something reads it. An on-policy update's own pass gives the old log-probs."""
        if not is_on_policy:
            self.old(groups)
        if self.args.beta:
            self.reference(groups)


def _shown(scored: Sequence[ScoredGroup], trained: Sequence[Trajectories]) -> list[ScoredGroup]:
    """With each completion's advantage, for callbacks and the log. A group that was left out has 0."""
    means = {rows[0].prompt: [float(torch.as_tensor(row.advantage).mean()) for row in rows] for rows in trained}
    return [replace(group, advantages=means.get(group.prompt, [0.0] * len(group.texts))) for group in scored]
