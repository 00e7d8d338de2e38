from collections import Counter
from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_grpo.evaluation.metrics import majority_at_k, pass_at_k, reported_ks, worst_at_k


def vote(answers, right_answers):
    votes = Counter(answer for answer in answers if answer is not None)
    winners = [answer for answer, count in votes.items() if count == max(votes.values())]
    return fmean(answer in right_answers for answer in winners) if winners else 0


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.lists(st.none() | st.integers(0, 4), min_size=1, max_size=9), st.sets(st.integers(0, 4), max_size=2))
def test_the_figures_equal_an_enumeration_of_all_subsets(answers, right_answers):
    right = [answer in right_answers for answer in answers]
    for k in range(1, len(answers) + 1):
        assert pass_at_k(right, k) == pytest.approx(fmean(map(any, combinations(right, k))))
        assert worst_at_k(right, k) == pytest.approx(fmean(map(all, combinations(right, k))))
        expected = fmean(vote(subset, right_answers) for subset in combinations(answers, k))
        assert majority_at_k(right, answers, k) == pytest.approx(expected)


def test_completions_that_a_users_reward_calls_right_vote_even_with_no_answer_found():
    assert majority_at_k([True, True, False], [None, None, 0], 3) == 1


def test_many_samples_need_no_enumeration():
    answers = [index % 4 for index in range(256)]
    assert majority_at_k([answer == 0 for answer in answers], answers, 128) == pytest.approx(0.25)


@pytest.mark.parametrize(("n", "ks"), [(1, [1]), (2, [1, 2]), (5, [1, 2, 4, 5]), (16, [1, 2, 4, 8, 16])])
def test_k_runs_over_the_powers_of_two_and_n(n, ks):
    assert reported_ks(n) == ks
