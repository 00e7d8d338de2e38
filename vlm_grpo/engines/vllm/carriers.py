"""How a bucket's bytes reach an engine's workers: over NCCL, by CUDA IPC, or through shared memory.

A sender's `send` returns the address at which the workers find the bytes.
"""

import inspect
import mmap
import os
import socket
import traceback
from collections.abc import Callable
from functools import lru_cache
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

LOOPBACK = "127.0.0.1"


class SharedMemory:
    """One bucket's worth of memory. It has no name in /dev/shm, so it goes with its process however that ends."""

    def __init__(self) -> None:
        self._file = open(os.memfd_create("vlm-grpo-weights"), "r+b", buffering=0)  # noqa: SIM115
        self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def send(self, flat: Tensor) -> str:
        if len(flat) > len(self._bytes):
            self._file.truncate(len(flat))
            self._bytes = torch.frombuffer(mmap.mmap(self._file.fileno(), len(flat)), dtype=torch.uint8)
        self._bytes[: len(flat)].copy_(flat)
        return self._path

    def close(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._file.close()


def read_shared(path: str, size: int, device: torch.device) -> Tensor:
    """A copy, since vLLM keeps a layer's first tensors until its last ones come, perhaps in the next bucket."""
    return _mapped(path, os.stat(path).st_size)[:size].to(device, copy=True)


@lru_cache(maxsize=1)  # mapping it again for each bucket would fault in every page again
def _mapped(path: str, size: int) -> Tensor:
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)


class IpcSender:
    """Lends each bucket to an engine on the same GPU. PyTorch keeps the memory until the engine lets go of it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def send(self, flat: Tensor) -> dict[str, Any]:
        rebuild, arguments = reduce_tensor(flat.to(self._device))
        if rebuild is not rebuild_cuda_tensor:
            raise RuntimeError(f"the weights are on {self._device}, not on a GPU")
        return dict(inspect.signature(rebuild).bind(*arguments).arguments)

    def close(self) -> None:
        """Nothing is held."""


def read_ipc(handle: dict[str, Any], device: torch.device) -> Tensor:
    """A copy of a lent bucket. Each handle must be opened exactly once, or the lender can never free it."""
    lent = rebuild_cuda_tensor(**handle | {"storage_device": device.index})  # the two number their GPUs differently
    flat = lent.clone()
    torch.accelerator.synchronize()
    return flat


class NcclSender:
    """Rank 0 of vLLM's weight-transfer group.

    NCCL's calls wait for the other side with no deadline, so they run on a thread and a stream of their own, while the
    trainer waits, under its deadline, for the engine's reply.
    """

    def __init__(self, workers: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._group: Any = None
        self._thread = ThreadPool(1)  # a daemon, unlike an executor's, so a stuck call cannot hold up the exit

        def join() -> None:
            self._group = stateless_init_process_group(LOOPBACK, self.port, 0, workers + 1, device)

        self._queue(join)

    def send(self, flat: Tensor) -> None:
        """`flat` is complete by now: reading its checksum waited for the device."""
        flat = flat.to(self._device)

        def broadcast() -> None:
            with torch.cuda.device(self._device):
                self._group.broadcast(flat, src=0, stream=self._stream)
                self._stream.synchronize()

        self._queue(broadcast)

    def close(self) -> None:
        self._thread.terminate()
        if self._group is not None:
            self._group.destroy()  # aborts a broadcast that a dead engine will never answer

    def _queue(self, work: Callable[[], None]) -> None:
        """If it fails, the engine gets nothing, and its deadline reports that."""
        self._thread.apply_async(work, error_callback=traceback.print_exception)


class NcclReceiver:
    """A vLLM worker's place in that group."""

    def __init__(self, port: int, parallel_config: Any, place: int, engines: int) -> None:
        """The worker's engine is number `place` of those in the group."""
        from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo, worker_init_process_group

        workers = parallel_config.world_size
        info = NCCLWeightTransferInitInfo(
            master_address=LOOPBACK, master_port=port, rank_offset=1 + place * workers, world_size=1 + engines * workers
        )
        self._group = worker_init_process_group(info, parallel_config)

    def receive(self, size: int, device: torch.device) -> Tensor:
        flat = torch.empty(size, dtype=torch.uint8, device=device)
        self._group.broadcast(flat, src=0, stream=torch.cuda.current_stream())
        return flat
