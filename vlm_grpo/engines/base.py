"""What an engine must do, and how the ranks drive theirs in step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import NamedTuple

from vlm_grpo.records import Group, Prompt, Sampling

Ticket = int
POLL_SECONDS = 0.003


class Work(NamedTuple):
    """Of an engine's process, so far."""

    seconds: float  # in which it had something to do
    steps: int  # passes through its model


class Job(NamedTuple):
    prompt: Prompt
    sampling: Sampling
    seed: int


class Engine(ABC):
    """Samples groups for one rank, and never waits for another."""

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

    def close(self) -> None:  # noqa: B027
        """Drop all unfinished work."""


class LocalEngine(Engine):
    """Samples in this process, when it is polled. It runs the policy's own tensors, so no weights are sent."""

    version = 0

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


class Lockstep(ABC):
    """All ranks' engines, one batch at a time. Every rank makes the same calls, with its own prompts or with none."""

    @abstractmethod
    def publish(self, version: int) -> None:
        """Give the engines the policy's current weights as `version`, unless they hold it. Not during a batch."""

    @abstractmethod
    def start(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> None: ...

    @abstractmethod
    def finish(self) -> list[Group]:
        """Wait for the batch. One group per prompt, in order."""

    def rest(self) -> None:  # noqa: B027
        """Training comes next, so an engine that shares the ranks' GPUs may give up its memory."""

    def work(self) -> list[Work]:
        """Of each engine process that this rank runs. It waits for nobody."""
        return []

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds. Safe to call twice, or on one rank alone. `publish` starts it again."""

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Ticket]:
        self.start(prompts, sampling, seeds)
        return list(range(len(prompts)))

    def collect(self, tickets: Sequence[Ticket]) -> list[Group]:
        return self.finish()

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Group]:
        self.start(prompts, sampling, seeds)
        return self.finish()


class Flow(Lockstep):
    """Engines that hold several batches at once, and take new weights at any time."""

    @abstractmethod
    def submit(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Ticket]: ...

    @abstractmethod
    def collect(self, tickets: Sequence[Ticket]) -> list[Group]:
        """Wait for these groups, while the engines go on with the others too."""


class LocalLockstep(Lockstep):
    def __init__(
        self,
        engine: LocalEngine,
        around: Callable[[], AbstractContextManager] = nullcontext,
        wrap: Callable[[Engine], Engine] | None = None,
    ) -> None:
        """The ranks enter `around()` together, to sample. `wrap` puts an engine, such as one for episodes, around."""
        self.engine, self.around, self._wrap = engine, around, wrap
        self._outer: Engine | None = None

    def publish(self, version: int) -> None:
        self.engine.version = version

    def start(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> None:
        self._outer = outer = self._outer or (self._wrap(self.engine) if self._wrap else self.engine)
        self._tickets = [outer.submit(prompt, sampling, seed) for prompt, seed in zip(prompts, seeds, strict=True)]

    def finish(self) -> list[Group]:
        assert self._outer is not None
        with self.around():
            groups = self._outer.poll()
            while not groups.keys() >= set(self._tickets):
                time.sleep(0 if self.engine.jobs else POLL_SECONDS)  # with no job, every episode waits for a tool
                groups |= self._outer.poll()
        return [groups[ticket] for ticket in self._tickets]

    def close(self) -> None:
        if self._outer:
            self._outer.close()
        self._outer = None
