"""The trainer's handle on one engine process: start it, call it under a deadline, and leave nothing behind."""

import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vlm_grpo.engines.vllm.keeper import clear_up
from vlm_grpo.engines.vllm.launch import engine_environment
from vlm_grpo.engines.vllm.messages import Folder, Reply
from vlm_grpo.engines.vllm.settings import VLLMSettings

START_SILENCE = 60.0  # loading a library can hold the engine's interpreter for many seconds
START_SECONDS = 1800.0  # compiling and capturing CUDA graphs for a large model takes minutes


class EngineProcess:
    """One call is open at a time: `send`, then `poll` until there is a reply. Faults come back as replies."""

    def __init__(self, settings: VLLMSettings, gpus: list[str], log: Path) -> None:
        self._timeout = settings.timeout
        self._reply: Reply | None = None
        log.parent.mkdir(parents=True, exist_ok=True)
        ours, theirs = socket.socketpair()
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # an engine can freeze halfway through a message
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(settings.timeout) + 1, 0))
        self._connection = Connection(ours.detach())
        with theirs, open(log, "ab") as output:
            self.folder = Folder(Path(tempfile.mkdtemp(prefix="vlm-grpo-")))
            self.work = self.folder.work()
            children: list[subprocess.Popen] = []
            self._finalizer = weakref.finalize(self, _stop, os.getpid(), children, self._connection, self.folder)
            options: dict[str, Any] = {
                "env": engine_environment(gpus, self.folder.path),
                "stdin": subprocess.DEVNULL,
                "stdout": output,
                "stderr": output,
                "start_new_session": True,  # out of reach of Ctrl-C, and a name for all that the engine starts
            }
            command = _command("server", theirs.fileno(), self.folder.path)
            self._engine = subprocess.Popen(command, pass_fds=[theirs.fileno()], **options)
            children.append(self._engine)
            command = _command("keeper", os.getpid(), self._engine.pid, self.folder.path)
            children.append(subprocess.Popen(command, **options))

    def send(self, method: str, *arguments: Any) -> None:
        self._method, self._reply = method, None
        self._sent = self._heard = time.monotonic()
        self._beat = self.work.last_beat
        try:
            self._connection.send((method, arguments))
        except OSError:
            self._reply = self._broken()

    def fail(self, error: str) -> None:
        """Answer in the engine's place, for a call that could not be made."""
        self._reply = Reply(error=error)

    def poll(self, seconds: float) -> Reply | None:
        """The reply to the open call, or None if the engine is still at work after `seconds`."""
        if self._reply is None:
            try:
                self._reply = self._connection.recv() if self._connection.poll(seconds) else self._overdue()
            except (OSError, EOFError):
                self._reply = self._broken()
        return self._reply

    def close(self) -> None:
        self._finalizer()

    def _overdue(self) -> Reply | None:
        if self._engine.poll() is not None:
            return None if self._connection.poll() else self._broken()
        now, beat = time.monotonic(), self.work.last_beat
        if beat != self._beat:
            self._beat, self._heard = beat, now
        starting = self._method == "start"
        limit = max(self._timeout, START_SILENCE) if starting else self._timeout
        if now - self._heard > limit:
            return Reply(error=f"made no progress for {limit:g} s (vllm_timeout={self._timeout:g})", lost=True)
        if starting and now - self._sent > (allowance := max(START_SECONDS, self._timeout)):
            return Reply(error=f"did not start in {allowance:g} s (a vllm_timeout above that allows longer)")
        return None

    def _broken(self) -> Reply:
        with suppress(subprocess.TimeoutExpired):
            self._engine.wait(2)
        code = self._engine.returncode
        if code is None:
            return Reply(error="stopped answering", lost=True)
        if code >= 0:
            return Reply(error=f"exited with status {code}", lost=True)
        hint = ", which is often the system running out of memory" if code == -signal.SIGKILL else ""
        return Reply(error=f"was killed by {signal.Signals(-code).name}{hint}", lost=True)


def _command(module: str, *arguments: object) -> list[str]:
    # -P: a file in the user's working folder must not shadow one of vLLM's imports.
    return [sys.executable, "-P", "-m", f"vlm_grpo.engines.vllm.{module}", *map(str, arguments)]


def _stop(owner: int, children: list[subprocess.Popen], connection: Connection, folder: Folder) -> None:
    if os.getpid() != owner:  # a forked worker has a copy of the handle, and does not own the engine
        return
    connection.close()
    clear_up(children[0].pid if children else -1, str(folder.path))
    for child in children:
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(10)
