"""The interface that the trainer asks of a prompt sampler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vlm_grpo.errors import CheckpointError, check_version

STATE_VERSION = 2


@dataclass(frozen=True)
class Outcome:
    """How the policy did on one drawn row."""

    index: int
    accuracy: float | None  # the share of right completions; None where the row could not be graded


class PromptSampler(ABC):
    """Chooses the rows of each rollout. With overlapped rollouts, a draw comes before the last one's `observe`."""

    @abstractmethod
    def draw(self, count: int) -> list[int]:
        """Exactly `count` row indices, for all ranks together."""

    def observe(self, outcomes: list[Outcome]) -> dict[str, float]:
        """Learn from all ranks' outcomes of one draw. Returns metrics under their full names."""
        return {}

    def keeps(self, outcome: Outcome) -> bool:
        """Whether this row's group takes part in the update."""
        return True

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """All that an exact resume needs, as JSON values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any], kept: Sequence[int] | None = None) -> None:
        """Go on from `state`, or raise CheckpointError if it belongs to another sampler or data set.

        If rows were dropped since, `kept` gives the number that each remaining row had, in rising order.
        """


def check_state(state: dict[str, Any], sampler: str, rows: int) -> None:
    """Refuse a state that a `sampler` over `rows` rows cannot go on from."""
    check_version(state["version"], STATE_VERSION, "The checkpoint's sampler state", CheckpointError)
    if (state["sampler"], state["rows"]) != (sampler, rows):
        raise CheckpointError(
            f"The checkpoint used {state['sampler']} sampling over {state['rows']:,} rows, and this run uses {sampler} "
            f"sampling over {rows:,}. Resume with the same data and sampler, or pass --ignore_data_skip to start "
            "the data order again."
        )
