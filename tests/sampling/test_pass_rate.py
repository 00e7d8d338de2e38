import json
from collections import Counter

from vlm_grpo.sampling.pass_rate import PassRateSampler
from vlm_grpo.sampling.sampler import Outcome

RATES = [0.0, 1.0, 0.5]


def run(sampler, draws):
    drawn = []
    for _ in range(draws):
        drawn += (rows := sampler.draw(8))
        assert len(set(rows)) == 8
        sampler.observe([Outcome(row, RATES[row % 3]) for row in rows])
    return drawn


def test_it_tries_every_row_and_then_prefers_those_near_one_half():
    drawn = run(PassRateSampler(120, 0, 8), 200)
    assert len(set(drawn)) == 120 and Counter(RATES[row % 3] for row in drawn[-400:])[0.5] > 380


def test_it_resumes_exactly_and_keeps_the_history_of_rows_that_remain():
    first, second, fewer = PassRateSampler(120, 0, 8), PassRateSampler(120, 0, 8), PassRateSampler(119, 0, 8)
    run(first, 20)
    second.load_state_dict(state := json.loads(json.dumps(first.state_dict())))
    fewer.load_state_dict(state, kept=range(1, 120))
    assert fewer.history == {row - 1: own for row, own in first.history.items() if row}
    assert run(second, 20) == run(first, 20)


def test_a_draw_may_be_larger_than_the_set():
    assert sorted(PassRateSampler(2, 0, 8).draw(4)) == [0, 0, 1, 1]
