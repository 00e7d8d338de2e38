"""An iterable data set, as rows that can be asked for by number."""

import threading
from collections.abc import Iterator
from itertools import count
from typing import Any

from datasets import IterableDataset

from vlm_grpo.data import PromptStyle, read_example
from vlm_grpo.errors import DataError
from vlm_grpo.records import Example
from vlm_grpo.sampling.uniform import UniformSampler


class Stream:
    """An `IterableDataset`, read over and over. Row i is the i-th that it yields, so a resume can find it again."""

    def __init__(self, dataset: IterableDataset, style: PromptStyle, window: int) -> None:
        self.dataset, self.style, self.window = dataset, style, window
        self._lock = threading.Lock()
        self._recent: dict[int, dict[str, Any]] = {}
        self._rows = enumerate(self._for_ever())

    def __getitem__(self, index: int) -> Example:
        with self._lock:
            if index < min(self._recent, default=0):
                self._recent, self._rows = {}, enumerate(self._for_ever())
            while index not in self._recent:
                number, self._recent[number] = next(self._rows)
                self._recent.pop(number - self.window, None)
            row = self._recent[index]
        return read_example(row, index, self.style)

    def _for_ever(self) -> Iterator[dict[str, Any]]:
        for epoch in count():
            self.dataset.set_epoch(epoch)
            row = None
            for row in self.dataset:
                yield row
            if row is None:
                raise DataError("The training set has no rows.")


class InOrder(UniformSampler):
    """0, 1, 2 and so on, for a stream."""

    def __init__(self) -> None:
        super().__init__(rows=1, seed=0)

    def draw(self, count: int) -> list[int]:
        self.drawn += count
        return list(range(self.drawn - count, self.drawn))
