"""Reasons to save and stop between updates: a signal, a failed callback, and gradients that stay non-finite."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from signal import SIGHUP, SIGINT, SIGTERM, Signals
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import Stopped, TrainingError
from vlm_grpo.rewards.deadline import cut_short

INTERRUPTED = 128 + SIGINT  # the shell's status for Ctrl-C
REWARD_PATIENCE = 10  # seconds that a reward may still take after a signal
ECHO = 0.1  # seconds in which a signal counts as the same Ctrl-C, passed on by a wrapper


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ctrl-C, once the checkpoint is saved. It ends a script with no traceback, and can be caught like any Ctrl-C."""


class GuardedCallbacks(CallbackHandler):
    """In a run, a callback's error waits until the ranks are between updates, where they can save together."""

    is_guarding = False
    _failure: Exception | None = None

    def call_event(self, event: str, args: Any, state: TrainerState, control: TrainerControl, **facts: Any) -> Any:
        for callback in self.callbacks:
            alone = copy(self)
            alone.callbacks = [callback]
            with self._guarded(self.is_guarding and event != "on_train_begin"):
                control = CallbackHandler.call_event(alone, event, args, state, control, **facts)
        return control

    def notify(self, event: str, *arguments: Any, **facts: Any) -> None:
        """Call the callbacks that have a method for one of our own events."""
        for callback in (each for each in self.callbacks if hasattr(each, event)):
            with self._guarded(self.is_guarding):
                getattr(callback, event)(*arguments, **facts)

    @contextmanager
    def _guarded(self, can_wait: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not can_wait or getattr(error, "on_every_rank", False):
                raise
            self._failure = self._failure or error

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


class StoppingCallback(TrainerCallback):
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._reset()

    def _reset(self) -> None:
        self.skipped_in_a_row = 0
        self.signal: Signals | None = None  # the one that stopped the run before its end
        self.validation_due = False  # this step's validation is skipped or has not finished
        self.has_failed = False
        self.is_mid_step = False  # the weights may have moved, and the step is not counted yet
        self.validating = False  # on schedule, so that a checkpoint can make up for it
        self._received: Signals | None = None  # by this rank
        self._interrupted_at: float | None = None
        self._failure: TrainingError | None = None

    @property
    def terminated(self) -> bool:
        return self.signal is not None

    @property
    def has_stopped(self) -> bool:
        return self.terminated or self.has_failed or self._failure is not None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around training. Once the checkpoint is written, it raises if Ctrl-C or the gradients stopped the run."""
        self._reset()
        handled = [SIGTERM, SIGINT] + [SIGHUP] * (signal.getsignal(SIGHUP) != signal.SIG_IGN)  # as under nohup
        handled *= threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._on_signal) for number in handled}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            cut_short(None)
        if self._failure:
            raise self._failure
        if self.signal == SIGINT:
            raise Interrupted(INTERRUPTED)

    @contextmanager
    def validation(self) -> Iterator[None]:
        self.validation_due = self.validating = True
        try:
            yield
        finally:
            self.validating = False
        self.validation_due = False

    def fail(self, error: TrainingError) -> None:
        """On every rank: save after this step, and then raise."""
        self._failure = error.everywhere()

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self.is_mid_step = True

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.is_mid_step = False
        received = self._received_anywhere()
        self.signal = received if state.global_step < state.max_steps else None
        if self.skipped_in_a_row >= args.max_skipped_updates:
            self.fail(
                TrainingError(
                    f"The gradient was not finite in {self.skipped_in_a_row} updates in a row, up to step "
                    f"{state.global_step}. They were skipped, and checkpoint-{state.global_step} has the last good "
                    "weights. Lower the learning rate, or look for huge rewards, then --resume_from_checkpoint auto."
                )
            )
        if self.has_stopped:
            control.should_save = control.should_training_stop = True
            ends_epoch = args.eval_strategy == "epoch" and float(state.epoch or 0).is_integer()
            self.validation_due = control.should_evaluate or ends_epoch
            control.should_evaluate = False  # it would come before the save, and the launcher does not wait long

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.has_stopped:  # the Trainer takes the stop for an epoch's end, and the step is saved already
            control.should_evaluate = control.should_save = False

    def on_prediction_step(self, *_: object, **__: object) -> None:
        if self.validating:
            with self.ranks.together():
                self.interrupt_validation()

    def interrupt_validation(self) -> None:
        """Between its batches, inside `Ranks.together`."""
        if self.validating and self._received:
            raise Stopped("The run was asked to stop, so validation was interrupted. A resume runs it again.")

    def stop_now(self, control: TrainerControl) -> None:
        """After `Stopped`, on every rank."""
        self.signal, control.should_training_stop = self._received_anywhere(), True

    def _received_anywhere(self) -> Signals | None:
        return next(filter(None, self.ranks.gather(self._received)), None)

    def _on_signal(self, number: int, _: object) -> None:
        # A launcher passes the first Ctrl-C on as SIGINT, and the second as SIGTERM.
        if self._interrupted_at is not None and time.monotonic() - self._interrupted_at > ECHO:
            if hasattr(sys, "ps1"):  # a notebook or a prompt must outlive the run
                raise KeyboardInterrupt
            self._say("Stopped at once. Earlier checkpoints are intact.")
            os._exit(INTERRUPTED)  # the engine and the graders see their parent go, and clean up after themselves
        if number == SIGINT and self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._say("Ctrl-C: finishing this step and saving a checkpoint. Press it again to exit at once.")
        if number != SIGTERM:
            _outlive_readers()
        self._received = self._received or Signals(number)
        cut_short(REWARD_PATIENCE)

    def _say(self, text: str) -> None:
        if self.ranks.is_main:
            with suppress(OSError):
                os.write(2, f"\n{text}\n".encode())  # `print` fails if the signal came during another `print`


def _outlive_readers() -> None:
    """Ctrl-C also ends a `tee`, and SIGHUP means that the terminal is gone. A `print` would fail before the save."""
    pipes = select.poll()
    for descriptor in (1, 2):
        pipes.register(descriptor, select.POLLERR)
    for descriptor, _ in pipes.poll(ECHO * 1000):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
