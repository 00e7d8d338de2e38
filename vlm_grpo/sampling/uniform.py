"""Every row once an epoch."""

from typing import Any

import numpy as np

from vlm_grpo.errors import DataError
from vlm_grpo.sampling.sampler import STATE_VERSION, PromptSampler, check_state


class UniformSampler(PromptSampler):
    """Endless epochs, each a fresh permutation. A draw runs on into the next epoch, so no row is dropped."""

    def __init__(self, rows: int, seed: int, shuffle: bool = True) -> None:
        if rows < 1:
            raise DataError("The training set has no rows.")
        self.rows, self.seed, self.shuffle = rows, seed, shuffle
        self.drawn = 0
        self._cached: tuple[int, np.ndarray] | None = None

    def draw(self, count: int) -> list[int]:
        indices: list[int] = []
        while len(indices) < count:
            epoch, start = divmod(self.drawn, self.rows)
            part = self._order(epoch)[start : start + count - len(indices)].tolist()
            indices += part
            self.drawn += len(part)
        return indices

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "sampler": "uniform", "rows": self.rows, "drawn": self.drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_state(state, "uniform", self.rows)
        self.drawn = state["drawn"]

    def _order(self, epoch: int) -> np.ndarray:
        if self._cached is None or self._cached[0] != epoch:
            rng = np.random.default_rng([self.seed, epoch])
            self._cached = epoch, rng.permutation(self.rows) if self.shuffle else np.arange(self.rows)
        return self._cached[1]
