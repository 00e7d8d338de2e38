"""One cluster of the frontier curriculum: its score, its frontier, and the rules that move them."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from vlm_grpo.errors import ConfigError

Level = Literal["hard", "medium", "easy"]

FIRST_SCORE = 2.0
TARGETS: dict[Level, float] = {"hard": 1.0, "medium": 3.0, "easy": 5.0}  # a score is a running mean of these
TARGET_WEIGHT = 0.3


@dataclass(frozen=True)
class CurriculumSettings:
    rows_per_cluster: int = 8  # drawn from each chosen cluster
    window: int = 32  # rows on offer at a frontier
    advance: int = 16  # rows that a frontier moves by
    hard_below: float = 0.3125
    easy_above: float = 0.6875
    retry_unsolved: bool = False  # rows with no right completion come back whenever the clusters start again

    def __post_init__(self) -> None:
        for name in ("rows_per_cluster", "window", "advance"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ConfigError(f"The curriculum's {name} must be a whole number of 1 or more, not {value!r}.")
        if max(self.rows_per_cluster, self.advance) > self.window:
            raise ConfigError(
                f"The curriculum's window ({self.window}) must be at least its rows_per_cluster "
                f"({self.rows_per_cluster}) and its advance ({self.advance})."
            )
        numbers = all(type(value) in (int, float) for value in (self.hard_below, self.easy_above))
        if not (numbers and 0 <= self.hard_below <= self.easy_above <= 1):
            raise ConfigError(
                "The curriculum needs 0 <= hard_below <= easy_above <= 1, "
                f"not {self.hard_below!r} and {self.easy_above!r}."
            )
        if not isinstance(self.retry_unsolved, bool):
            raise ConfigError(f"The curriculum's retry_unsolved must be true or false, not {self.retry_unsolved!r}.")

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "CurriculumSettings":
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in values if name not in names]:
            raise ConfigError(f"The curriculum has no setting {unknown[0]!r}. It has {', '.join(names)}.")
        return cls(**values)

    def level(self, accuracy: float) -> Level:
        accuracy = round(accuracy, 9)  # so that rounding in a mean cannot carry it over a threshold
        return "hard" if accuracy < self.hard_below else "easy" if accuracy > self.easy_above else "medium"


@dataclass(eq=False)
class Cluster:
    rows: np.ndarray  # row indices, by rank
    score: float = FIRST_SCORE
    frontier: int = 0
    was_medium: bool = False  # its last result was medium, and left the frontier where it was

    @property
    def done(self) -> bool:
        return self.frontier == len(self.rows)

    def window(self, size: int) -> np.ndarray:
        return self.rows[self.frontier : self.frontier + size]

    def update(self, level: Level, advance: int) -> None:
        self.score = (1 - TARGET_WEIGHT) * self.score + TARGET_WEIGHT * TARGETS[level]
        if level == "medium" and not self.was_medium:
            self.was_medium = True
        else:
            self.move(advance)

    def move(self, advance: int) -> None:
        self.was_medium = False
        self.frontier = min(self.frontier + advance, len(self.rows))
        if self.done:
            self.score = 0.0
