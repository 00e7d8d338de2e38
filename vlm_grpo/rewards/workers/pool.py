"""Killable worker processes, with a deadline for each task.

Workers are plain subprocesses. `multiprocessing` would either fork a process that holds CUDA or run the user's script
again, and `signal.alarm` works in the main thread only and cannot stop C code.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum
from itertools import chain
from pathlib import Path

from vlm_grpo.errors import ConfigError, RewardError
from vlm_grpo.rewards.graders.table import GRADERS, Task

START_DEADLINE = 300.0  # seconds; imports can be slow on a network file system
CHUNK = 32  # tasks in one message


class Failure(Enum):
    TIMEOUT = "timeouts"
    CRASH = "crashes"


Result = float | Failure


class Worker:
    def __init__(self) -> None:
        self.channel, theirs = socket.socketpair()
        self.replies = self.channel.makefile("rb")
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
        paths = [str(Path(__file__).parents[3]), *filter(None, sys.path)]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vlm_grpo.rewards.workers.worker", str(theirs.fileno()), str(os.getpid())],
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.errors,
                start_new_session=True,  # Ctrl-C is for the trainer
            )

    def begin(self, tasks: list[Task], deadline: float) -> None:
        imports = sorted({name for task in tasks for name in GRADERS[task.grader].imports})
        request = {"tasks": tasks, "imports": imports, "deadline": deadline}
        self.channel.settimeout(START_DEADLINE)
        self.channel.sendall(json.dumps(request).encode() + b"\n")
        self.reply()
        self.channel.settimeout(deadline)

    def reply(self) -> Result:
        if not (line := self.replies.readline()):
            raise ConnectionError("the worker has exited")
        return Failure.CRASH if (value := json.loads(line)) is None else value

    def stop(self) -> str:
        """Kill it, and return the last line of its standard error."""
        self.process.kill()
        self.process.wait()
        self.errors.seek(0)
        last_words = self.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        for handle in (self.replies, self.channel, self.errors):
            handle.close()
        return last_words


class Pool:
    """Any thread may call `run`. Workers start when there is work for them, and end with this process."""

    def __init__(self, size: int, deadline: float) -> None:
        self.size, self.deadline = size, deadline
        self.idle: list[Worker] = []
        self._taking = threading.Lock()
        self._lanes = ThreadPoolExecutor(size, "grading")  # each drives one worker at a time

    def run(self, tasks: Sequence[Task]) -> list[Result]:
        unique = list(dict.fromkeys(tasks))
        chunks = [unique[at : at + CHUNK] for at in range(0, len(unique), CHUNK)]
        results = dict(zip(unique, chain.from_iterable(self._lanes.map(self._answer, chunks)), strict=True))
        return [results[task] for task in tasks]

    def _answer(self, tasks: list[Task]) -> list[Result]:
        """A task that costs a worker its life fails, and a new worker takes the rest."""
        results: list[Result] = []
        while left := tasks[len(results) :]:
            worker = self._begin(left)
            try:
                for _ in left:
                    results.append(worker.reply())
                self.idle.append(worker)
            except OSError as error:
                results.append(Failure.TIMEOUT if isinstance(error, TimeoutError) else Failure.CRASH)
                worker.stop()
        return results

    def _begin(self, tasks: list[Task]) -> Worker:
        """A worker that died while idle costs no reward: the next one takes its tasks."""
        for _ in range(self.size + 2):
            with self._taking:
                worker = self.idle.pop() if self.idle else Worker()
            try:
                worker.begin(tasks, self.deadline)
                return worker
            except OSError as error:
                cause = worker.stop() or str(error)
        raise RewardError(
            f"A grading process cannot start: {cause}. Check that `import math_verify, rapidfuzz, scipy` works here."
        )


_pools: dict[tuple[int, float], Pool] = {}


def shared_pool() -> Pool:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = min(4, max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    key = (int(_setting("VLM_GRPO_REWARD_WORKERS", share, 1)), _setting("VLM_GRPO_REWARD_TIMEOUT", 5.0, 0.001))
    return _pools.get(key) or _pools.setdefault(key, Pool(*key))


def _setting(name: str, default: float, least: float) -> float:
    with suppress(ValueError):
        if least <= (value := float(os.environ.get(name) or default)) <= 1e6:
            return value
    raise ConfigError(f"{name} is {os.environ[name]!r}. Set it to a number, {least} or more, or unset it.")


os.register_at_fork(after_in_child=_pools.clear)  # a child must not talk on its parent's sockets
