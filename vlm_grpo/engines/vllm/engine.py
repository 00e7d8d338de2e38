"""vLLM engines as the ranks run them together: started, given weights, and restarted if one fails."""

import logging
from collections.abc import Callable

from torch import nn

from vlm_grpo.engines.base import Work
from vlm_grpo.engines.vllm.blueprint import Blueprint
from vlm_grpo.engines.vllm.fleet import POLL_SECONDS, SHARED_MEMORY, Fault, Fleet
from vlm_grpo.engines.vllm.mailbox import Mailbox
from vlm_grpo.engines.vllm.sync import WeightSync
from vlm_grpo.errors import EngineError
from vlm_grpo.families import Family

logger = logging.getLogger(__name__)


class VLLMEngine(Mailbox):
    """Flowing engines take requests and new weights at any time. Others sample a batch at a time, reproducibly."""

    def __init__(self, fleet: Fleet, family: Family, model: nn.Module, version: Callable[[], int] = int) -> None:
        """`version()` names the weights that `model` holds right now, which a restarted engine gets."""
        self.fleet, self.settings, self.ranks, self._version = fleet, fleet.settings, fleet.ranks, version
        super().__init__(self.ranks.rank, flowing=self.settings.runs_ahead or self.settings.several_turns)
        with self.ranks.together():
            Blueprint.of(model, family, self.settings)  # refuses a model that cannot be synced
        self.weights = WeightSync(fleet, family, model)
        self._is_running = False  # the engines flow, or have a batch that they have not answered for
        self._has_worked = False
        self._restarts = 0

    def publish(self, version: int) -> None:
        self._retrying(lambda: self._publish(version))
        if self.flowing:
            self.start()

    def start(self) -> None:
        self._retrying(self._start)

    def wait(self, have_finished: Callable[[float], bool]) -> None:
        self._retrying(lambda: self._wait(have_finished))
        self._restarts = 0

    def rest(self) -> None:
        self._retrying(self.weights.sleep)
        self._is_running &= not self.settings.sleep

    def work(self) -> list[Work]:
        return self.fleet.work()

    def close(self) -> None:
        super().close()
        self._is_running, self._restarts = False, 0
        self.weights.close()

    def _publish(self, version: int) -> None:
        self._end_batch()
        self._is_running &= not self.weights.publish(version)
        self._has_worked = True

    def _start(self) -> None:
        if None in self.ranks.gather(self.weights.held):  # new, restarted or asleep
            self._publish(self._version())
        is_due = any(self.ranks.gather(not self._is_running if self.flowing else bool(self.unsent)))
        if is_due:
            self._end_batch()
            self.weights.wake()
        with self.fleet.together():
            self.connect(self.fleet.folders)
        if is_due and self.flowing:
            self.fleet.call("flow", self.settings.recompute_after_sync)
        elif is_due:
            self.fleet.send("generate")
        self._is_running |= is_due

    def _wait(self, have_finished: Callable[[float], bool]) -> None:
        self._start()
        self._end_batch()
        while True:
            with self.fleet.together():
                done = have_finished(POLL_SECONDS)
            if all(self.ranks.gather(done)):
                return
            self.fleet.call("check_progress", self.settings.timeout)

    def _end_batch(self) -> None:
        if not self.flowing and all(self.ranks.gather(self._is_running)):
            self.fleet.wait()
            self._is_running = False

    def _retrying(self, work: Callable[[], None]) -> None:
        """One engine's fault restarts them all. They start side by side, and all ranks stay on one version."""
        while True:
            try:
                return work()
            except Fault as fault:
                was_up, self._is_running = self.fleet.is_up, False
                with self.fleet.together():  # no folder is removed until every rank has let go of it
                    self.connect([])
                self.weights.close()
                self._allow_restart(fault, was_up)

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
