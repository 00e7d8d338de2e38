"""A run's checkpoints, for both trainers: which one it resumes, whether it may, and how the next is written."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerState, TrainingArguments

from vlm_grpo.checkpoints import folders, lock
from vlm_grpo.checkpoints.comparison import Resume, compare
from vlm_grpo.checkpoints.identity import Identity, inherited_flags
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import CheckpointError
from vlm_grpo.planning.disk import check_disk
from vlm_grpo.planning.run import Weights
from vlm_grpo.terminal import tell

Writer = Callable[[Path], None]


def check_before_loading(args: TrainingArguments) -> None:
    """For a command, before it reads rows or weights: the folder's faults, and the flags that an old run keeps."""
    output_dir = Path(args.output_dir)
    if args.process_index == 0 and output_dir.is_dir():
        with lock.held(output_dir):
            pass
    if checkpoint := folders.find_checkpoint(args.resume_from_checkpoint, output_dir, args.overwrite_output_dir):
        args.__dict__.update(inherited_flags(checkpoint))


@dataclass
class Checkpoints:
    args: TrainingArguments
    ranks: Ranks
    identity: Identity = field(init=False)  # once the run has begun
    resume: Resume | None = None
    _is_locked: bool = False

    @property
    def folder(self) -> Path:
        return Path(self.args.output_dir)

    @property
    def resumed_from(self) -> Path | None:
        return self.resume.checkpoint if self.resume else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out of `output_dir`. Training does so itself; a caller can cover what it writes after."""
        with ExitStack() as stack:
            with self.ranks.together():
                if self.ranks.is_main and not self._is_locked:
                    stack.enter_context(lock.held(self.folder))
            stack.callback(setattr, self, "_is_locked", self._is_locked)
            self._is_locked = True
            yield

    def find(self, request: folders.Request) -> Path | None:
        with self.ranks.together():
            return folders.find_checkpoint(request, self.folder, self.args.overwrite_output_dir)

    def begin(
        self, checkpoint: Path | None, identity: Identity, model: PreTrainedModel, reference_is_saved: bool
    ) -> None:
        """Before anything is written. The first rank decides, since it alone holds the lock."""
        self.identity, self.resume = identity, None
        with self.ranks.together():
            if self.ranks.is_main:
                if checkpoint:
                    order = self.args.ignore_data_skip
                    self.resume = compare(checkpoint, identity, new_order=order, reference_is_saved=reference_is_saved)
                resumes = folders.lies_in(checkpoint, self.folder)
                check_disk(Weights.of(self.args, model), identity.settings["row_count"], resumes)
                folders.clear_earlier_run(self.folder, resumes, Path(model.config.name_or_path))
        self.resume, identity.dropped = self.ranks.gather((self.resume, identity.dropped))[0]

    def correct_state(self, state: TrainerState, max_steps: int) -> None:
        """Put right what the Trainer has restored, and tell the user how the run goes on."""
        if self.resume is None:
            return
        lines, best = list(self.resume.account), self.resume.checkpoint.parent / f"checkpoint-{state.best_global_step}"
        state.compute_steps(self.args, max_steps)  # or the saved save_steps, eval_steps and logging_steps would win
        if best.is_dir():  # the recorded path is wrong once the folder has been moved or copied
            state.best_model_checkpoint = str(best)
        if state.best_metric is not None and self.resume.new_validation:
            state.best_metric = None
            lines.append(
                "Validation has changed, so its next result counts as the best so far, in place of step "
                f"{state.best_global_step}'s."
            )
        elif state.best_global_step and state.best_model_checkpoint is None:
            state.best_metric = state.best_global_step = None
            lines.append("The best checkpoint is gone, so the next validation result counts as the best so far.")
        if state.global_step >= max_steps:
            lines.append("No steps are left. To train further, raise --max_steps or --num_train_epochs.")
        heading = f"Resuming {self.resume.checkpoint}, at step {state.global_step:,} of {max_steps:,}."
        self.tell("\n  ".join([heading, *lines]))

    def correct_schedule(self, schedule: Any, groups: list[dict[str, Any]]) -> None:
        """The saved state would silently override a learning rate or a schedule that was changed for the resume."""
        assert self.resume
        rate, saved_rate = self.args.learning_rate, self.resume.saved_rate
        if rate != saved_rate and (not saved_rate or type(schedule).__module__.startswith(("deepspeed", "accelerate"))):
            raise CheckpointError(
                f"learning_rate was {saved_rate}, and is {rate}, but the saved schedule cannot be rescaled: it is "
                f"DeepSpeed's own, or its rate is 0. Undo the change, or {folders.anew(self.resume.checkpoint)}."
            )
        factor = rate / saved_rate if saved_rate else 1.0
        rates = [group["lr"] * factor for group in groups]
        if hasattr(schedule, "base_lrs"):
            schedule.base_lrs = [base * factor for base in schedule.base_lrs]
        if hasattr(schedule, "lr_lambdas"):  # they are built anew, so they follow max_steps and the warm-up
            shares = (share(schedule.last_epoch) for share in schedule.lr_lambdas)
            rates = [base * share for base, share in zip(schedule.base_lrs, shares, strict=True)]
        schedule._last_lr = rates
        for group, own_rate in zip(groups, rates, strict=True):
            group["lr"] = own_rate

    def write(self, state: TrainerState, shared: Writer, own: Writer, **facts: bool) -> Path:
        """Both writers fill a staging folder, and `facts` go into the manifest.

        `shared` may wait for other ranks, so if it fails on one, it is the watchdog that ends the rest.
        """
        checkpoint = self.folder / f"checkpoint-{state.global_step}"
        staged = self.folder / folders.STAGING / checkpoint.name
        with self.ranks.together(), folders.explained(checkpoint):
            staged.mkdir(parents=True, exist_ok=True)
        with folders.explained(checkpoint):
            shared(staged)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(checkpoint)
        with self.ranks.together(), folders.explained(checkpoint):
            own(staged)
        with self.ranks.together(), folders.explained(checkpoint):
            if self.ranks.is_main:
                state.save_to_json(staged / "trainer_state.json")
                self.identity.save_rows(staged)
                folders.publish(staged, checkpoint, facts | self.identity.facts())
        if self.ranks.is_main:  # only now, so that a failed save never costs an earlier one
            folders.mark_outdated(checkpoint)
            folders.rotate(self.folder, self.args.save_total_limit, state.best_model_checkpoint)
        return checkpoint

    def tell(self, text: str) -> None:
        if self.ranks.is_main:
            tell(text)
