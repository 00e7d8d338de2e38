"""Mixtures: several data sets in one run, each with its own weight, prompt and rewards."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any

from vlm_grpo.data import Examples, PromptStyle
from vlm_grpo.errors import ConfigError
from vlm_grpo.records import Example
from vlm_grpo.rewards.flags import RewardFlags


@dataclass(frozen=True, eq=False)
class Task:
    """One data set of a mixture. What is left out is the trainer's."""

    name: str
    examples: Any  # a data set, as `train_dataset` takes one
    weight: float = 1  # its share of the prompts is this over the sum of the weights
    reward_funcs: Any = None
    style: PromptStyle | None = None
    reward_weights: Sequence[float] | None = None
    reward_flags: Mapping[str, Any] = field(default_factory=dict)  # such as {"iou_threshold": 0.7}

    def __post_init__(self) -> None:
        if not isinstance(self.weight, int | float) or not 0 < self.weight < math.inf:
            raise ConfigError(f"The task {self.name!r} has weight={self.weight!r}. Give a number above 0.")
        if unknown := set(self.reward_flags) - {each.name for each in fields(RewardFlags)}:
            raise ConfigError(f"The task {self.name!r} has reward_flags that no reward takes: {', '.join(unknown)}.")


def check_names(names: Sequence[Any]) -> None:
    """They become part of metrics' names."""
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)) or names.count(name) > 1:
            raise ConfigError(f"A task is named {name!r}. Give each its own name, of letters, digits, _, . and -.")


class Mixture:
    """The rows of several tasks, numbered through."""

    def __init__(self, parts: Mapping[str, Examples]) -> None:
        self.parts = dict(parts)
        self._starts = [0, *accumulate(map(len, parts.values()))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        name = list(self.parts)[number]
        return replace(self.parts[name][index - self._starts[number]], index=index, task=name)
