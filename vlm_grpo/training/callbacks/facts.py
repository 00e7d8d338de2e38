"""What a trainer tells the callbacks that show its run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlm_grpo.data import Examples
from vlm_grpo.families import Family
from vlm_grpo.sampling.stream import Stream


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    examples: Examples | Stream
    family: Family
    validation_rows: Mapping[str, int] = field(default_factory=dict)  # by the set's name; a lone set's is ""
    flags: Mapping[str, Any] = field(default_factory=dict)  # those that `args` does not hold: the model's, the data's
    checkpoint: Path | None = None  # the one that the run resumes from
    rewards: Sequence[str] = ()
    accuracy_reward: str | None = None
    tools: Sequence[str] = ()  # those that the model may call
