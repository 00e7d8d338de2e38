"""Rows from several tasks, in proportion to their weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from vlm_grpo.sampling.sampler import STATE_VERSION, Outcome, PromptSampler, check_state


class MixtureSampler(PromptSampler):
    """Each row goes to the task that is furthest behind its share, so the shares hold in every rollout."""

    def __init__(self, samplers: Mapping[str, PromptSampler], sizes: Sequence[int], weights: Sequence[float]) -> None:
        self.names, self.samplers, self.sizes = list(samplers), list(samplers.values()), list(sizes)
        self.shares, self.owed = np.array(weights) / sum(weights), np.zeros(len(sizes))
        self._starts = [0, *accumulate(sizes)]

    def draw(self, count: int) -> list[int]:
        turns = []
        for _ in range(count):
            self.owed += self.shares
            turns.append(int(self.owed.argmax()))
            self.owed[turns[-1]] -= 1
        drawn = {task: iter(self.samplers[task].draw(turns.count(task))) for task in set(turns)}
        return [self._starts[task] + next(drawn[task]) for task in turns]

    def observe(self, outcomes: list[Outcome]) -> dict[str, float]:
        located, metrics = list(map(self._locate, outcomes)), dict[str, float]()
        for task in sorted({task for task, _ in located}):
            own = self.samplers[task].observe([outcome for its, outcome in located if its == task])
            metrics |= {f"tasks/{self.names[task]}/{name}": value for name, value in own.items()}
        return metrics

    def keeps(self, outcome: Outcome) -> bool:
        task, own = self._locate(outcome)
        return self.samplers[task].keeps(own)

    def state_dict(self) -> dict[str, Any]:
        own = {"sizes": self.sizes, "owed": self.owed.tolist(), "tasks": [each.state_dict() for each in self.samplers]}
        return {"version": STATE_VERSION, "sampler": "mixture", "rows": sum(self.sizes), **own}

    def load_state_dict(self, state: dict[str, Any], kept: Sequence[int] | None = None) -> None:
        check_state(state, "mixture", sum(self.sizes) if kept is None else state["rows"])
        self.owed, start = np.array(state["owed"]), 0
        for sampler, own, size in zip(self.samplers, state["tasks"], state["sizes"], strict=True):
            left = None if kept is None else [row - start for row in kept if start <= row < start + size]
            sampler.load_state_dict(own, left)
            start += size

    def _locate(self, outcome: Outcome) -> tuple[int, Outcome]:
        task = int(np.searchsorted(self._starts, outcome.index, "right")) - 1
        return task, replace(outcome, index=outcome.index - self._starts[task])
