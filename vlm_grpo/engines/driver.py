"""How the ranks drive their engines: in lockstep or ahead of training, with tools or without."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from vlm_grpo.engines.base import Engine, LocalEngine, Ticket, Work
from vlm_grpo.errors import EngineError
from vlm_grpo.records import Group, Prompt, Sampling

POLL_SECONDS, BACKGROUND_SECONDS = 0.003, 0.02


class Driver:
    """Every rank makes the same calls, with its own prompts or with none. A call that fails closes the engine."""

    def __init__(
        self,
        engine: Engine,
        around: Callable[[], AbstractContextManager] = nullcontext,
        wrap: Callable[[Engine], Engine] | None = None,
    ) -> None:
        """The ranks enter `around()` together, to collect. `wrap` puts an engine, such as one for episodes, around."""
        self.engine, self._around, self._outer = engine, around, wrap(engine) if wrap else engine
        self._is_local = isinstance(engine, LocalEngine)
        self._lock = threading.Lock()  # for any use of the outer engine
        self._groups: dict[Ticket, Group | None] = {}  # None until it has finished
        self._error: Exception | None = None  # from the background, for the next `collect`
        self._closed: threading.Event | None = None  # ends the background's thread

    def publish(self, version: int) -> None:
        """Give the engines the policy's current weights as `version`, unless they hold it."""
        with self._closing_on_error():
            self.engine.publish(version)

    def submit(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> list[Ticket]:
        with self._lock:
            tickets = [self._outer.submit(prompt, sampling, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
            self._groups |= dict.fromkeys(tickets)
        with self._closing_on_error():
            self.engine.start()
        if self._outer is not self.engine and not self._is_local and not self._closed:
            self._closed = threading.Event()  # episodes must go on while this rank trains; plain groups wait as files
            threading.Thread(target=self._keep_polling, args=[self._closed], name="turns", daemon=True).start()
        return tickets

    def collect(self, tickets: Sequence[Ticket]) -> list[Group]:
        """Wait for these groups, while the engines go on with the others too."""
        with self._closing_on_error(), self._around():
            self.engine.wait(partial(self._have_finished, tickets))
        return [group for ticket in tickets if (group := self._groups.pop(ticket))]

    def rest(self) -> None:
        """Training comes next, so an engine that shares the ranks' GPUs may give up its memory."""
        with self._closing_on_error():
            self.engine.rest()

    def work(self) -> list[Work]:
        """Of each engine process that this rank runs. It waits for nobody."""
        return self.engine.work()

    def close(self) -> None:
        """Drop all open groups, and free what the engine holds. Safe on one rank alone. Any call starts it again."""
        with self._lock:
            if self._closed:
                self._closed.set()
            self._groups, self._error, self._closed = {}, None, None
            self._outer.close()

    def _have_finished(self, tickets: Sequence[Ticket], seconds: float) -> bool:
        if not self._groups.keys() >= set(tickets):
            raise EngineError("The engine was closed during a rollout. Call `close` only between rollouts.")
        until = time.monotonic() + seconds
        while True:
            with self._lock:
                if self._error:
                    raise self._error
                self._groups |= self._outer.poll()
            if (done := all(self._groups[ticket] for ticket in tickets)) or time.monotonic() > until:
                return done
            time.sleep(0 if self._is_local and self.engine.jobs else POLL_SECONDS)

    def _keep_polling(self, closed: threading.Event) -> None:
        """It never talks to other ranks."""
        while not closed.wait(BACKGROUND_SECONDS) and not self._error:
            with self._lock:
                try:
                    self._groups |= self._outer.poll()
                except Exception as error:
                    self._error = error

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise
