"""The engine's process: builds `vllm.LLM`, then answers the trainer's calls, and may sample between them."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vlm_grpo.engines.vllm.messages import BEAT_SECONDS, Folder, Reply
from vlm_grpo.errors import EngineError
from vlm_grpo.imports import heavy_imports

IDLE_SECONDS = 0.003  # between an idle engine's looks into its folder


class Server:
    """Each public method is a call that the trainer can make."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self._work = folder, folder.work()
        self.version: int | None = None  # None while it holds dummy weights, dropped ones, or half of a sync
        self.asleep: set[str] = set()
        self.flowing = False  # it samples between calls
        self._syncs = 0

    def start(self, arguments: dict[str, Any]) -> None:
        with self._beating():
            with heavy_imports():
                from vllm import LLM

                from vlm_grpo.engines.vllm.generation import Generation

                if not os.environ["CUDA_VISIBLE_DEVICES"]:
                    _inspect_here(self.folder.model)
            os.chdir(self.folder.path)
            self.llm = LLM(**arguments)
        self.engine = self.llm.llm_engine
        self.generation = Generation(self.engine, self.folder)
        self.on_workers("finish_start")
        print(f"Started with pid={os.getpid()}. Compile cache key: {self.engine.vllm_config.compute_hash()}")

    def on_workers(self, method: str, *arguments: Any) -> Any:
        """A method of `WeightReceiver`. Returns the first worker's answer."""
        return self.llm.collective_rpc(method, args=arguments)[0]

    def begin_sync(self) -> None:
        if self.flowing:
            self.flowing = False
            self.generation.drain()
        self._wake("weights")
        whole, self.version = self.version is None, None
        self.on_workers("begin_sync", whole)

    def finish_sync(self, version: int, checksum: int) -> dict[str, str]:
        layers = self.on_workers("finish_sync", checksum)
        self.version, self._syncs = version, self._syncs + 1
        self.engine.set_weight_version(str(version))  # vLLM stamps each token with it
        print(f"Holding weights of version {version}, checksum {checksum:08x}")
        return layers

    def generate(self) -> None:
        """Sample for every request in the folder, and leave each group there as it finishes."""
        self._prepare()
        self.generation.forget()  # old weights may have filled the caches, and what ran before would change rounding
        self.generation.run()

    def flow(self, recompute: bool) -> None:
        """From now until the next sync or sleep, sample for requests as they arrive."""
        self._prepare()
        self.generation.resume(f"sync-{self._syncs}", recompute)
        self.flowing = True

    def check_progress(self, timeout: float) -> None:
        """An engine can answer calls and still draw no tokens."""
        if self.flowing and time.monotonic() - self._work.last_beat > timeout:
            raise TimeoutError(f"no progress for {timeout:g} s (vllm_timeout={timeout:g})")

    def sleep(self, keep_weights: bool) -> None:
        self.flowing = False
        self.llm.sleep(level=1 if keep_weights else 2)
        self.version, self.asleep = self.version if keep_weights else None, {"weights", "kv_cache"}

    def _prepare(self) -> None:
        if self.version is None:
            raise EngineError("was asked for a rollout while it holds no weights")
        self._wake("weights")
        self._wake("kv_cache")

    def _wake(self, part: str) -> None:
        if part in self.asleep:
            self.llm.wake_up(tags=[part])
            self.asleep.remove(part)
            if part == "weights":
                self.on_workers("clear_scratch")

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """For work that reports no progress of its own: shows at least that the process is not frozen."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(BEAT_SECONDS):
                self._work.beat()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _inspect_here(model: Path) -> None:
    """vLLM inspects a model's class in another process, to keep CUDA out of this one. That repeats every import."""
    from vllm import ModelRegistry

    for name in json.loads((model / "config.json").read_text())["architectures"]:
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def serve(connection: Connection, server: Server) -> None:
    trouble: Reply | None = None  # from the work between two calls; it answers every later one
    while True:
        try:
            while server.flowing and not trouble and not connection.poll(0 if server.generation.open else IDLE_SECONDS):
                trouble = reply if (reply := _attempt(server.generation.advance)).error else None
            method, arguments = connection.recv()
        except (EOFError, ConnectionError):
            return
        connection.send(trouble or _attempt(getattr(server, method), *arguments))


def _attempt(work: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return Reply(work(*arguments))
    except EngineError as error:
        return Reply(error=str(error), refused=True)
    except Exception as error:
        traceback.print_exc()
        return Reply(error=f"failed with {type(error).__name__}: {str(error).rstrip('.')}")


if __name__ == "__main__":
    # A scheduler's SIGTERM reaches the whole job, and the trainer may need the open rollout for its last checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])), Server(Folder(Path(sys.argv[2]))))
