"""Validation during training, through the run's own engine, and the verdict with which a run ends."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from math import isnan, nan
from statistics import fmean
from typing import Any

from transformers import TrainerCallback, TrainerState

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.driver import Driver
from vlm_grpo.errors import ConfigError, VLMGRPOError
from vlm_grpo.evaluation.controls import ConstantAnswer, shuffled_images
from vlm_grpo.evaluation.metrics import RowResult
from vlm_grpo.evaluation.outcomes import Outcome
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.validation import Validation, validate
from vlm_grpo.evaluation.verdict import Verdict
from vlm_grpo.families import Family
from vlm_grpo.records import Group, Sampling, ScoredGroup
from vlm_grpo.rewards import Scorer
from vlm_grpo.runlog.events import read_events, validated_rows
from vlm_grpo.terminal import printable
from vlm_grpo.training.callbacks.stopping import StoppingCallback


@dataclass(kw_only=True, eq=False)
class Validator(TrainerCallback):
    args: VLMGRPOConfig
    ranks: Ranks
    family: Family
    engine: Driver
    sampling: Sampling  # training's
    sets: Mapping[ValidationSet, Scorer]  # the run's own
    score: Callable[[Scorer, Sequence[Group], Callable[..., None]], list[ScoredGroup]]
    rewards_metrics: Callable[[], dict[str, float]]  # what they have logged since the last call
    ready: Callable[[], AbstractContextManager[Any]]  # within it, the model and the engine can validate
    has_changed: Callable[[], bool]  # whether a resume has changed what validation measures
    stopping: StoppingCallback
    notify: Callable[..., None]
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
            result = self._measure(vset, scorer, state)
            if self.ranks.is_main and result.samples:
                self.notify("on_validation_samples", name=_name(vset), groups=result.samples)
            if self.stopping.validating:  # on schedule, and not by a script's own call
                self.notify("on_validation_rows", name=_name(vset), rows=result.rows)
            figures.append(own := result.metrics | self.rewards_metrics())
            metrics |= {f"{prefix}_{vset.name}{'/' * bool(vset.name)}{name}": value for name, value in own.items()}
        for name in ("mean", "reward"):
            metrics[f"{prefix}_{name}"] = fmean([own[name] for own in figures if not isnan(own[name])] or [nan])
        return metrics

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.verdicts = {}
        for vset in self.sets if self.has_changed() else ():
            self.notify("on_validation_rows", name=_name(vset), rows=[])

    def on_train_end(self, args: VLMGRPOConfig, state: TrainerState, *_: Any, **__: Any) -> None:
        """The best weights are loaded by now. The model is yet to be saved, so no error may end the run."""
        try:
            for vset, scorer in () if self.stopping.has_stopped else self.sets.items():
                if verdict := self._verdict(vset, scorer, state):
                    self.verdicts[vset.name] = verdict
                    self.notify("on_verdict", name=_name(vset), verdict=verdict)
        except VLMGRPOError as error:
            if self.ranks.is_main:
                print(printable(f"There is no verdict on this run. {error}"), file=sys.stderr, flush=True)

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
                history[last] = [row.outcome for row in self._measure(vset, scorer, state).rows]
            constant, rows = self._first[vset]
            best_of = len(history.keys() - {0}) if is_best else 1
            swapped, shuffled, picture_gain = shuffled_images(vset.examples, rows, self.args.seed), None, None
            if swapped.rows:
                again = self._answer(replace(vset, examples=swapped), scorer, only=swapped.rows)
                shuffled, picture_gain = again.beside(history[last], best_of)
        self.rewards_metrics()  # or a later validation would log them
        pairs = [
            (before, after) for before, after in zip(history[first], history[last], strict=True) if before and after
        ]
        names, commonest = (f"step {first:,}", f"step {last:,}"), constant.score(rows, self.ranks)
        return Verdict(names, pairs, constant.answer, commonest, shuffled, picture_gain, best_of) if pairs else None

    def _measure(self, vset: ValidationSet, scorer: Scorer, state: TrainerState) -> Validation:
        """The constant answer's score does not depend on the weights, so one pass takes it along."""
        if vset in self._first or not self.stopping.validating:
            return self._answer(vset, scorer)
        constant = ConstantAnswer(vset.examples, scorer, self.family, self.sampling.max_tokens, trainer_state=state)
        result = self._answer(vset, scorer, constant.note)
        self._first[vset] = constant, result.rows
        return result

    def _answer(
        self,
        vset: ValidationSet,
        scorer: Scorer,
        note: Callable[[list[ScoredGroup]], None] = lambda _: None,
        only: Sequence[int] | None = None,
    ) -> Validation:
        def on_groups(groups: list[ScoredGroup]) -> None:
            self.stopping.interrupt_validation()
            note(groups)
            done = f"{_name(vset)}{', images shuffled' * bool(only)}: row {groups[-1].example.index + 1:,}"
            self.notify("on_validation_batch", done=f"{done} of {len(vset.examples):,}")

        return validate(
            vset,
            family=self.family,
            engine=self.engine,
            score=lambda groups: self.score(scorer, groups, lambda *_: None),
            sampling=replace(self.sampling, with_support=False),
            ranks=self.ranks,
            seed=self.args.seed,
            batch_prompts=self.args.per_device_eval_batch_size,
            keep_samples=self.args.eval_samples_to_log,
            on_groups=on_groups,
            only=only,
        )


def _name(vset: ValidationSet) -> str:
    return vset.name or "validation"
