"""The rows of the coming rollouts, decoded and preprocessed in loader threads while the ranks train."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from vlm_grpo.data import Examples
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.families import Family
from vlm_grpo.records import Group, Prompt
from vlm_grpo.sampling import PromptSampler
from vlm_grpo.sampling.stream import Stream


@dataclass
class Draw:
    """This rank's share of one request to the engine."""

    indices: list[int]
    seeds: list[int]
    prompts: list[Future[Prompt]]
    submitted: bool = False  # the engine is working on it
    groups: list[Group] | None = None
    version: int = 0  # the weights that it was submitted to


class PromptFeed:
    def __init__(
        self, examples: Examples | Stream, sampler: PromptSampler, family: Family, ranks: Ranks, seed: int, workers: int
    ) -> None:
        self.examples, self.sampler, self.family, self.ranks, self.seed = examples, sampler, family, ranks, seed
        self.draws = 0
        self._pool = ThreadPoolExecutor(max(1, workers), thread_name_prefix="loader")

    def draw(self, count: int) -> Draw:
        """Choose `count` rows for all ranks, and start preparing this rank's."""
        indices = self.sampler.draw(count)
        seeds = (np.random.SeedSequence([self.seed, self.draws, 1]).generate_state(count) >> 1).tolist()
        self.draws += 1
        own = slice(self.ranks.rank, None, self.ranks.size)
        return self.prepare(indices[own], seeds[own])

    def prepare(self, indices: Sequence[int], seeds: Sequence[int]) -> Draw:
        return Draw(list(indices), list(seeds), [self._pool.submit(self.encode, index) for index in indices])

    def encode(self, index: int) -> Prompt:
        return self.family.encode(self.examples[index])

    def prompts(self, draw: Draw) -> list[Prompt]:
        """Wait for them. A bad row on one rank is raised on all."""
        with self.ranks.together():
            prompts = [prompt.result() for prompt in draw.prompts]
        return prompts

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
