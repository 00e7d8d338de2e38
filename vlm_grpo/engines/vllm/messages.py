"""What passes between the ranks and an engine's process.

Calls and replies cross a Unix socket. Prompts and completions cross as files in the engine's private folder, one per
group, so that no rank handles another's images and nobody waits for the other side to read.
"""

import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import Structure, c_double, c_int64, sizeof
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from vlm_grpo.engines.base import Work
from vlm_grpo.records import Clip, Sampling

MODEL = "model"
BEAT_SECONDS = 0.2
ADAPTER_ID = 1  # every sync replaces the adapter under this number, so running requests go on with the new one


@dataclass(frozen=True)
class Request:
    """One group, without the tensors that only the trainer needs."""

    origin: str
    ids: list[int]  # what the engine must arrive at
    engine_ids: list[int]
    images: list[Image]
    sampling: Sampling
    seed: int
    clips: list[Clip] = field(default_factory=list)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: str | None = None
    lost: bool = False  # the engine died or stalled, and so could not say what went wrong
    refused: bool = False  # the call itself is wrong: a new engine would refuse it too


class WorkCounter(Structure):
    """What an engine has done, and has in hand. It is a mapped file, so the ranks read it with no call."""

    _fields_ = [
        ("seconds", c_double),
        ("steps", c_int64),
        ("running", c_int64),  # requests
        ("busy_since", c_double),  # 0 while it is idle
        ("last_beat", c_double),
    ]

    @property
    def totals(self) -> Work:
        seconds, busy_since = self.seconds, self.busy_since  # read once, since the engine may be changing them
        return Work(seconds + (time.monotonic() - busy_since if busy_since else 0), self.steps)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.busy_since = time.monotonic()  # one clock for all of a machine's processes
        yield
        self.busy_since, self.seconds = 0.0, self.totals.seconds

    def beat(self) -> None:
        """Say that the engine has made progress."""
        self.last_beat = time.monotonic()


@dataclass(frozen=True)
class Folder:
    """An engine's private folder."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / MODEL

    def work(self) -> WorkCounter:
        path = self.path / "work"
        mapped = np.memmap(path, mode="r+" if path.exists() else "w+", shape=sizeof(WorkCounter))
        return WorkCounter.from_buffer(mapped.data)

    def names(self, kind: str, prefix: str = "") -> list[str]:
        """Sorted, so that a batch does not depend on which rank wrote first."""
        return sorted(path.name.removeprefix(f"{kind}-") for path in self.path.glob(f"{kind}-{prefix}*"))

    def put(self, kind: str, name: str, item: Any) -> None:
        partial = self.path / f".{kind}-{name}"
        partial.write_bytes(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        partial.rename(self.path / f"{kind}-{name}")

    def take(self, kind: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
        for name in self.names(kind, prefix):
            path = self.path / f"{kind}-{name}"
            item = pickle.loads(path.read_bytes())
            path.unlink()
            yield name, item
