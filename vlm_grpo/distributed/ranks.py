"""Python objects and errors, shared between the ranks of a run."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from vlm_grpo.errors import TrainingError, VLMGRPOError

Item = TypeVar("Item")


class Ranks:
    """This process's place in the run. Every rank builds it, and calls its methods, in the same order.

    It talks over a Gloo group of its own, so objects never pass through a GPU and a dead peer is an error at once.
    """

    def __init__(self, timeout: float = 1800) -> None:
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0)) if distributed else 0
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if distributed else 1
        self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if self.size > 1 else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, in rank order, on every rank."""
        if self.group is None:
            return [item]
        items: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(items, item, group=self.group)
        except RuntimeError as error:
            raise TrainingError(
                f"Rank {self.rank} lost contact with another rank, which has died or stalled ({error}). Look for that "
                "rank's message, or for an out-of-memory kill, then go on with --resume_from_checkpoint auto."
            ) from error
        return items

    def concat(self, items: list[Item]) -> list[Item]:
        """Every rank's list, joined in rank order."""
        return [item for part in self.gather(items) for item in part]

    def send(self, item: Any, rank: int) -> None:
        """To one rank, which calls `receive`."""
        dist.send_object_list([item], rank, group=self.group)

    def receive(self, rank: int) -> Any:
        items = [None]
        dist.recv_object_list(items, rank, group=self.group)
        return items[0]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all. The block itself must not wait for other ranks."""
        failure: Exception | None = None
        report: VLMGRPOError | None = None  # the failure in a form that can be sent
        try:
            yield
        except VLMGRPOError as error:
            failure, report = error, type(error)(str(error))
        except Exception as error:
            failure, report = error, TrainingError(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
        if reports := [each for each in self.gather(report) if each is not None]:
            raised = failure or reports[0]
            raised.on_every_rank = True  # type: ignore[attr-defined]  # as `VLMGRPOError.everywhere` marks ours
            raise raised

    def leave_at_exit(self) -> None:
        """For a run that has ended well: after a failure, closing the process groups could wait for a dead peer."""
        if self.group is not None:
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
