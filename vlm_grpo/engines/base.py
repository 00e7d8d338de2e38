"""What an engine must do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from vlm_grpo.records import Group, Prompt, Sampling

Ticket = int


class Work(NamedTuple):
    """Of an engine's process, so far."""

    seconds: float  # in which it had something to do
    steps: int  # passes through its model


class Job(NamedTuple):
    prompt: Prompt
    sampling: Sampling
    seed: int


class Engine(ABC):
    """Samples groups for one rank."""

    version = 0

    def __init__(self) -> None:
        self.jobs: dict[Ticket, Job] = {}  # submitted, and not yet handed back
        self._tickets = count()

    def submit(self, prompt: Prompt, sampling: Sampling, seed: int) -> Ticket:
        self.jobs[ticket := next(self._tickets)] = Job(prompt, sampling, int(seed))
        return ticket

    @abstractmethod
    def poll(self) -> dict[Ticket, Group]:
        """The groups finished since the last call, each stamped with the version of the weights that sampled it."""

    def release(self, prompt: Prompt) -> None:  # noqa: B027
        """No more turns will continue this prompt."""

    def work(self) -> list[Work]:
        return []

    def close(self) -> None:
        """Drop all unfinished work."""
        self.jobs = {}

    # ---- Only these may wait for other ranks. `Driver` calls them on all.

    def publish(self, version: int) -> None:
        self.version = version

    def start(self) -> None:  # noqa: B027
        """Every rank has submitted its jobs."""

    def wait(self, have_finished: Callable[[float], bool]) -> None:
        """Until `have_finished`, which polls for at most that many seconds."""
        have_finished(math.inf)

    def rest(self) -> None:  # noqa: B027
        """Training comes next."""


class LocalEngine(Engine):
    """Samples in this process, when it is polled. It runs the policy's own tensors, so no weights are sent."""

    def poll(self) -> dict[Ticket, Group]:
        jobs, self.jobs = self.jobs, {}
        groups: dict[Ticket, Group] = {}
        for sampling in dict.fromkeys(job.sampling for job in jobs.values()):
            alike = {ticket: job for ticket, job in jobs.items() if job.sampling == sampling}
            sampled = self.sample(
                [job.prompt for job in alike.values()], sampling, [job.seed for job in alike.values()]
            )
            groups.update(zip(alike, sampled, strict=True))
        return groups

    @abstractmethod
    def sample(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Group]: ...
