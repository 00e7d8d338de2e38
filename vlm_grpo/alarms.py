"""Ends a process that hangs, with its threads' stacks and the status 1. The timer is in C, and needs no GIL."""

import faulthandler
import threading
import time
from math import inf

PATIENCE = 60.0  # seconds past a call's limit

_ends: dict[object, float] = {}  # by `time.monotonic`
_lock = threading.RLock()  # a signal handler may set an alarm


def set_alarm(owner: object, seconds: float) -> None:
    """Replace `owner`'s alarm, or lift it with `inf`. A process has one timer, which is set for the earliest."""
    with _lock:
        _ends.pop(owner, None)
        if seconds < inf:
            _ends[owner] = time.monotonic() + seconds + PATIENCE
        if _ends:
            faulthandler.dump_traceback_later(max(min(_ends.values()) - time.monotonic(), 1), exit=True, file=2)
        else:
            faulthandler.cancel_dump_traceback_later()
