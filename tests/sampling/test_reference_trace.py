"""A published run's log of scores and frontiers, against the curriculum's rules.

The log holds no outcomes, and none is worked out from a score. The curriculum is put in each logged state and given
fixed outcomes, and the next logged state is only compared with what comes out.
"""

import csv
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.sampling.test_curriculum import EASY, HARD, MEDIUM, curriculum, tell
from vlm_grpo.sampling import curriculum as rules

TRACE = Path(__file__).parents[3] / "shared/reference/curriculum_trace.csv"
DOUBLE_STEP = 261  # it lists 30 clusters, where a step draws 16, so it holds two steps
pytestmark = [pytest.mark.skipif(not TRACE.exists(), reason="the reference trace is not here"), pytest.mark.slow]


class Change(NamedTuple):
    score: float
    frontier: int
    stayed: bool  # the change before this one left the frontier where it was
    next_score: float
    next_frontier: int


@pytest.fixture(scope="module")
def changes():
    """All but a cluster's end and its restart, where the log gives 0 and then starts afresh."""
    states = defaultdict(list)
    for row in csv.DictReader(TRACE.read_text().splitlines()):
        states[row["cluster"]].append((float(row["score"]), int(row["frontier"]), int(row["step"])))
    found = []
    for history in states.values():
        stayed = False
        for before, after in pairwise(history):
            ordinary = before[0] > 0 and after[0] > 0 and after[1] >= before[1]
            if ordinary and DOUBLE_STEP not in (before[2], after[2]):
                found.append(Change(*before[:2], stayed, *after[:2]))
            # A restart can share its step, and so its line, with the first result after it.
            stayed = after[1] == (before[1] if ordinary else 0) and after[:2] != (2, 0)
    return found


def unexplained(changes, accuracies, **settings):
    sampler = curriculum(1000, **settings)
    (cluster,) = sampler.clusters

    def follows(change, accuracy):
        cluster.score, cluster.frontier, cluster.was_medium = change[:3]
        tell(sampler, [change.frontier], accuracy)
        return cluster.frontier == change.next_frontier and abs(cluster.score - change.next_score) < 2e-6

    return [change for change in changes if not any(follows(change, accuracy) for accuracy in accuracies)]


def test_where_a_frontier_stayed_a_medium_result_predicts_the_logged_score(changes):
    stayed = [change for change in changes if change.next_frontier == change.frontier]
    assert len(stayed) > 1500 and unexplained(stayed, [MEDIUM]) == []


def test_every_logged_change_is_one_of_the_three_that_the_curriculum_can_make(changes):
    assert len(changes) > 5000 and unexplained(changes, [HARD, MEDIUM, EASY]) == []


@pytest.mark.parametrize("rule", ["weight", "hard", "medium", "easy", "advance"])
def test_a_slightly_different_rule_does_not_fit_the_log(changes, monkeypatch, rule):
    if rule == "weight":
        monkeypatch.setattr(rules, "TARGET_WEIGHT", 0.301)
    elif rule in rules.TARGETS:
        monkeypatch.setitem(rules.TARGETS, rule, rules.TARGETS[rule] + 0.01)
    assert len(unexplained(changes[:1000], [HARD, MEDIUM, EASY], advance=15 if rule == "advance" else 16)) > 20
