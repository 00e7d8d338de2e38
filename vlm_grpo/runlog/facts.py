"""What a trainer says of its run, to the callbacks that show it and to the checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.data import Examples
from vlm_grpo.families import Family
from vlm_grpo.records import Rows
from vlm_grpo.sampling.stream import Stream


@dataclass(frozen=True, kw_only=True)
class TaskFacts:
    name: str = ""  # "" if the run has only one
    examples: Examples | Stream
    share: float = 1.0  # of the prompts
    rewards: Mapping[str, float] = field(default_factory=dict)  # their weights, by name
    accuracy_reward: str | None = None
    golds: Sequence[str] = ()  # which grader reads which reference answers


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    examples: Rows  # of all tasks
    tasks: Sequence[TaskFacts]
    family: Family
    validation_sets: Mapping[str, Examples] = field(default_factory=dict)  # a lone set's name is ""
    flags: Mapping[str, Any] = field(default_factory=dict)  # those that `args` does not hold: the model's, the data's
    given: Mapping[str, Any] = field(default_factory=dict)  # what the constructor got, where no flag says so
    checkpoint: Path | None = None  # the one that the run resumes from
    tools: Sequence[str] = ()  # those that the model may call

    @property
    def training_sets(self) -> list[Examples | Stream]:
        return [task.examples for task in self.tasks]

    @property
    def accuracy_reward(self) -> str | None:
        """The one in use, whether or not a flag named it. In a mixture, the first task's."""
        return self.tasks[0].accuracy_reward
