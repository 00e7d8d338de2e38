"""A run's engines, driven in step by all of its ranks, so that every rank sees every outcome."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import Work
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.buckets import Bucket
from vlm_grpo.engines.vllm.carriers import IpcSender, NcclSender, SharedMemory
from vlm_grpo.engines.vllm.devices import choose_gpus, visible_gpus
from vlm_grpo.engines.vllm.launch import fit_config, llm_arguments
from vlm_grpo.engines.vllm.messages import Folder, Reply
from vlm_grpo.engines.vllm.process import EngineProcess
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.errors import EngineError
from vlm_grpo.families import Family

POLL_SECONDS = 0.5
NCCL, CUDA_IPC, SHARED_MEMORY = "NCCL", "CUDA IPC", "shared memory"


class Fault(Exception):
    """An engine's bad reply, raised on every rank."""

    def __init__(self, reply: Reply, name: str, log: Path) -> None:
        super().__init__(f"{name} {reply.error}. Its log is {log}.")
        self.reply = reply


class Fleet:
    """Engines serve a machine's ranks, or if colocated the ranks whose GPUs they share. The first is their owner.

    Every rank calls every method but `close` and `work`.
    """

    def __init__(self, settings: VLLMSettings, ranks: Ranks) -> None:
        self.settings, self.ranks = settings, ranks
        place = ranks.local_rank % settings.tensor_parallel_size if settings.colocated else ranks.local_rank
        self.owner, self.is_owner = ranks.rank - place, place == 0
        self._several = len(set(ranks.gather(self.owner))) > 1
        self.folders: list[Folder] = []  # of the engines that serve this rank, once they are up
        self._processes: list[EngineProcess] = []
        self._carrier: SharedMemory | NcclSender | IpcSender | None = None
        self._announced = False
        self.is_up = False  # the engines have finished starting
        self.blueprint: Blueprint | None = None  # of the engines that have been launched

    def launch(self, family: Family, blueprint: Blueprint) -> None:
        """Start the engines with dummy weights, and do not wait for them."""
        self.close()
        with self.together():
            size = self.settings.tensor_parallel_size
            for place in range(self.settings.data_parallel_size if self.is_owner else 0):
                gpus = self._gpus()[place * size : (place + 1) * size]
                self._processes.append(process := EngineProcess(self.settings, gpus, self._log(self.owner, place)))
                self._announce(gpus, place)
                process.folder.model.mkdir()
                family.save_for_engine(process.folder.model)
                fit_config(process.folder.model, blueprint, self.settings)
                process.send("start", llm_arguments(self.settings, blueprint, on_gpu=bool(gpus)))
        self._announced = True
        self.blueprint = blueprint

    def best_route(self, device: torch.device) -> str:
        """NCCL joins distinct GPUs only, and CUDA IPC shares one."""
        if not all(self.ranks.gather(device.type == "cuda" and bool(self._gpus()))):
            return SHARED_MEMORY
        return CUDA_IPC if self.settings.colocated else NCCL

    def connect(self, device: torch.device, route: str) -> None:
        """Wait for the launched engines, and open the way by which weights on `device` will travel."""
        self.wait()
        self.is_up = True
        with self.together():
            if (engines := len(self._processes)) and route == NCCL:
                self._carrier = NcclSender(engines * self.settings.tensor_parallel_size, device)
                for place, process in enumerate(self._processes):
                    process.send("on_workers", "join_nccl", self._carrier.port, place, engines)
            elif engines:
                self._carrier = IpcSender(device) if route == CUDA_IPC else SharedMemory()
        self.wait()
        self.folders = self.ranks.gather([process.folder for process in self._processes])[self.owner]

    def send_bucket(self, bucket: Bucket, flat: Tensor) -> None:
        """For owners alone; every rank then waits."""
        assert self._carrier is not None
        try:
            address = self._carrier.send(flat)
        except RuntimeError as error:
            self._processes[0].fail(f"could not be sent its weights: {str(error).splitlines()[0].rstrip('.')}")
        else:
            self.send("on_workers", "load_bucket", bucket, address)

    def send(self, method: str, *arguments: Any) -> None:
        for process in self._processes:
            process.send(method, *arguments)

    def wait(self) -> Any:
        """The answer of this rank's first engine, once all have answered. Short rounds keep the ranks' timeout out."""
        while True:
            everyone = self.ranks.gather([process.poll(POLL_SECONDS) for process in self._processes])
            for rank, replies in enumerate(everyone):
                for place, reply in enumerate(replies):
                    if reply and reply.error is not None:
                        raise Fault(reply, self._name(rank, place), self._log(rank, place))
            if all(map(all, everyone)) and (reply := everyone[self.owner][0]):
                return reply.value

    def work(self) -> list[Work]:
        """Of the engines that this rank owns, since they started."""
        return [process.work.totals for process in self._processes]

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.wait()

    @contextmanager
    def together(self) -> Iterator[None]:
        with self.ranks.together():
            try:
                yield
            except OSError as error:
                raise EngineError(
                    f"Rank {self.ranks.rank} cannot use the vLLM engine's files: {error}. Check that TMPDIR and "
                    f"{self.settings.log_dir} can be written and have free space."
                ) from error

    def close(self) -> None:
        processes, carrier = self._processes, self._carrier
        self.blueprint = self._carrier = None
        self.folders, self._processes, self.is_up = [], [], False
        for process in processes:
            process.close()
        if carrier:
            carrier.close()

    def _gpus(self) -> list[str]:
        return choose_gpus(self.settings, self.ranks.local_size, visible_gpus(), self.ranks.local_rank)

    def _name(self, owner: int, place: int) -> str:
        name = f"vLLM engine {place}" if self.settings.data_parallel_size > 1 else "The vLLM engine"
        return f"{name} of rank {owner}" if self._several else name

    def _log(self, owner: int, place: int) -> Path:
        parts = ["vllm", *[f"rank{owner}"] * bool(owner), *[f"engine{place}"] * bool(place)]
        return Path(self.settings.log_dir) / f"{'-'.join(parts)}.log"

    def _announce(self, gpus: list[str], place: int) -> None:
        if not self._announced:
            where, log = f"GPU {','.join(gpus)}" if gpus else "the CPU", self._log(self.owner, place)
            print(
                f"{self._name(self.owner, place)} is starting on {where}. Its log is {log}", file=sys.stderr, flush=True
            )
