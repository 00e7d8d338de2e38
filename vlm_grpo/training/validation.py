"""Validation during training, through the run's own engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isnan, nan
from statistics import fmean

from vlm_grpo.config.grpo import VLMGRPOConfig
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.base import Lockstep
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation import ValidationSet, validate
from vlm_grpo.families import Family
from vlm_grpo.records import Group, Sampling, ScoredGroup
from vlm_grpo.rewards import Scorer


@dataclass(kw_only=True)
class Validator:
    args: VLMGRPOConfig
    ranks: Ranks
    family: Family
    engine: Lockstep
    sampling: Sampling  # training's
    score: Callable[[Scorer, Sequence[Group], Callable[..., None]], list[ScoredGroup]]
    rewards_metrics: Callable[[], dict[str, float]]  # what they have logged since the last call
    interrupt: Callable[[], None]  # raises if the run was asked to stop
    notify: Callable[..., None]

    def run(self, sets: Mapping[ValidationSet, Scorer], step: int, prefix: str) -> dict[str, float]:
        """Each set's metrics as `PREFIX_SET/NAME`, and as `PREFIX_mean` and `PREFIX_reward` the mean over the sets."""
        if not sets:
            raise ConfigError("There is nothing to validate on. Give --eval_dataset_name, or an eval_dataset.")
        self.engine.publish(step)
        figures = [self._measure(vset, scorer) for vset, scorer in sets.items()]
        metrics: dict[str, float] = {}
        for vset, own in zip(sets, figures, strict=True):
            metrics |= {f"{prefix}_{vset.name}{'/' * bool(vset.name)}{name}": value for name, value in own.items()}
        for name in ("mean", "reward"):
            metrics[f"{prefix}_{name}"] = fmean([own[name] for own in figures if not isnan(own[name])] or [nan])
        return metrics

    def _measure(self, vset: ValidationSet, scorer: Scorer) -> dict[str, float]:
        result = validate(
            vset,
            family=self.family,
            engine=self.engine,
            score=lambda groups: self.score(scorer, groups, lambda *_: None),
            sampling=replace(self.sampling, with_support=False),
            ranks=self.ranks,
            seed=self.args.seed,
            batch_prompts=self.args.per_device_eval_batch_size,
            keep_samples=self.args.eval_samples_to_log,
            on_groups=lambda _: self.interrupt(),
        )
        if self.ranks.is_main and result.samples:
            self.notify("on_validation_samples", name=vset.name or "validation", groups=result.samples)
        return result.metrics | self.rewards_metrics()
