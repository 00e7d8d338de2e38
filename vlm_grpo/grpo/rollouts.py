"""The queue of rows on their way through the engine and the rewards.

Groups are trained on in the order in which their rows were drawn, so a long completion is never passed over.

| | `lead` | `drains` |
|---|---|---|
| lockstep | 0 | yes |
| `overlap_rollouts` | 1 | yes |
| `max_staleness` | as far as the bound allows | no: completions go on with the new weights |
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.driver import Driver
from vlm_grpo.errors import EngineError
from vlm_grpo.grpo.feed import PendingRow, PromptFeed
from vlm_grpo.grpo.meter import Meter
from vlm_grpo.records import Group, Sampling, ScoredGroup
from vlm_grpo.sampling.sampler import Outcome


@dataclass
class Rollout:
    """The groups of one round of sampling, as one rank holds them."""

    groups: list[ScoredGroup] = field(default_factory=list)  # all that were scored, in order
    kept: list[ScoredGroup] = field(default_factory=list)  # those that no sampler left out
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(kw_only=True)
class RolloutQueue:
    """Every rank makes the same calls. `step` is the number of updates made so far, and so the weights' version."""

    feed: PromptFeed
    engine: Driver
    sampling: Sampling
    score: Callable[[Sequence[Group]], list[ScoredGroup]]
    meter: Meter
    ranks: Ranks
    prompts: int  # in a rollout, over all ranks
    updates: int  # that are made from a rollout
    last_step: Callable[[], int]  # the run's number of updates
    lead: int = 0  # how many updates before its first a rollout enters the engine
    drains: bool = True  # the engine finishes all that it has before it gets new weights
    dynamic_rounds: int = 0
    rows: deque[PendingRow] = field(default_factory=deque)  # equally many on every rank

    @contextmanager
    def taken(self, step: int) -> Iterator[Rollout]:
        """The next rollout. If anything fails before the block ends, its rows are back in the queue for a resume."""
        self._load(self._share(self.prompts))
        rows, position = self.rows.copy(), self.feed.position()
        try:
            rollout = Rollout()
            self._add_round(rollout, self.prompts, step)
            if self.dynamic_rounds:
                self._refill(rollout, step)
                self._rest()
            yield rollout
        except Exception:
            self.rows = rows
            self.feed.go_to(position)
            raise

    def before_update(self, step: int, updates_left: int) -> None:
        self._rest()  # validation may have woken the engine
        admitted = self._admit(step, next_rollout=step + updates_left)
        self._load(admitted + self._share(self.prompts))  # the loader works one rollout further ahead

    def settle(self) -> None:
        """Before a checkpoint or a validation. Without `drains`, a resume samples the rows in flight again."""
        if self.drains:
            self._collect(self.rows)

    def _add_round(self, rollout: Rollout, prompts: int, step: int) -> None:
        count = self._share(prompts)
        self._admit(step, next_rollout=step + self.updates, at_once=count)
        rows = [self.rows.popleft() for _ in range(count)]
        self._collect(rows)
        if not self.dynamic_rounds:
            self._rest()  # before grading, since a reward model may need the GPU
        with self.meter.stage("reward"), self.ranks.together():
            groups = self.score([row.group for row in rows if row.group])
        if self.drains and not rollout.groups:  # otherwise it is measured for each update
            rollout.metrics["rollout/version_lag"] = max(self.ranks.gather(step - min(g.version for g in groups)))
        rollout.groups += groups
        rollout.metrics |= self.feed.sampler.observe(self.ranks.concat([_outcome(group) for group in groups]))
        rollout.kept += filter(self._has_signal, groups)

    def _admit(self, step: int, next_rollout: int, at_once: int = 0) -> int:
        """Give the engine `at_once` rows, and each rollout that starts within the lead. Returns how many that is."""
        last_start, size = min(step + self.lead, self.last_step() - 1), self._share(self.prompts)
        admitted = at_once + size * len(range(next_rollout, last_start + 1, self.updates))
        self._load(admitted)
        if not self.drains:
            self._publish(step)
        due = [row for row in islice(self.rows, admitted) if row.ticket is None and row.group is None]
        for start in range(0, len(due), size):
            self._submit(due[start : start + size], step)
        return admitted

    def _submit(self, rows: Sequence[PendingRow], step: int) -> None:
        with self.meter.stage("data"), self.ranks.together():
            prompts = [row.prompt.result() for row in rows]
        if self.drains:
            self.settle()
            self._publish(step)
        with self.meter.stage("data"):  # the images are written out for the engine
            tickets = self.engine.submit(prompts, self.sampling, [row.seed for row in rows])
        for row, ticket in zip(rows, tickets, strict=True):
            row.ticket, row.version = ticket, step

    def _collect(self, rows: Sequence[PendingRow]) -> None:
        sampling = {row.ticket: row for row in rows if row.ticket is not None}
        if not sampling:
            return
        for row in sampling.values():
            row.ticket = None  # if the engine fails, the row is sampled again
        with self.meter.stage("generate"), self.ranks.together():
            groups = self.engine.collect(list(sampling))
            for row, group in zip(sampling.values(), groups, strict=True):
                _check_version(group, row.version)
        for row, group in zip(sampling.values(), groups, strict=True):
            row.group = group

    def _refill(self, rollout: Rollout, step: int) -> None:
        """Dynamic sampling: add groups until a rollout's worth have signal, or the rounds run out."""
        wanted, tried, rounds = self.prompts, self.prompts, 0
        while (found := sum(self.ranks.gather(len(rollout.kept)))) < wanted and rounds < self.dynamic_rounds:
            # As many prompts as should fill the gap at the rate seen so far, and the same number on each rank.
            needed = min(wanted, (wanted - found) * tried / found) if found else wanted
            count = math.ceil(needed / self.ranks.size) * self.ranks.size
            self._add_round(rollout, count, step)
            tried, rounds = tried + count, rounds + 1
        del rollout.kept[fair_shares(self.ranks.gather(len(rollout.kept)), wanted)[self.ranks.rank] :]
        counts = {"rounds": rounds, "groups_tried": tried, "groups_kept": min(found, wanted)}
        rollout.metrics |= {f"sampling/{name}": count for name, count in counts.items()}

    def _has_signal(self, group: ScoredGroup) -> bool:
        return (group.rewards_differ or not self.dynamic_rounds) and self.feed.sampler.keeps(_outcome(group))

    def _load(self, count: int) -> None:
        while (missing := count - len(self.rows)) > 0:
            self.rows += self.feed.draw(min(self.prompts, missing * self.ranks.size))

    def _publish(self, step: int) -> None:
        with self.meter.stage("sync"):
            self.engine.publish(step)

    def _rest(self) -> None:
        with self.meter.stage("sync"):
            self.engine.rest()

    def _share(self, prompts: int) -> int:
        return prompts // self.ranks.size


def fair_shares(counts: list[int], total: int) -> list[int]:
    """Lower the largest counts until they add up to `total` at most."""
    counts = list(counts)
    for _ in range(sum(counts) - total):
        counts[counts.index(max(counts))] -= 1
    return counts


def _check_version(group: Group, given: int) -> None:
    """An engine that was restarted meanwhile has later weights, never older ones."""
    if group.version < given:
        raise EngineError(
            f"The engine sampled a rollout with the weights of step {group.version}, but was given those of step "
            f"{given}. It was not trained on. Go on with --resume_from_checkpoint auto."
        )


def _outcome(group: ScoredGroup) -> Outcome:
    verdicts = [right for right in group.right if right is not None]
    return Outcome(group.example.index, fmean(verdicts) if verdicts else None)
