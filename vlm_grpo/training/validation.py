"""Validation during training, through the run's own engine, and the verdict with which a run ends."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from math import isnan, nan
from statistics import fmean

from transformers import TrainerCallback, TrainerState
from trl.trainer.utils import redact_secrets

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.errors import ConfigError, VLMGRPOError
from vlm_grpo.evaluation.controls import ConstantAnswer, Control, beside, shuffled_images
from vlm_grpo.evaluation.metrics import MarkedGroup, RowResult, summarise
from vlm_grpo.evaluation.outcomes import Outcome
from vlm_grpo.evaluation.policy import Answerer
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.verdict import Verdict
from vlm_grpo.rewards import Scorer
from vlm_grpo.runlog.events import read_events, validated_rows
from vlm_grpo.runlog.samples import Redact
from vlm_grpo.terminal import tell
from vlm_grpo.training.callbacks.stopping import StoppingCallback


@dataclass(kw_only=True, eq=False)
class Validator(Answerer, TrainerCallback):
    args: VLMGRPOConfig
    sets: Mapping[ValidationSet, Scorer]  # the run's own
    log_metric: Callable[[str, float], None]  # for the rewards
    rewards_metrics: Callable[[], dict[str, float]]  # what they have logged since the last call
    ready: Callable[[], AbstractContextManager[None]]  # within it, the model and the engine can validate
    has_changed: Callable[[], bool]  # whether a resume has changed what validation measures
    stopping: StoppingCallback
    notify: Callable[..., None]
    redact: Redact = redact_secrets  # the rows go to the run log
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by set, on every rank, once the run has ended
    _first: dict[ValidationSet, tuple[ConstantAnswer, list[RowResult]]] = field(default_factory=dict)  # this process's

    def run(self, sets: Mapping[ValidationSet, Scorer], state: TrainerState, prefix: str) -> dict[str, float]:
        """Each set's metrics as `PREFIX_SET/NAME`, and as `PREFIX_mean` and `PREFIX_reward` the mean over the sets."""
        if not sets:
            raise ConfigError("There is nothing to validate on. Give --eval_dataset_name, or an eval_dataset.")
        self.engine.publish(state.global_step)
        metrics: dict[str, float] = {}
        figures = []
        for vset, scorer in sets.items():
            rows, samples = self._measure(vset, scorer, state)
            if self.ranks.is_main and samples:
                self.notify("on_validation_samples", name=_name(vset), groups=samples, rows=len(rows))
            if self.stopping.validating:  # on schedule, and not by a script's own call
                self.notify("on_validation_rows", name=_name(vset), rows=rows)
            figures.append(own := summarise(rows, vset.n) | self.rewards_metrics())
            metrics |= {f"{prefix}_{vset.name}{'/' * bool(vset.name)}{name}": value for name, value in own.items()}
        for name in ("mean", "reward"):
            metrics[f"{prefix}_{name}"] = fmean([own[name] for own in figures if not isnan(own[name])] or [nan])
        return metrics

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.verdicts = {}
        for vset in self.sets if self.has_changed() else ():
            self.notify("on_validation_rows", name=_name(vset), rows=[])

    def on_train_end(self, args: VLMGRPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        """The best weights are loaded by now. The model is yet to be saved, so no error may end the run."""
        try:
            for vset, scorer in () if self.stopping.has_stopped else self.sets.items():
                if verdict := self._verdict(vset, scorer, state):
                    self.verdicts[vset.name] = verdict
                    self.notify("on_verdict", name=_name(vset), verdict=verdict)
        except VLMGRPOError as error:
            if self.ranks.is_main:
                tell(f"There is no verdict on this run. {error}")

    def _verdict(self, vset: ValidationSet, scorer: Scorer, state: TrainerState) -> Verdict | None:
        """The first validation against the model that the run ends with."""
        with self.ranks.together():
            logged = validated_rows(read_events(self.args.output_dir), _name(vset)) if self.ranks.is_main else {}
        history = {
            step: [Outcome(*row) if row else None for row in rows]
            for step, rows in self.ranks.gather(logged)[0].items()
        }
        is_best = self.args.load_best_model_at_end and state.best_model_checkpoint is not None
        first, last = min(history, default=state.global_step), state.best_global_step if is_best else state.global_step
        if first >= last or not any(history[first]):
            return None
        with self.stopping.validation(), self.ready():
            self.engine.publish(last)  # the best step's number, since the engine may hold the last step's weights
            if last not in history or vset not in self._first:
                history[last] = [row.outcome for row in self._measure(vset, scorer, state)[0]]
            constant, rows = self._first[vset]
            swapped, _ = self._measure(vset, scorer, state, shuffled_images(vset.examples, rows, self.args.seed))
        self.rewards_metrics()  # or a later validation would log them
        pairs = [(a, b) for a, b in zip(history[first], history[last], strict=True) if a and b]
        names, best_of = (f"step {first:,}", f"step {last:,}"), len(history.keys() - {0}) if is_best else 1
        controls = constant.answer, constant.score(rows, self.ranks), *beside(history[last], swapped, best_of)
        return Verdict(names, pairs, *controls, best_of) if pairs else None

    def _measure(
        self, vset: ValidationSet, scorer: Scorer, state: TrainerState, control: Control | None = None
    ) -> tuple[list[RowResult], list[MarkedGroup]]:
        """Every row's result, and a sample of this rank's groups, wrong ones first."""
        samples: list[MarkedGroup] = []
        constant = None
        if self.stopping.validating and vset not in self._first:  # its score does not depend on the weights
            constant = ConstantAnswer(vset.examples, scorer, self.family, self.sampling.max_tokens, trainer_state=state)

        def on_groups(groups: list[MarkedGroup]) -> None:
            self.stopping.interrupt_validation()
            if constant:
                constant.note(groups)
            samples[:] = sorted(samples + groups, key=lambda it: False not in it.right)[: self.args.eval_samples_to_log]
            done = f"{_name(vset)}{', images shuffled' * bool(control)}: row {groups[-1].example.index + 1:,}"
            self.notify("on_validation_batch", done=f"{done} of {len(vset.examples):,}")

        hooks = {"trainer_state": state, "log_metric": self.log_metric}
        rows = self.answer(vset, scorer, self.args.seed, on_groups, control, **hooks)
        if constant:
            self._first[vset] = constant, rows
        return rows, samples


def _name(vset: ValidationSet) -> str:
    return vset.name or "validation"
