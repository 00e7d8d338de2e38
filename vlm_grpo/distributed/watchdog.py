"""Ends this rank, with the cause, when another has failed, died or frozen.

A rank that waits in an NCCL collective cannot notice any of those, so a thread watches through the launcher's store.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import torch.distributed as dist

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import VLMGRPOError
from vlm_grpo.terminal import tell

GRACE = 20.0  # seconds in which this rank may still raise, and clean up, by itself
_runs = count()


@contextmanager
def watchdog(ranks: Ranks, timeout: float) -> Iterator[None]:
    if ranks.size == 1:
        yield
        return
    stop, name = threading.Event(), f"vlm_grpo/{next(_runs)}"
    store = _connect(name, timeout)
    store.add(f"beat/{ranks.rank}", 1)
    watcher = threading.Thread(target=_watch, args=(_connect(name, timeout), ranks, timeout, stop), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        with suppress(RuntimeError):
            kind = "" if isinstance(error, VLMGRPOError) else f"{type(error).__name__}: "
            own = f"Rank {ranks.rank} failed. {kind}{error}"
            first = store.compare_set("failure", "", own).decode()
            if first != own and not getattr(error, "on_every_rank", False):
                error.add_note(f"It began elsewhere: {first}")
        raise
    finally:
        stop.set()
        with suppress(RuntimeError):
            store.set(f"done/{ranks.rank}", "1")
        watcher.join(GRACE)  # a thread that is inside torch when Python shuts down aborts the process


def _connect(name: str, timeout: float) -> dist.Store:
    """A connection of our own: the process group's may be blocked along with the rank."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{name}/{attempt}", dist.TCPStore(address, port, timeout=timedelta(seconds=timeout)))


def _watch(store: dist.Store, ranks: Ranks, timeout: float, stop: threading.Event) -> None:
    cause = _wait_for_trouble(store, ranks, timeout, stop)
    if cause and not stop.wait(min(GRACE, timeout)):
        tell(f"vlm-grpo: error: rank {ranks.rank} stops. {cause}")
        os._exit(1)  # the engine and the graders see their parent go, and clean up after themselves


def _wait_for_trouble(store: dist.Store, ranks: Ranks, timeout: float, stop: threading.Event) -> str | None:
    neighbour = (ranks.rank + 1) % ranks.size  # each watches one other, and all read the verdict
    beats, heard = 0, time.monotonic()
    while not stop.wait(min(1.0, timeout / 4)):
        try:
            store.add(f"beat/{ranks.rank}", 1)
            if store.check(["failure"]):
                return store.get("failure").decode()
            if (latest := store.add(f"beat/{neighbour}", 0)) != beats or store.check([f"done/{neighbour}"]):
                beats, heard = latest, time.monotonic()
            elif time.monotonic() - heard > timeout:
                silence = f"Rank {neighbour} has given no sign of life for rank_timeout={timeout:g} seconds: it was"
                store.compare_set("failure", "", f"{silence} killed or is frozen. Use --resume_from_checkpoint auto.")
        except RuntimeError as error:
            return f"The launcher on the main machine is gone ({str(error).splitlines()[0]})."
    return None
