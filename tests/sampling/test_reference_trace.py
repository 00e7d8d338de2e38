"""Replay a published run's log of scores and frontiers. The log holds no outcomes, so they are inferred from it."""

import csv
from collections import defaultdict
from itertools import product
from pathlib import Path

import pytest

from tests.sampling.test_curriculum import curriculum
from vlm_grpo.sampling import Outcome

TRACE = Path(__file__).parents[3] / "shared/reference/curriculum_trace.csv"
ACCURACY = {1: 0.125, 3: 0.5, 5: 1.0}  # one that leads to each target


def implied_targets(before, after):
    """The fewest results that take a score from `before` to `after`. The frontier plays no part in the inference."""
    for targets in (targets for length in range(3) for targets in product(ACCURACY, repeat=length)):
        score = before
        for target in targets:
            score = 0.7 * score + 0.3 * target
        if score == pytest.approx(after, abs=2e-6) and (targets or after == 2):
            return targets
    raise AssertionError(f"No results lead from {before} to {after}.")


def tell(sampler, cluster, target):
    sampler.observe([Outcome(int(cluster.rows[cluster.frontier]), ACCURACY[target])])


def finish(sampler, cluster):
    """The log gives no last score: near its end any easy result ends a cluster, and elsewhere it ran out of rows."""
    if cluster.frontier + 16 >= len(cluster.rows):
        tell(sampler, cluster, 5)
    else:
        sampler.observe([Outcome(int(row), 0.0) for row in cluster.rows[cluster.frontier :]])


@pytest.mark.skipif(not TRACE.exists(), reason="the reference trace is not here")
def test_the_curriculum_reproduces_the_reference_scores_and_frontiers():
    steps = defaultdict(list)
    for row in csv.DictReader(TRACE.read_text().splitlines()):
        steps[int(row["step"])].append(row)
    # Clusters that ended early go further after a restart, so their rows came back.
    sampler = curriculum(*(int(row["cluster_size"]) for row in steps.pop(0)), retry_unsolved=True)
    misses = []
    for step, rows in sorted(steps.items()):
        if len(rows) == len(sampler.clusters):  # a restart, which shares its step with the last clusters' ends
            for cluster in [cluster for cluster in sampler.clusters if not cluster.done]:
                finish(sampler, cluster)
        for row in rows:
            cluster, score = sampler.clusters[int(row["cluster"])], float(row["score"])
            if score == 0:
                finish(sampler, cluster)
            else:
                for target in implied_targets(cluster.score, score):
                    tell(sampler, cluster, target)
            if (cluster.frontier, cluster.score) != (int(row["frontier"]), pytest.approx(score, abs=2e-6)):
                misses.append((step, row, cluster.frontier, cluster.was_medium))
                cluster.frontier = int(row["frontier"])
    assert sampler.restarts == 6
    assert misses == []
