"""How a rollout's groups become optimiser steps, and which rank trains on which."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.packing.budget import GroupLengths, balance
from vlm_grpo.records import Completion, Prompt, ScoredGroup, Span


@dataclass(eq=False)
class Trajectory:
    """One completion on its way to the loss."""

    prompt: Prompt
    completion: Completion
    loss_mask: list[int]  # [C]
    advantage: Tensor | float = 0.0  # [C], or one for all of its tokens
    old_logps: Tensor | None = None  # [C], under the policy as it was when the rollout arrived
    ref_logps: Tensor | None = None  # [C]
    gap: Tensor | None = None  # [C], how far those old log-probs are from the engine's

    @property
    def trained(self) -> Tensor:
        return torch.tensor(self.loss_mask, dtype=torch.bool)

    @property
    def rollout_logps(self) -> Tensor:
        """[C], with NaN where the engine gave none."""
        values: Sequence[float | None] = self.completion.rollout_logps or [None] * len(self.loss_mask)
        return torch.tensor([torch.nan if value is None else value for value in values])


Trajectories = list[Trajectory]  # of one group


@dataclass
class Update:
    """One optimiser step. The counts are over all ranks, and include what was skipped as having no gradient."""

    groups: list[Trajectories]  # this rank's
    row_count: int
    token_count: int
    mean_token_count: float  # over the updates of its rollout, which is what TRL's `dapo` divides by
    has_images: bool


@dataclass(frozen=True)
class MicroBatch:
    """What goes through the model at once. It has no parts on a rank that only keeps the others company."""

    parts: list[list[Trajectories]]  # for each prompt, its completions in sets of equal ones
    needs_tower: bool  # the vision encoder must run even if no part has an image

    @property
    def computed(self) -> list[Trajectories]:
        """For each prompt, one of each set."""
        return [[equal[0] for equal in part] for part in self.parts]

    @property
    def rows(self) -> Trajectories:
        return [row for part in self.parts for equal in part for row in equal]

    def sources(self) -> Tensor:
        """For each token of `rows`, its place among the tokens of `computed`."""
        sets = [equal for part in self.parts for equal in part]
        lengths = [len(equal[0].loss_mask) for equal in sets]
        places = torch.arange(sum(lengths)).split(lengths)
        return torch.cat([own.repeat(len(equal)) for own, equal in zip(places, sets, strict=True)])

    def split(self, values: Tensor) -> Iterator[tuple[Trajectory, Tensor]]:
        """One value per token of `rows`, as each row's own on the host."""
        return zip(self.rows, values.detach().cpu().split([len(row.loss_mask) for row in self.rows]), strict=True)


def trajectories_of(group: ScoredGroup, args: VLMGRPOConfig) -> Trajectories:
    def loss_mask(completion: Completion) -> list[int]:
        is_cut = args.mask_truncated_completions and completion.truncated
        is_unfinished = args.mask_unfinished_episodes and completion.reached_limit
        return [0] * len(completion.ids) if is_cut or is_unfinished else completion.loss_mask

    return [Trajectory(group.prompt, completion, loss_mask(completion)) for completion in group.completions]


def equal_sets(rows: Trajectories) -> list[Trajectories]:
    """A group's completions, with those together that the model cannot tell apart."""
    sets: dict[Hashable, Trajectories] = {}
    for row in rows:
        completion, support = row.completion, row.completion.support_ids
        tokens = (tuple(completion.ids), tuple(completion.loss_mask), support is not None and support.numpy().tobytes())
        sets.setdefault(row if completion.media else tokens, []).append(row)  # equal ids can stand for other images
    return list(sets.values())


def shape_of(rows: Trajectories) -> GroupLengths:
    return GroupLengths(len(rows[0].prompt.ids) - 1, tuple(len(row.completion.ids) for row in rows))


def spans_with_images(groups: Sequence[Trajectories]) -> list[Span]:
    """The prompts and replies that the vision encoder runs on."""
    spans = (span for rows in groups for span in (rows[0].prompt, *(r for row in rows for r in row.completion.replies)))
    return [span for span in spans if span.vision]


def split_into_updates(groups: Sequence[Trajectories], count: int, ranks: Ranks) -> list[Update]:
    """Deal the groups of all ranks into `count` updates of equal size, each with a like share of every rank's."""
    local = [(len(rows), sum(sum(row.loss_mask) for row in rows), bool(spans_with_images([rows]))) for rows in groups]
    sizes = ranks.gather(local)
    order = sorted((number, rank) for rank, part in enumerate(sizes) for number in range(len(part)))
    mean_tokens = sum(tokens for part in sizes for _, tokens, _ in part) / count
    updates = []
    for update in range(count):
        members = order[-(-update * len(order) // count) : -(-(update + 1) * len(order) // count)]
        rows, tokens, images = (sum(sizes[rank][number][n] for number, rank in members) for n in range(3))
        own = [groups[number] for number, rank in members if rank == ranks.rank]
        updates.append(Update(own, rows, tokens, mean_tokens, images > 0))
    return updates


def drop_idle(groups: Sequence[Trajectories], needs_advantages: bool) -> list[Trajectories]:
    """Leave out what adds exactly nothing to the gradient. One row always stays, to measure the engine's gap on."""
    busy = [rows for rows in groups if not needs_advantages or any(torch.as_tensor(r.advantage).any() for r in rows)]
    busy = [scored for rows in busy if (scored := [row for row in rows if any(row.loss_mask)])]
    return busy or [rows[:1] for rows in groups[:1]]


def rebalance(groups: Sequence[Trajectories], ranks: Ranks) -> list[Trajectories]:
    """Move whole groups from ranks with many tokens to ranks with few."""
    homes = balance(ranks.gather([shape_of([equal[0] for equal in equal_sets(rows)]).tokens() for rows in groups]))
    own: list[Trajectories] = [rows for rows, home in zip(groups, homes[ranks.rank], strict=True) if home == ranks.rank]
    for sender, targets in enumerate(homes):
        for receiver in sorted(set(targets) - {sender}):
            if ranks.rank == sender:
                ranks.send([rows for rows, home in zip(groups, targets, strict=True) if home == receiver], receiver)
            elif ranks.rank == receiver:
                own += ranks.receive(sender)
    return own
