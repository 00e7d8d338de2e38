"""Where both trainers hand the Trainer's saving and resuming to `Checkpoints`, and save when a run stops early."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftModel
from transformers import Trainer, TrainerControl
from transformers.trainer_callback import ExportableState

from vlm_grpo.checkpoints import folders, version1
from vlm_grpo.checkpoints.identity import given_weights, identify, inherited_flags
from vlm_grpo.checkpoints.keeper import Checkpoints
from vlm_grpo.checkpoints.model_files import correct_card, load_weights
from vlm_grpo.config.train import RANK_TIMEOUT
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.distributed.watchdog import watchdog
from vlm_grpo.distributed.zero3 import LeafModules
from vlm_grpo.errors import CheckpointError, ConfigError, Stopped, VLMGRPOError
from vlm_grpo.families.stored import BASE_DIGEST, stored_digest
from vlm_grpo.runlog.facts import RunFacts
from vlm_grpo.training.callbacks.reporting import add_reporting
from vlm_grpo.training.callbacks.stopping import GuardedCallbacks, StoppingCallback
from vlm_grpo.training.weights import prepare_weights

PUT_RIGHT_HERE = ("The best checkpoint ", "Warning: The following arguments do not match")
for name in ("transformers.trainer", "transformers.trainer_utils"):
    logging.getLogger(name).addFilter(lambda record: not record.getMessage().startswith(PUT_RIGHT_HERE))


class ResumableTrainer(Trainer):
    """Comes before a TRL trainer among a class's bases."""

    ranks: Ranks
    control: TrainerControl
    callback_handler: GuardedCallbacks

    def _set_up_run(self, *callbacks: Any) -> None:
        """At the end of a constructor."""
        args, reference = self.args, getattr(self, "ref_model", None)
        has_reference = bool(getattr(args, "beta", 0) or getattr(args, "kl_reward_coef", 0))
        self._given_weights = given_weights(self.model, reference, has_reference, self.ranks.size)
        self._given_optimizer = self.optimizer and type(self.optimizer).__name__
        revision = (args.model_init_kwargs or {}).get("revision")
        self._base_digest = isinstance(self.model, PeftModel) and stored_digest(self.model.name_or_path, revision)
        prepare_weights(self.model, reference, args)
        self.run_flags: dict[str, Any] = {}  # those of the command line that `args` does not hold
        self.checkpoints, self.stopping = Checkpoints(args, self.ranks), StoppingCallback(self.ranks)
        self.callback_handler.__class__ = GuardedCallbacks
        leaves = LeafModules(lambda: (self.model_wrapped, *self._frozen_models()))
        for callback in (leaves, *callbacks, self.stopping):
            self.add_callback(callback)
        add_reporting(self.callback_handler, self._run_facts)

    # ---- what each trainer says of itself

    def _run_facts(self) -> RunFacts:
        raise NotImplementedError

    def _frozen_models(self) -> list[Any]:
        return []

    def _save_progress(self, folder: Path) -> None:
        """Write what this rank needs for a resume beyond the Trainer's own state. It must not wait for other ranks."""

    # ---- the run

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        """`resume_from_checkpoint` is a folder, or "auto" (or True) for the newest whole one. None is the flag."""
        args, checkpoints = self.args, self.checkpoints
        with ExitStack() as run:
            run.enter_context(checkpoints.locked())
            self._begin(args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint)
            run.enter_context(watchdog(self.ranks, getattr(args, "rank_timeout", RANK_TIMEOUT)))
            run.enter_context(self.stopping.watching())
            run.enter_context(patch.multiple(self.callback_handler, is_guarding=True))
            resume, self._initial_global_step = checkpoints.resume, sys.maxsize  # until everything is restored
            if resume:
                run.enter_context(patch.multiple(args, eval_on_start=resume.validation_due))
            try:
                return super().train(resume and str(resume.checkpoint), trial, ignore_keys_for_eval)
            except Exception as error:
                self._save_after(error)
                self.notify("on_failure", error=error)
                raise
            finally:
                self.is_in_train = False

    def notify(self, event: str, **facts: Any) -> None:
        self.callback_handler.notify(event, self.args, self.state, self.control, **facts)

    def _begin(self, request: Any) -> None:
        checkpoint, facts = self.checkpoints.find(request), self._run_facts()
        inherited = inherited_flags(checkpoint) if checkpoint else {}
        for name, value in inherited.items():
            setattr(self.args, name, value)
        for examples in (*facts.training_sets, *facts.validation_sets.values()):  # they are all about the prompt
            examples.style = replace(examples.style, **inherited)
        given = {"optimizers": self._given_optimizer}
        identity = identify(self.model, self.args, facts, given, self._given_weights, checkpoint, self.ranks)
        has_adapter = checkpoint and "ref" in getattr(self.model, "peft_config", ()) and (checkpoint / "ref").is_dir()
        is_saved = getattr(self.args, "sync_ref_model", False) or bool(has_adapter and not self.is_deepspeed_enabled)
        self.checkpoints.begin(checkpoint, identity, self.model, is_saved)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> Any:
        """Between two updates, one rank's bad row or failed callback is raised on all, so that they can save."""
        with self.ranks.together():
            self.callback_handler.raise_failure()
            batches = list(islice(epoch_iterator, num_batches))
        return super().get_batch_samples(iter(batches), num_batches, device)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer looks for the end only after a step, so a finished run that is resumed would take another."""
        if self.state.global_step < self.state.max_steps and not self.stopping.has_stopped:
            with self._until_stopped():
                super()._run_epoch(*args, **kwargs)
        else:
            self.control.should_training_stop = True

    @contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """A signal that cuts the block short ends the run as one between two steps does."""
        try:
            yield
        except VLMGRPOError as error:
            if not (self._is_everywhere(error) and any(self.ranks.gather(isinstance(error, Stopped)))):
                raise
            self.checkpoints.tell(str(error))
            self.stopping.stop_now(self.control)
            if self.state.global_step > self._initial_global_step:
                self._save_checkpoint(self.model_wrapped, None)

    def _is_everywhere(self, error: Exception) -> bool:
        """Whether all ranks have raised it between updates, so that the steps since the last save are sound."""
        is_alone = self.ranks.size == 1 and not self.is_deepspeed_enabled
        return (is_alone or getattr(error, "on_every_rank", False)) and not self.stopping.is_mid_step

    def _save_after(self, error: Exception) -> None:
        has_steps = self.state.global_step > self._initial_global_step and self.is_in_train
        if has_steps and self._is_everywhere(error) and not isinstance(error, CheckpointError):
            self.stopping.has_failed = True
            self._save_checkpoint(self.model_wrapped, None)
            error.add_note(f"Step {self.state.global_step} is saved.")
        if "--resume_from_checkpoint" not in str(error):  # the same command alone would find the folder in use
            error.add_note("To go on in the same output_dir, add --resume_from_checkpoint auto.")

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """With save_total_limit=1 the Trainer would now keep only the best checkpoint, and not the one to resume."""
        with self.ranks.together():
            self.callback_handler.raise_failure()
        self.is_in_train = self.callback_handler.is_guarding = False  # the best weights may now replace the last
        ends_with_best = self.args.load_best_model_at_end and not self.stopping.has_stopped
        with patch.multiple(self.args, save_total_limit=None, load_best_model_at_end=ends_with_best):
            return super()._finalize_training(*args, **kwargs)

    def _send_telemetry(self) -> None:
        """TRL reports each run to the Hub. Nothing is sent anywhere unless the user asks for it."""

    # ---- validation: a new best is saved, and one that did not finish is made up

    def _evaluate(self, trial: Any, ignore_keys_for_eval: Any, skip_scheduler: bool = False) -> dict[str, float]:
        """The Trainer skips the scheduler only before the first step, where it also ignores the result."""
        if not skip_scheduler:
            return self._validated(trial, ignore_keys_for_eval)
        with self._until_stopped():
            if self.checkpoints.resume is None:
                return self._validated(trial, ignore_keys_for_eval, skip_scheduler=True)
            self._load_rng_state(str(self.checkpoints.resumed_from))  # the Trainer does so only after this save
            self.control.should_save = False
            self._determine_best_metric(self._validated(trial, ignore_keys_for_eval), trial)
            if self.control.should_save:  # again, so that the checkpoint says that it is the best
                self._save_checkpoint(self.model_wrapped, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        return {}

    def _validated(self, trial: Any, ignore_keys: Any, skip_scheduler: bool = False) -> dict[str, float]:
        with self.stopping.validation():
            return super()._evaluate(trial, ignore_keys, skip_scheduler)

    def _report_to_hp_search(self, trial: Any, step: int, metrics: dict[str, float]) -> None:
        """The Trainer's first use of a validation's result, before a plateau schedule looks its metric up."""
        name = self.args.metric_for_best_model
        if name and f"eval_{name.removeprefix('eval_')}" not in metrics:
            known = ", ".join(key for key in metrics if key.startswith("eval_"))
            raise ConfigError(
                f"metric_for_best_model is {name!r}, which validation does not give. Use one of: {known}."
            ).everywhere()
        super()._report_to_hp_search(trial, step, metrics)

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = super()._determine_best_metric(metrics, trial)
        if is_best and self.args.save_strategy != "no":
            self.control.should_save = True  # or the best weights would be kept only if a save fell on this step
        return is_best

    # ---- saving

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        resumable = not self.args.save_only_model or self.stopping.has_stopped  # a stopped run is told to resume

        def write_shared(folder: Path) -> None:
            self.create_model_card(model_name=Path(self.args.hub_model_id or self.args.output_dir).name)
            self.save_model(str(folder), _internal_call=True)
            if resumable:
                for save in (self._save_optimizer_and_scheduler, self._save_scaler, self._save_rng_state):
                    save(str(folder))

        stateful = [
            each for each in (*self.callback_handler.callbacks, self.control) if isinstance(each, ExportableState)
        ]
        self.state.stateful_callbacks = type(self.state)(stateful_callbacks=stateful).stateful_callbacks
        write_own = self._save_progress if resumable else lambda _: None
        due = self.stopping.validation_due
        checkpoint = self.checkpoints.write(
            self.state, write_shared, write_own, resumable=resumable, validation_due=due
        )
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))
            (checkpoint.parent / folders.OUTDATED).unlink(missing_ok=True)  # the push has renewed the folder's model

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with folders.model_written_whole(Path(output_dir or self.args.output_dir)) as scratch:
            super()._save(str(scratch), state_dict)
            if self._base_digest:  # so that the adapter is never put on another model
                (scratch / BASE_DIGEST).write_text(self._base_digest)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            folder = Path(self.args.output_dir)
            correct_card(folder / "README.md", self.model.config, self.hub_model_id or str(folder))

    # ---- restoring

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(max_steps, *args, **kwargs)
        self.checkpoints.correct_state(self.state, max_steps)
        return position

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """DeepSpeed loads its own files."""
        with version1.must_fit("weights", resume_from_checkpoint):
            if self.is_fsdp_enabled or getattr(self.model, "_hf_peft_config_loaded", False):
                super()._load_from_checkpoint(resume_from_checkpoint, model)
            else:
                load_weights(self.model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with version1.must_fit("optimiser state", checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
        if self.checkpoints.resume:
            self.checkpoints.correct_schedule(self.lr_scheduler, self.optimizer.param_groups)
