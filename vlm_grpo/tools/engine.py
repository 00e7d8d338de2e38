"""An engine of episodes, around an engine of single turns."""

import asyncio
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from vlm_grpo.engines.base import Engine, Job, LocalEngine, Ticket
from vlm_grpo.records import Group, Prompt, Sampling
from vlm_grpo.rewards.event_loop import submit
from vlm_grpo.tools.episodes import Rules, play_group

GATHERING = 0.25  # seconds that a local engine waits for the groups to be reset, so that they start as one batch


class EpisodeEngine(Engine):
    """The episodes run on a thread of their own and ask for turns. Only the thread that polls touches `inner`."""

    def __init__(self, inner: Engine, rules: Rules) -> None:
        super().__init__()
        self.inner, self.rules, self._is_local = inner, rules, isinstance(inner, LocalEngine)
        self._playing: dict[Ticket, Future[Group]] = {}
        self._starting: dict[Ticket, float] = {}  # groups that have asked for no turn yet, and since when
        self._asked: SimpleQueue[tuple[Ticket, Job, Future[Group]]] = SimpleQueue()
        self._sampling: dict[Ticket, Future[Group]] = {}  # by the inner engine's ticket

    def submit(self, prompt: Prompt, sampling: Sampling, seed: int) -> Ticket:
        ticket = super().submit(prompt, sampling, seed)
        self._starting[ticket] = time.monotonic()
        playing = play_group(self.rules, self.jobs[ticket], partial(self._sample, ticket), self._is_local)
        self._playing[ticket] = submit(playing, "episodes")
        return ticket

    def poll(self) -> dict[Ticket, Group]:
        if not self._is_gathering():
            self._pass_on_turns()
        finished = {ticket: future.result() for ticket, future in self._playing.items() if future.done()}
        for ticket, group in finished.items():
            del self.jobs[ticket], self._playing[ticket]
            self.inner.release(group.prompt)
        return finished

    def close(self) -> None:
        for future in self._playing.values():
            future.cancel()
        self.jobs, self._playing, self._starting, self._sampling = {}, {}, {}, {}
        self.inner.close()

    async def _sample(self, ticket: Ticket, job: Job) -> Group:
        sampled: Future[Group] = Future()
        self._asked.put((ticket, job, sampled))
        self._starting.pop(ticket, None)
        return await asyncio.wrap_future(sampled)

    def _is_gathering(self) -> bool:
        is_idle = self._is_local and not self.inner.jobs
        return is_idle and time.monotonic() - min(self._starting.copy().values(), default=-GATHERING) < GATHERING

    def _pass_on_turns(self) -> None:
        asked = [self._asked.get() for _ in range(self._asked.qsize())]
        for ticket, job, future in sorted(asked, key=lambda each: (each[0], each[1].seed)):
            if ticket in self._playing:
                self._sampling[self.inner.submit(*job)] = future
        for ticket, group in (self.inner.poll() if self.inner.jobs else {}).items():
            with suppress(InvalidStateError):  # another episode of its group has failed
                self._sampling.pop(ticket).set_result(group)
