"""What a step counts: its seconds, its tokens, and the metrics of its loss."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import torch
from torch import Tensor

from vlm_grpo.distributed.ranks import Ranks


class Meter:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by stage
        self.tokens: Counter[str] = Counter()  # computed in each pass, and "unshared": the policy's, a row at a time

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self.seconds[name] += self.now() - start

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


class Tally:
    """The metrics of one update. They add up on the device, and cross ranks once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._entries: list[tuple[str, str, int]] = []  # each value's name, its kind, and how many it stands for
        self._values: list[Tensor] = []

    def add(self, name: str, values: Tensor | float, kind: str = "mean") -> None:
        """`kind` is "mean", "min" or "max", of all values under this name on all ranks."""
        values = torch.as_tensor(values).detach().float()
        if values.numel():
            self._entries.append((name, kind, values.numel()))
            self._values.append(getattr(values, kind)().to(self.device))

    def totals(self, ranks: Ranks) -> dict[str, float]:
        values = torch.stack(self._values).tolist() if self._values else []
        found = defaultdict(list)
        for (name, kind, count), value in ranks.concat(list(zip(self._entries, values, strict=True))):
            found[name, kind].append((value, count))
        return {
            name: fmean(*zip(*pairs, strict=True)) if kind == "mean" else (min if kind == "min" else max)(pairs)[0]
            for (name, kind), pairs in found.items()
        }
