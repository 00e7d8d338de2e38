"""A model that is ready to be measured."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.build import build_engine
from vlm_grpo.engines.driver import Driver
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.evaluation.validation import Validation, validate
from vlm_grpo.families import Family
from vlm_grpo.records import Sampling, ScoredGroup
from vlm_grpo.rewards import Scorer
from vlm_grpo.tools import Toolbox, ToolFlags


class Policy:
    """A model, its family and the engine that samples its completions, which is Transformers unless one is given.

    `tools` and `environment_factory` are the trainer's, and `tool_flags` its settings of them, as keywords.
    """

    def __init__(
        self,
        model: Any,
        family: Family,
        max_completion_length: int,
        batch_prompts: int = 16,
        engine: Driver | None = None,
        *,
        tools: Any = None,
        environment_factory: Any = None,
        **tool_flags: Any,
    ) -> None:
        self.toolbox = Toolbox.of(ToolFlags(**tool_flags), tools, environment_factory)
        if self.toolbox and engine:
            raise ConfigError("An engine that is given runs the tools that it was built with. Drop one or the other.")
        self.toolbox.attach(family)
        self.model, self.family, self.batch_prompts = model, family, batch_prompts
        self.engine = engine or build_engine(model, family, self.toolbox)
        self.ranks = Ranks()
        stop_ids = family.stop_ids(model.generation_config)
        self.sampling = Sampling(1, max_completion_length, stop_ids, family.banned_ids)

    def answer(
        self,
        vset: ValidationSet,
        scorer: Scorer,
        seed: int,
        on_groups: Callable[[list[ScoredGroup]], None] | None = None,
        only: Sequence[int] | None = None,
        blank_tool_images: bool = False,
    ) -> Validation:
        family = self.family
        self.engine.publish(0)
        return validate(
            vset,
            family=family,
            engine=self.engine,
            score=lambda each: scorer.score(each, family.decode(each), family.box_convention, self.sampling.max_tokens),
            sampling=replace(self.sampling, blank_tool_images=blank_tool_images),
            ranks=self.ranks,
            seed=seed,
            batch_prompts=self.batch_prompts,
            keep_samples=0,
            on_groups=on_groups,
            only=only,
        )
