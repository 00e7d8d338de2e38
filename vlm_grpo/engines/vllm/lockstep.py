"""vLLM engines in step: samples a batch at a time, and restarts them if one fails."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import nn

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import Job, Lockstep, Ticket, Work
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.engine import VLLMEngine
from vlm_grpo.engines.vllm.fleet import SHARED_MEMORY, Fault, Fleet
from vlm_grpo.engines.vllm.settings import VLLMSettings
from vlm_grpo.engines.vllm.sync import WeightSync
from vlm_grpo.errors import EngineError
from vlm_grpo.families import Family
from vlm_grpo.records import Group, Prompt, Sampling

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class VLLMLockstep(Lockstep):
    def __init__(
        self,
        settings: VLLMSettings,
        family: Family,
        model: nn.Module,
        ranks: Ranks,
        version: Callable[[], int] = int,
        fleet: Fleet | None = None,
    ) -> None:
        """`version()` names the weights that `model` holds right now, which a restarted engine gets.

        A `fleet` that was launched before the model was loaded is used if it turns out to match the model.
        """
        with ranks.together():
            Blueprint.of(model, family, settings)  # refuses a model that cannot be synced
        self.settings, self.ranks, self._version = settings, ranks, version
        self.fleet = fleet or Fleet(settings, ranks)
        self.weights = WeightSync(self.fleet, family, model)
        self._batch: list[Job] | None = None
        self._running: tuple[VLLMEngine, list[Ticket]] | None = None
        self._restarts = 0
        self._has_worked = False

    def publish(self, version: int) -> None:
        if self._batch is not None:
            raise EngineError("The engine's weights cannot change during a rollout: finish it first.")
        self._retrying(lambda: self._publish(version))

    def start(self, prompts: Sequence[Prompt], sampling: Sampling, seeds: Sequence[int]) -> None:
        if self._batch is not None:
            raise EngineError("The engine samples one rollout at a time: finish the open one first.")
        self._batch = [Job(prompt, sampling, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        self._running = self._retrying(self._submit)

    def finish(self) -> list[Group]:
        groups = self._retrying(self._receive)
        self._batch, self._running, self._restarts = None, None, 0
        return groups

    def rest(self) -> None:
        self._retrying(self.weights.sleep)

    def work(self) -> list[Work]:
        return self.fleet.work()

    def close(self) -> None:
        self._batch, self._running, self._restarts = None, None, 0
        self.weights.close()

    def _publish(self, version: int) -> None:
        self.weights.publish(version)
        self._has_worked = True

    def _submit(self) -> tuple[VLLMEngine, list[Ticket]]:
        if None in self.ranks.gather(self.weights.held):  # new, restarted or asleep
            self._publish(self._version())
        self.weights.wake()
        with self.fleet.together():
            assert self._batch is not None
            engine = VLLMEngine(self.ranks.rank)
            engine.connect(self.fleet.folders)
            tickets = [engine.submit(*job) for job in self._batch]
        self.fleet.send("generate")
        return engine, tickets

    def _receive(self) -> list[Group]:
        engine, tickets = self._running or self._submit()
        self.fleet.wait()
        with self.fleet.together():
            groups = engine.poll()
        return [groups[ticket] for ticket in tickets]

    def _retrying(self, work: Callable[[], Result]) -> Result:
        """One engine's fault restarts them all. They start side by side, and all ranks stay on one version."""
        try:
            while True:
                try:
                    return work()
                except Fault as fault:
                    was_up = self.fleet.is_up
                    self._abandon()
                    self._allow_restart(fault, was_up)
        except BaseException:
            self.close()
            raise

    def _abandon(self) -> None:
        self._running = None
        self.weights.close()

    def _allow_restart(self, fault: Fault, was_up: bool) -> None:
        limit = self.settings.max_restarts
        if was_up and self.weights.route != SHARED_MEMORY and not self._has_worked and not fault.reply.refused:
            plan = f"Starting it again, with weights sent through shared memory in place of {self.weights.route}."
            self.weights.route = SHARED_MEMORY
        elif fault.reply.refused or not (self._has_worked or fault.reply.lost):
            raise EngineError(str(fault)).everywhere() from None
        elif self._restarts >= limit:
            raise EngineError(
                f"{fault} No restart is left (vllm_max_restarts={limit}, in a row). Fix the cause, then "
                "go on with --resume_from_checkpoint auto."
            ).everywhere() from None
        else:
            self._restarts += 1
            plan = f"Restarting it with the current weights ({self._restarts} of {limit})."
        if self.ranks.is_main:
            logger.warning("%s %s", fault, plan)
