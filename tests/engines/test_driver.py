import time

import pytest

from tests.engines.driving import generate
from vlm_grpo.engines.base import Engine, LocalEngine
from vlm_grpo.engines.driver import Driver
from vlm_grpo.errors import EngineError
from vlm_grpo.records import Group, Sampling

SAMPLING = Sampling(1, 4, ())


class Echo(LocalEngine):
    def sample(self, prompts, sampling, seeds):
        return [Group(prompt, [1 / seed], self.version) for prompt, seed in zip(prompts, seeds, strict=True)]


class Remote(Engine):
    """Like an engine of episodes around vLLM: it goes on only while it is polled."""

    polls, failure = 0, None

    def poll(self):
        self.polls += 1
        if self.failure:
            raise self.failure
        return {}


def test_groups_are_collected_in_any_order_and_a_failure_leaves_the_driver_usable():
    driver = Driver(Echo())
    driver.publish(3)
    first, second = driver.submit(["a", "b"], SAMPLING, [1, 2]), driver.submit(["c"], SAMPLING, [4])
    groups = driver.collect(second) + driver.collect(first[::-1])
    assert [(group.prompt, group.version) for group in groups] == [("c", 3), ("b", 3), ("a", 3)]
    dropped = driver.submit(["d"], SAMPLING, [1])
    with pytest.raises(ZeroDivisionError):
        generate(driver, ["e"], SAMPLING, [0])
    with pytest.raises(EngineError, match="closed during a rollout"):
        driver.collect(dropped)
    assert generate(driver, ["f"], SAMPLING, [2])[0].completions == [0.5] and generate(driver, [], SAMPLING, []) == []


def test_episodes_go_on_between_calls_and_their_error_reaches_the_next_collect():
    episodes = Remote()
    driver = Driver(Remote(), wrap=lambda _: episodes)
    tickets = driver.submit(["a"], SAMPLING, [1])
    episodes.failure = KeyError("in a tool")
    while not episodes.polls:
        time.sleep(0.01)
    with pytest.raises(KeyError, match="in a tool"):
        driver.collect(tickets)
    assert episodes.polls == 1 and not episodes.jobs
