import json
import random
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_grpo.errors import CheckpointError, ConfigError, DataError
from vlm_grpo.sampling.curriculum import CurriculumSettings, FrontierCurriculum
from vlm_grpo.sampling.sampler import Outcome

HARD, MEDIUM, EASY = 0.125, 0.5, 1.0


def curriculum(*sizes, seed=0, **options):
    """Cluster c's rows are numbered on from cluster c - 1's, in rank order."""
    columns = {
        "cluster_id": [number for number, size in enumerate(sizes) for _ in range(size)],
        "rank_in_cluster": [rank for size in sizes for rank in range(size)],
    }
    return FrontierCurriculum.from_columns(columns.__getitem__, seed, CurriculumSettings(**options))


def tell(sampler, rows, accuracy):
    return sampler.observe([Outcome(row, accuracy) for row in rows])


def test_a_step_draws_eight_rows_from_the_frontier_of_sixteen_clusters():
    sampler = curriculum(*[100] * 64)
    for number in range(0, 64, 2):
        tell(sampler, [100 * number], EASY)
    rows = sampler.draw(128)
    assert len(set(rows)) == 128
    assert list(Counter(row // 100 for row in rows).values()) == [8] * 16
    assert all(row % 100 in (range(32) if row // 100 % 2 else range(16, 48)) for row in rows)


def test_clusters_are_drawn_in_proportion_to_their_scores():
    sampler = curriculum(100, 100)
    tell(sampler, [0], EASY)
    tell(sampler, [100], HARD)
    share = sum(sampler.draw(1)[0] < 100 for _ in range(2000)) / 2000
    assert share == pytest.approx(2.9 / (2.9 + 1.7), abs=0.03)


@pytest.mark.parametrize(
    ("accuracies", "score", "frontier"),
    [
        ([HARD], 1.7, 16),
        ([EASY], 2.9, 16),
        ([MEDIUM], 2.3, 0),
        ([MEDIUM, MEDIUM], 2.51, 16),
        ([MEDIUM, MEDIUM, MEDIUM], 2.657, 16),
        ([MEDIUM, EASY, MEDIUM], 3.077, 16),
        ([0.3125], 2.3, 0),
        ([0.6875], 2.3, 0),
    ],
)
def test_results_move_the_score_and_the_frontier(accuracies, score, frontier):
    sampler = curriculum(200)
    for accuracy in accuracies:
        tell(sampler, sampler.draw(8), accuracy)
    assert (sampler.clusters[0].score, sampler.clusters[0].frontier) == (pytest.approx(score), frontier)


def test_a_done_cluster_rests_until_all_start_again():
    sampler = curriculum(10, 40)
    metrics = tell(sampler, [0], EASY)
    assert (sampler.clusters[0].score, metrics["curriculum/active_clusters"]) == (0, 1)
    for _ in range(3):
        rows = sampler.draw(8)
        assert min(rows) >= 10
        metrics = tell(sampler, rows, EASY)
    assert [(cluster.score, cluster.frontier) for cluster in sampler.clusters] == [(2, 0), (2, 0)]
    assert metrics["curriculum/restarts"] == 1


@pytest.mark.parametrize("retry_unsolved", [False, True])
def test_an_unsolved_row_is_left_out_and_comes_back_only_if_asked(retry_unsolved):
    sampler = curriculum(20, retry_unsolved=retry_unsolved)
    assert [sampler.keeps(Outcome(3, accuracy)) for accuracy in (0.0, 0.125, None)] == [False, True, True]
    sampler.observe([Outcome(3, 0.0), Outcome(4, 1.0)])
    assert 3 not in sampler.draw(19)
    for _ in range(2):
        tell(sampler, [19], EASY)
    assert sampler.restarts == 1
    assert (3 in sampler.draw(20)) == retry_unsolved


def test_the_frontier_passes_over_a_window_of_unsolved_rows():
    sampler = curriculum(100, window=16)
    tell(sampler, range(40), 0.0)
    assert set(sampler.draw(8)) == set(range(40, 48))


def test_when_no_row_was_solved_all_come_back():
    sampler = curriculum(4, 4)
    metrics = tell(sampler, range(8), 0.0)
    assert (metrics["curriculum/unsolved_prompts"], metrics["curriculum/retired_rows"]) == (8, 0)
    assert sorted(sampler.draw(8)) == list(range(8))


def test_a_short_frontier_is_filled_with_other_rows_not_with_repeats():
    sampler = curriculum(16, 2)
    tell(sampler, [0], EASY)
    rows = sampler.draw(12)
    assert len(set(rows)) == 12 and {16, 17} <= set(rows)


def test_a_late_outcome_from_before_a_restart_does_not_move_a_fresh_cluster():
    sampler = curriculum(48)
    for row in (0, 16, 32):
        tell(sampler, [row], EASY)
    tell(sampler, [47], HARD)
    assert (sampler.restarts, sampler.clusters[0].frontier, sampler.clusters[0].score) == (1, 0, 2)


def test_a_cluster_that_cannot_be_graded_does_not_hold_up_the_restart():
    sampler = curriculum(10, 10)
    metrics = sampler.observe([Outcome(0, EASY), Outcome(10, None)])
    assert metrics["curriculum/restarts"] == 1


def test_ranks_order_the_rows_whatever_their_place_start_or_gaps():
    columns = {"cluster_id": ["algebra"] * 4, "rank_in_cluster": ["30", "4", "100", "1"]}
    options = CurriculumSettings(rows_per_cluster=1, window=1, advance=1)
    sampler = FrontierCurriculum.from_columns(columns.__getitem__, 0, options)
    seen = []
    for _ in range(4):
        seen += sampler.draw(1)
        tell(sampler, seen[-1:], EASY)
    assert seen == [3, 1, 0, 2]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.integers(1, 90), st.integers(0, 99), st.booleans())
def test_a_copy_resumed_at_every_step_draws_the_same_rows(sizes, count, seed, overlapped):
    sampler, rng, keys = curriculum(*sizes, seed=seed), random.Random(seed), set()
    pending = [sampler.draw(count)] if overlapped else []
    for _ in range(15):
        copy = curriculum(*sizes, seed=seed)
        copy.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
        rows = sampler.draw(count)
        assert rows == copy.draw(count) and len(rows) == count
        assert not sampler.retired[rows].any()
        assert len(set(rows)) == min(count, (~sampler.retired).sum())
        pending.append(rows)
        outcomes = [Outcome(row, rng.choice([0.0, 0.0, 0.5, 1.0, None])) for row in pending.pop(0)]
        metrics = sampler.observe(outcomes)
        assert metrics == copy.observe(outcomes) and sampler.state_dict() == copy.state_dict()
        assert all(cluster.done or 1 <= cluster.score <= 5 for cluster in sampler.clusters)
        keys.add(tuple(metrics))
    assert len(keys) == 1


def test_a_state_from_other_clusters_is_refused():
    with pytest.raises(CheckpointError, match="clusters or ranks differ"):
        curriculum(5, 15).load_state_dict(curriculum(10, 10).state_dict())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"rank_in_cluster": [0]}, "'cluster_id' column.*data_tools/cluster.py"),
        ({"cluster_id": [0]}, "'rank_in_cluster' column"),
        ({"cluster_id": [0, None], "rank_in_cluster": [0, 1]}, "Row 1.*'cluster_id', not None"),
        ({"cluster_id": [0, 0], "rank_in_cluster": [0, float("nan")]}, "Row 1.*'rank_in_cluster', not nan"),
        ({"cluster_id": [0], "rank_in_cluster": ["first"]}, "Row 0.*a number"),
    ],
)
def test_bad_columns_are_named(columns, message):
    with pytest.raises(DataError, match=message):
        FrontierCurriculum.from_columns(columns.__getitem__, 0, CurriculumSettings())


@pytest.mark.parametrize(
    "values", [{"windw": 4}, {"window": 4}, {"advance": 0}, {"hard_below": 0.9}, {"retry_unsolved": "no"}]
)
def test_bad_settings_are_named(values):
    with pytest.raises(ConfigError, match=next(iter(values))):
        CurriculumSettings.from_dict(values)


def test_sampling_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, vlm_grpo.sampling; assert 'torch' not in sys.modules"], check=True
    )


def test_frontiers_and_retired_rows_stay_with_their_rows_when_others_are_dropped():
    settings = CurriculumSettings(rows_per_cluster=2, window=2, advance=2)
    before = FrontierCurriculum([[0, 3, 4, 5], [1], [2, 6, 7]], 0, settings)
    before.observe([Outcome(0, 1.0), Outcome(3, 1.0), Outcome(5, 0.0)])
    kept = [2, 3, 4, 5, 6, 7]  # a whole cluster goes, and the other two change places
    after = FrontierCurriculum([[0, 4, 5], [1, 2, 3]], 0, settings)
    after.load_state_dict(before.state_dict(), kept)
    assert [(each.score, each.frontier) for each in after.clusters] == [(2.0, 0), (before.clusters[0].score, 1)]
    assert sorted(kept[row] for row in after.draw(3)) == [2, 4, 6]
    with pytest.raises(CheckpointError, match="clusters or ranks differ"):
        FrontierCurriculum([[0, 4], [1, 2, 3, 5]], 0, settings).load_state_dict(before.state_dict(), kept)
