"""The order of the rows in `sft`, which a resume must find again."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.utils.data import Sampler

from vlm_grpo.sampling.uniform import without


@dataclass
class Shuffled(Sampler[int]):
    """The order that accelerate gives the Trainer, in which rows keep their places when others are dropped."""

    rows: int
    dropped: list[int]
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        return iter(
            without(torch.randperm(self.rows + len(self.dropped), generator=generator).numpy(), self.dropped).tolist()
        )
