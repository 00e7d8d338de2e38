"""What both trainers do alike: choose and check a checkpoint to resume, write new ones whole, and save at a stop."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from vlm_grpo.config.train import RANK_TIMEOUT
from vlm_grpo.distributed.watchdog import watchdog
from vlm_grpo.errors import ConfigError, DataError, EngineError, RewardError, Stopped, VLMGRPOError
from vlm_grpo.training.callbacks.stopping import StoppingCallback
from vlm_grpo.training.checkpoints import folders, lock
from vlm_grpo.training.checkpoints.restoring import RestoringTrainer

RESUMABLE = (ConfigError, DataError, EngineError, RewardError, Stopped)


@contextmanager
def overridden(target: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


class SavingTrainer(RestoringTrainer):
    stopping: StoppingCallback
    _staging: Path | None = None
    _is_locked = False

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """`resume_from_checkpoint` is a folder, or "auto" (or True) for the newest whole one. None is the flag."""
        args = self.args
        with ExitStack() as run:
            run.enter_context(self.locked())
            self._prepare_run(args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint)
            run.enter_context(watchdog(self.ranks, getattr(args, "rank_timeout", RANK_TIMEOUT)))
            run.enter_context(self.stopping.watching())
            validates_first = self.resume.validation_due if self.resume else args.eval_on_start
            run.enter_context(overridden(args, eval_on_start=validates_first))
            self._initial_global_step = sys.maxsize  # until the Trainer has restored everything
            try:
                return super().train(self.resume and str(self.resume.checkpoint), trial, ignore_keys_for_eval)
            except RESUMABLE as error:
                self._save_after(error, trial)
                raise
            finally:
                self.is_in_train = False

    def _save_after(self, error: VLMGRPOError, trial: Any) -> None:
        """When all ranks raise, they do so between updates, so the steps since the last save are sound."""
        everywhere = error.on_every_rank or (self.ranks.size == 1 and isinstance(error, DataError))
        if everywhere and self.state.global_step > self._initial_global_step:
            with overridden(self.args, save_only_model=False):
                self._save_checkpoint(self.model_wrapped, trial)
            error.add_note(f"Step {self.state.global_step} is saved.")
        if "--resume_from_checkpoint" not in str(error):  # the same command alone would find the folder in use
            error.add_note("To go on in the same output_dir, add --resume_from_checkpoint auto.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of `output_dir`. Training does so itself; a caller can cover what it writes after."""
        with ExitStack() as stack:
            with self.ranks.together():
                if self.ranks.is_main and not self._is_locked:
                    stack.enter_context(lock.held(Path(self.args.output_dir)))
            with overridden(self, _is_locked=True):
                yield

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer looks for the end only after a step, so a finished run that is resumed would take another."""
        if self.state.global_step < self.state.max_steps and not self.stopping.has_stopped:
            with self._until_stopped(kwargs["trial"]):
                super()._run_epoch(*args, **kwargs)
        else:
            self.control.should_training_stop = True

    @contextmanager
    def _until_stopped(self, trial: Any) -> Iterator[None]:
        """A signal that cuts the block short ends the run as one between two steps does."""
        try:
            yield
        except RESUMABLE as error:
            if not (error.on_every_rank and all(self.ranks.gather(isinstance(error, Stopped)))):
                raise
            self._tell(str(error))
            self.stopping.stop_now(self.control)
            if self.state.global_step > self._initial_global_step:
                self._save_checkpoint(self.model_wrapped, trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, state, save_as_parent = self.args, self.state, super()._save_checkpoint
        checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{state.global_step}")
        resumable = not args.save_only_model or self.stopping.has_stopped  # a stopped run is told to resume

        def write_shared(folder: Path) -> None:
            left_to_us = overridden(args, save_total_limit=None, push_to_hub=False, save_only_model=not resumable)
            with overridden(self, _staging=folder.parent), left_to_us:
                save_as_parent(model, trial)

        def write_own(folder: Path) -> None:
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(checkpoint)  # not the staging folder, which the parent wrote down
            if self.ranks.is_main:
                state.save_to_json(folder / TRAINER_STATE_NAME)
                self.identity.save_rows(folder)
            if resumable:
                self._save_progress(folder)

        facts = {"resumable": resumable, "validation_due": self.stopping.validation_due, **self.identity.facts()}
        folders.write_checkpoint(checkpoint, self.ranks, write_shared, write_own, facts)
        if args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
        elif self.ranks.is_main:  # a push renews the folder's own model
            folders.mark_outdated(checkpoint)
        if self.ranks.is_main:  # only now, so that a failed save never costs an earlier one
            folders.rotate(checkpoint.parent, args.save_total_limit, state.best_model_checkpoint)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """With save_total_limit=1 the Trainer would now keep only the best checkpoint, and not the one to resume."""
        with overridden(self.args, save_total_limit=None):
            return super()._finalize_training(*args, **kwargs)

    def _save_progress(self, folder: Path) -> None:
        """Write what this rank needs for a resume beyond the Trainer's own state. It must not wait for other ranks."""

    def _get_output_dir(self, trial: Any) -> str:
        return os.fspath(self._staging) if self._staging else super()._get_output_dir(trial)

    def _send_telemetry(self) -> None:
        """TRL reports each run to the Hub. Nothing is sent anywhere unless the user asks for it."""
