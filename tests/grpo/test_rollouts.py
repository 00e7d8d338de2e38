"""The order of rows and the bound on staleness, over many schedules that a real engine cannot be made to follow."""

import random
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import EngineError, RewardError
from vlm_grpo.grpo.feed import PromptFeed
from vlm_grpo.grpo.meter import Meter
from vlm_grpo.grpo.rollouts import RolloutQueue
from vlm_grpo.records import Completion, Group, ScoredGroup, Turn
from vlm_grpo.sampling.curriculum import CurriculumSettings, FrontierCurriculum
from vlm_grpo.sampling.uniform import UniformSampler

ROWS, PROMPTS, STEPS = 23, 3, 24


class Oldest:
    """The worst case: it draws a whole group with the weights that it holds when the group arrives."""

    def __init__(self, behind, drains):
        self.open, self.tickets, self.behind, self.drains = {}, count(), behind, drains
        self.held, self.published = [], set()

    def publish(self, version):
        assert not (self.drains and self.open)
        self.version = version - self.behind
        self.published.add(version)

    def submit(self, prompts, sampling, seeds):
        completions = [Completion([Turn([1], [0.0], versions=[self.version])], False)] * 2
        groups = {next(self.tickets): Group(prompt, completions, self.version) for prompt in prompts}
        self.open |= groups
        return list(groups)

    def collect(self, tickets):
        self.held.append(len(self.open))
        return [self.open.pop(ticket) for ticket in tickets]

    def rest(self):
        pass


def scored(groups, rng=random.Random(0)):  # noqa: B008
    rewards = [[1.0, float(rng.random() < 0.5)] for _ in groups]
    return [
        ScoredGroup(**vars(group), texts=["", ""], rewards={}, totals=own, accuracy=own)
        for group, own in zip(groups, rewards, strict=True)
    ]


def make_queue(lead, drains=False, updates=1, rounds=0, sampler=None, behind=0):
    family = SimpleNamespace(encode=lambda row: SimpleNamespace(example=SimpleNamespace(index=row)))
    return RolloutQueue(
        feed=PromptFeed(range(ROWS), sampler or UniformSampler(ROWS, 0), family, Ranks(), 0, 1),
        engine=Oldest(behind, drains),
        sampling=None,
        score=scored,
        meter=Meter(torch.device("cpu")),
        ranks=Ranks(),
        prompts=PROMPTS,
        updates=updates,
        last_step=lambda: STEPS,
        lead=lead,
        drains=drains,
        dynamic_rounds=rounds,
    )


def run(queue, steps, rows=None):
    """The rows that were graded, and each update's lag."""
    rows, lags = [] if rows is None else rows, []
    for step in steps:
        if step % queue.updates == 0:
            with queue.taken(step) as rollout:
                rows += [group.example.index for group in rollout.groups]
        queue.before_update(step, queue.updates - step % queue.updates)
        lags.append(step - min(group.version for group in rollout.groups))
    return rows, lags


@pytest.mark.parametrize("rounds", [0, 3])
@pytest.mark.parametrize(("staleness", "updates"), [(0, 1), (1, 1), (4, 1), (1, 2), (4, 2), (2, 3), (7, 3)])
def test_rows_come_in_the_samplers_order_and_the_lag_reaches_the_bound_and_no_more(staleness, updates, rounds):
    queue = make_queue(staleness - (updates - 1), updates=updates, rounds=rounds)
    rows, lags = run(queue, range(STEPS))
    assert rows == UniformSampler(ROWS, 0).draw(len(rows))
    assert max(lags) <= staleness and max(queue.engine.held) == (staleness + 1) // updates * PROMPTS
    if rounds:
        assert len(rows) > STEPS // updates * PROMPTS
    else:  # and nothing was sampled for a step after the last
        assert max(lags) == staleness and len(rows) == STEPS // updates * PROMPTS and not queue.engine.open


@pytest.mark.parametrize(("lead", "updates", "rounds"), [(0, 1, 0), (0, 3, 3), (1, 1, 0), (1, 3, 0), (1, 1, 3)])
def test_lockstep_and_overlap_never_give_new_weights_to_a_busy_engine(lead, updates, rounds):
    queue = make_queue(lead, drains=True, updates=updates, rounds=rounds)
    rows, lags = run(queue, range(STEPS))
    assert rows == UniformSampler(ROWS, 0).draw(len(rows))
    assert lags[::updates] == [0] + [lead] * (STEPS // updates - 1)
    assert len(queue.engine.published) == STEPS // updates - (lead and updates == 1 and not rounds)


def test_the_curriculum_moves_on_although_its_draws_come_early():
    clusters = [range(start, ROWS, 2) for start in range(2)]
    settings = CurriculumSettings(window=4, advance=2, rows_per_cluster=2)
    rows, lags = run(make_queue(4, sampler=FrontierCurriculum(clusters, 0, settings)), range(STEPS))
    assert max(lags) == 4 and max(rows[: 4 * PROMPTS]) < 8 and max(rows) >= ROWS - 2


@pytest.mark.parametrize(("lead", "drains"), [(0, True), (1, True), (4, False)])
@pytest.mark.parametrize("rounds", [0, 3])
def test_a_checkpoint_after_a_rewards_error_loses_and_repeats_no_row(lead, drains, rounds):
    queue, calls, rows = make_queue(lead, drains, rounds=rounds), count(), []

    def fails_once(groups):
        if next(calls) == 8:
            raise RewardError("no")
        return scored(groups)

    queue.score = fails_once
    with pytest.raises(RewardError):
        run(queue, range(STEPS), rows)
    queue.settle()
    resumed = make_queue(lead, drains, rounds=rounds, sampler=queue.feed.sampler)
    resumed.rows += [resumed.feed.prepare(row.index, row.seed) for row in queue.rows]
    run(resumed, range(8, STEPS), rows)
    assert rows == UniformSampler(ROWS, 0).draw(len(rows))


def test_tokens_from_weights_that_are_too_old_are_not_trained_on():
    with pytest.raises(EngineError, match="weights of step -1, but was given those of step 0"):
        run(make_queue(2, behind=1), range(STEPS))
