"""The rows of the coming rollouts, decoded and preprocessed in loader threads while the ranks train."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families import Family
from vlm_grpo.records import Group, Prompt, Rows
from vlm_grpo.sampling.sampler import PromptSampler


@dataclass
class PendingRow:
    """One of this rank's rows, on its way to an update."""

    index: int
    seed: int
    prompt: Future[Prompt]
    ticket: int | None = None  # while the engine has it
    version: int = 0  # the weights that the engine held when it got it
    group: Group | None = None  # once it is sampled


class PromptFeed:
    def __init__(
        self, rows: Rows, sampler: PromptSampler, family: Family, ranks: Ranks, seed: int, workers: int
    ) -> None:
        self.rows, self.sampler, self.family, self.ranks, self.seed = rows, sampler, family, ranks, seed
        self._draws = 0
        self._pool = ThreadPoolExecutor(max(1, workers), thread_name_prefix="loader")

    def draw(self, count: int) -> list[PendingRow]:
        """Choose `count` rows for all ranks, and start preparing this rank's."""
        indices = self.sampler.draw(count)
        seeds = (np.random.SeedSequence([self.seed, self._draws, 1]).generate_state(count) >> 1).tolist()
        self._draws += 1
        own = slice(self.ranks.rank, None, self.ranks.size)
        return list(map(self.prepare, indices[own], seeds[own]))

    def prepare(self, index: int, seed: int) -> PendingRow:
        return PendingRow(index, seed, self._pool.submit(self.encode, index))

    def encode(self, index: int) -> Prompt:
        return self.family.encode(self.rows[index])

    def position(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state_dict(), "draws": self._draws}

    def go_to(self, position: dict[str, Any], kept: Sequence[int] | None = None) -> None:
        """`kept` is as for `PromptSampler.load_state_dict`."""
        self.sampler.load_state_dict(position["sampler"], kept)
        self._draws = position["draws"]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
