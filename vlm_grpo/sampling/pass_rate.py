"""Prefers the rows that the model gets right about half of the time, whose groups teach the most (MoPPS)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlm_grpo.sampling.sampler import STATE_VERSION, Outcome, PromptSampler, check_state

CANDIDATES = 16  # for each row that is drawn
MEMORY = 0.5  # the share of a row's history that is kept when it is graded again, since the model moves on


class PassRateSampler(PromptSampler):
    """Each row has a Beta distribution over its pass rate. A draw from it stands for the row, so all get their turn."""

    def __init__(self, rows: int, seed: int, group_size: int) -> None:
        self.rows, self.seed, self.group_size, self.draws = rows, seed, group_size, 0
        self.history: dict[int, tuple[float, float]] = {}  # right and wrong completions, the older ones counting less

    def draw(self, count: int) -> list[int]:
        rng = np.random.default_rng([self.seed, self.draws])
        self.draws += 1
        candidates = rng.choice(self.rows, min(self.rows, CANDIDATES * count), replace=False)
        right, wrong = np.array([self.history.get(row, (0, 0)) for row in candidates.tolist()]).T
        nearest = np.argsort(abs(rng.beta(1 + right, 1 + wrong) - 0.5))
        return np.resize(candidates[nearest], count).tolist()

    def observe(self, outcomes: list[Outcome]) -> dict[str, float]:
        for outcome in outcomes:
            if outcome.accuracy is not None:
                (right, wrong), hits = self.history.get(outcome.index, (0, 0)), outcome.accuracy * self.group_size
                self.history[outcome.index] = MEMORY * right + hits, MEMORY * wrong + self.group_size - hits
        return {"sampling/rows_with_history": len(self.history) / self.rows}

    def state_dict(self) -> dict[str, Any]:
        own = {"draws": self.draws, "seen": list(self.history), "history": list(self.history.values())}
        return {"version": STATE_VERSION, "sampler": "pass_rate", "rows": self.rows, **own}

    def load_state_dict(self, state: dict[str, Any], kept: Sequence[int] | None = None) -> None:
        check_state(state, "pass_rate", self.rows if kept is None else state["rows"])
        numbers = {old: new for new, old in enumerate(range(self.rows) if kept is None else kept)}
        saved = zip(state["seen"], state["history"], strict=True)
        self.draws, self.history = state["draws"], {numbers[row]: tuple(own) for row, own in saved if row in numbers}
