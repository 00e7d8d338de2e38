import json

import pytest

from vlm_grpo.errors import CheckpointError, DataError
from vlm_grpo.sampling.uniform import UniformSampler


@pytest.mark.parametrize("count", [1, 4, 10, 25])
def test_each_epoch_is_a_fresh_permutation_whatever_the_count(count):
    sampler = UniformSampler(10, seed=0, shuffle=True)
    draws = [sampler.draw(count) for _ in range(30)]
    assert {len(draw) for draw in draws} == {count}
    stream = [index for draw in draws for index in draw]
    epochs = [tuple(stream[start : start + 10]) for start in (0, 10, 20)]
    assert all(sorted(epoch) == list(range(10)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_without_shuffling_rows_come_in_order():
    assert UniformSampler(3, seed=0, shuffle=False).draw(7) == [0, 1, 2, 0, 1, 2, 0]


def test_the_seed_decides_the_order():
    first, same, other = (UniformSampler(20, seed, True).draw(20) for seed in (1, 1, 2))
    assert first == same != other


def test_it_resumes_exactly_from_json():
    sampler, resumed = UniformSampler(10, 3, True), UniformSampler(10, 3, True)
    sampler.draw(13)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    assert resumed.draw(30) == sampler.draw(30)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"rows": 11}, "11 rows"), ({"sampler": "curriculum"}, "curriculum"), ({"version": 3}, "Upgrade")],
)
def test_a_state_from_elsewhere_is_refused(change, message):
    sampler = UniformSampler(10, 0, True)
    with pytest.raises(CheckpointError, match=message):
        sampler.load_state_dict(sampler.state_dict() | change)


def test_no_rows_is_an_error():
    with pytest.raises(DataError, match="no rows"):
        UniformSampler(0, 0, True)


@pytest.mark.parametrize("shuffle", [True, False])
def test_rows_keep_their_order_through_resumes_that_drop_others(shuffle):
    sampler, names = UniformSampler(12, 3, shuffle), list(range(12))
    whole = UniformSampler(12, 3, shuffle).draw(60)
    whole = whole[len(sampler.draw(17)) :]
    for dropped in ({0, 7}, {3, 11}):
        kept = [number for number, name in enumerate(names) if name not in dropped]
        state, sampler = json.loads(json.dumps(sampler.state_dict())), UniformSampler(len(kept), 3, shuffle)
        sampler.load_state_dict(state, kept)
        names, whole = [names[number] for number in kept], [name for name in whole if name not in dropped]
        assert [names[number] for number in sampler.draw(13)] == whole[:13]
        whole = whole[13:]


def test_an_epoch_can_end_after_its_last_whole_batch():
    assert UniformSampler(5, 0, False, multiple_of=2).draw(9) == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert UniformSampler(3, 0, False, multiple_of=4).draw(4) == [0, 1, 2, 0]
