"""A time limit on a call of a reward function, which stays in the caller's thread.

A reward may need the main thread, its CUDA device or its event loop, so it is interrupted by a signal and not moved.
The signal is not SIGALRM, which rewards that call math-verify use themselves.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import inf

from vlm_grpo.alarms import set_alarm

TICK = 0.25  # seconds


class Overdue(BaseException):
    """Not an Exception, which a reward's own retry loop would catch."""


@dataclass
class _Clock:
    end: float | None = None  # of the running call, by `time.monotonic`
    grace: float = inf  # the seconds that any call has, once the run was asked to stop

    def left(self) -> float:
        return inf if self.end is None else self.end - time.monotonic()


_clock = _Clock()


def cut_short(seconds: float | None) -> None:
    """Give the running call, and each later one, at most `seconds`; None lifts that. A signal handler may call it."""
    _clock.grace = inf if seconds is None else seconds
    if _clock.end is not None:
        _set_end(min(_clock.left(), _clock.grace))


def is_cut_short() -> bool:
    return _clock.grace < inf


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise `Overdue` in the block when its time is up. Outside the main thread, only the alarm applies."""
    with ExitStack() as cleanup:
        if threading.current_thread() is not threading.main_thread():
            cleanup.callback(set_alarm, cleanup, inf)
            set_alarm(cleanup, seconds)
        elif _clock.end is None:  # or else a reward is using a Scorer itself
            signal.signal(signal.SIGVTALRM, _interrupt)  # it stays, since a late signal would otherwise end the process
            done = threading.Event()
            cleanup.callback(done.set)
            cleanup.callback(_clear_end)
            threading.Thread(target=_wake, args=(done,), name="reward deadline", daemon=True).start()
            _set_end(min(seconds, _clock.grace))
        yield


def _set_end(seconds: float) -> None:
    _clock.end = time.monotonic() + seconds
    if seconds < inf:
        # A regular expression never lets `_wake` run, but this timer of CPU time needs no thread.
        signal.setitimer(signal.ITIMER_VIRTUAL, max(seconds, TICK), TICK)
        set_alarm(__name__, max(seconds, 0))  # for a call that never looks at signals


def _clear_end() -> None:
    end, _clock.end = _clock.end, None
    if end != inf:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        set_alarm(__name__, inf)


def _interrupt(*_: object) -> None:
    if _clock.left() <= 0:
        raise Overdue


def _wake(done: threading.Event) -> None:
    """For a call that waits: on a socket, a lock or a sleep."""
    while not done.wait(TICK):
        if _clock.left() <= 0:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
