"""Running a user's code, sync or async, where it can neither block the other episodes nor the end of the process."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from math import inf
from queue import SimpleQueue

from vlm_grpo.alarms import set_alarm
from vlm_grpo.errors import Stopped
from vlm_grpo.rewards.deadline import is_cut_short
from vlm_grpo.rewards.event_loop import submit

Call = Callable[[], object]

USERS_LOOP = "async rewards"  # as in TRL, tools and rewards may share a client
TICK = 1.0  # seconds; also how long a call may take once the run was asked to stop


class ToolTimeout(Exception):
    """The call passed its deadline. It is not a TimeoutError, which a tool may raise itself."""


class ToolThread:
    """One thread for all of an environment's calls, since a database or a browser is tied to the one that opened it."""

    def __init__(self) -> None:
        self.was_overdue = False
        self._start()

    async def call(self, function: Call, seconds: float) -> object:
        """`seconds` of 0 is no limit. A thread cannot be stopped, so an overdue one is left to finish by itself."""
        finished: Future[object] = Future()
        set_alarm(finished, seconds or inf)  # a call that holds the GIL would keep the timeout from being noticed
        self._calls.put((function, finished))
        running = asyncio.ensure_future(_result(finished))
        try:
            async with asyncio.timeout(seconds or None):
                while not (await asyncio.wait([running], timeout=TICK))[0]:
                    if is_cut_short():
                        raise Stopped("The run was asked to stop, so a tool or an environment was interrupted.")
        except TimeoutError:
            self.was_overdue = True
            self._stop()
            self._start()
            raise ToolTimeout(f"No result within {seconds:g} seconds.") from None
        finally:
            running.cancel()
            _watch(finished, seconds or inf)
        return running.result()

    def _start(self) -> None:
        self._calls: SimpleQueue[tuple[Call, Future[object]] | None] = SimpleQueue()
        self._stop = weakref.finalize(self, self._calls.put, None)
        threading.Thread(target=_serve, args=(self._calls,), name="tool", daemon=True).start()


async def _result(finished: Future[object]) -> object:
    result = await asyncio.wrap_future(finished)
    return await asyncio.wrap_future(submit(result, USERS_LOOP)) if inspect.isawaitable(result) else result


def _watch(finished: Future[object], seconds: float) -> None:
    """A call that was given up may yet take the GIL. Its alarm is put off for as long as other threads can run."""
    is_running = not finished.done()
    set_alarm(finished, seconds if is_running else inf)
    if is_running:
        asyncio.get_running_loop().call_later(TICK, _watch, finished, seconds)


def _serve(calls: SimpleQueue) -> None:
    while call := calls.get():
        _run(*call)
        del call  # an idle thread keeps nothing alive


def _run(function: Call, finished: Future[object]) -> None:
    if not finished.set_running_or_notify_cancel():
        return
    try:
        finished.set_result(function())
    except BaseException as error:
        is_usual = isinstance(error, Exception) and not isinstance(error, StopIteration)  # the others break a loop
        finished.set_exception(error if is_usual else RuntimeError(f"{type(error).__name__}: {error}"))
