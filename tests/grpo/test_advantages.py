from types import SimpleNamespace

import pytest

from vlm_grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import TrainingError
from vlm_grpo.grpo.advantages import ADVANTAGES, Advantages
from vlm_grpo.grpo.batches import trajectories_of
from vlm_grpo.records import Completion, Example, ScoredGroup


@pytest.fixture
def advantages(tmp_path):
    def of(*totals, func="grpo", second=None, **flags):
        args = VLMGRPOConfig(str(tmp_path), **flags)
        prompt, groups = SimpleNamespace(example=Example(0, "Row 0", "?")), []
        for own in totals:
            rewards = {"first": own} | ({"second": second} if second else {})
            scores = {"texts": [""] * len(own), "rewards": rewards, "totals": own, "accuracy": own}
            groups.append(ScoredGroup(prompt, [Completion.of([1], None, False)] * len(own), 0, **scores))
        rows = [trajectories_of(group, args) for group in groups]
        Advantages(ADVANTAGES[func], lambda _: [1.0] * len(rewards), args, Ranks()).assign(groups, rows)
        return [row.advantage for own in rows for row in own]

    return of


@pytest.mark.parametrize(("scale", "std"), [("none", 1), ("group", 2**0.5), ("batch", (35 / 3) ** 0.5)])
def test_grpo_by_a_worked_example(advantages, scale, std):
    assert advantages([0, 2], [4, 8], scale_rewards=scale)[:2] == pytest.approx([-1 / std, 1 / std], rel=1e-3)


def test_equal_rewards_give_exactly_zero(advantages):
    assert advantages([0.1] * 3) == advantages([0.1] * 3, func="maxrl") == advantages([0] * 3, func="maxrl") == [0] * 3


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
def test_a_completion_whose_reward_failed_has_no_advantage_and_is_not_in_the_baseline(advantages, aggregation):
    flags = {"multi_objective_aggregation": aggregation}
    with_failure = advantages([1, None, 0, 0], second=[1, 99, 0, 1], **flags)
    assert with_failure.pop(1) == 0 and with_failure == advantages([1, 0, 0], second=[1, 0, 1], **flags)
    assert advantages([1, None], **flags) == [0, 0]


def test_maxrl_divides_by_the_mean_and_refuses_a_negative_reward(advantages):
    assert advantages([1, 0, 0, 0], func="maxrl") == [3, -1, -1, -1]
    with pytest.raises(TrainingError, match="`maxrl` failed on Row 0.*a reward is -1"):
        advantages([1, -1], func="maxrl")
