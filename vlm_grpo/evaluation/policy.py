"""A model that is ready to be measured, and its pass over a set, on any number of ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.build import build_engine
from vlm_grpo.engines.driver import Driver
from vlm_grpo.errors import ConfigError
from vlm_grpo.evaluation.controls import Control
from vlm_grpo.evaluation.metrics import MarkedGroup, RowResult
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.families import Family
from vlm_grpo.random_state import random_state_kept
from vlm_grpo.records import Example, Prompt, Sampling
from vlm_grpo.rewards import Scorer
from vlm_grpo.runlog.samples import Redact
from vlm_grpo.tools import Toolbox, ToolFlags

DECODING_THREADS = 4


@dataclass(eq=False)
class Answerer:
    family: Family
    engine: Driver
    sampling: Sampling  # a set has its own n, temperature and top-p
    ranks: Ranks
    batch_prompts: int  # on each rank
    redact: Redact = lambda text: text  # for the rows' questions and answers

    def answer(
        self,
        vset: ValidationSet,
        scorer: Scorer,
        seed: int,
        on_groups: Callable[[list[MarkedGroup]], object],
        control: Control | None = None,
        **hooks: object,
    ) -> list[RowResult]:
        """Sample and score each row, or those that the control changes. Every rank gets all of them, in order.

        Every rank calls this, with the weights published and no batch open. `on_groups` gets one rank's batch, never an
        empty one, and must not wait for other ranks. The rewards get the `hooks`.
        """
        family, ranks, stride = self.family, self.ranks, self.batch_prompts * self.ranks.size
        name, wanted, change = control or Control(None, range(len(vset.examples)))
        sampling = replace(self.sampling, n=vset.n, temperature=vset.temperature, top_p=vset.top_p)
        sampling = replace(sampling, with_support=False, blank_tool_images=name == "tool_images_blanked")
        rows: list[RowResult] = []
        with random_state_kept():  # a user's reward may draw random numbers
            for start in range(0, len(wanted), stride):  # every rank has as many rounds, so its last may be empty
                indices = wanted[start + ranks.rank : start + stride : ranks.size]
                with ranks.together():
                    prompts = _encode([change(vset.examples[index]) for index in indices], family)
                tickets = self.engine.submit(prompts, sampling, [_row_seed(seed, index) for index in indices])
                with ranks.together():  # an environment may fail on one rank alone
                    rollouts = self.engine.collect(tickets)
                with ranks.together():
                    texts = family.decode(rollouts)
                    scored = scorer.score(rollouts, texts, family.box_convention, sampling.max_tokens, **hooks)
                    if groups := [MarkedGroup.of(group, scorer.accuracy_name) for group in scored]:
                        rows += [RowResult.of(group, self.redact) for group in groups]
                        on_groups(groups)
                del prompts, rollouts, scored, groups  # or their images would be held while the next are decoded
        return sorted(ranks.concat(rows), key=lambda row: row.index)


class Policy(Answerer):
    """A model, its family and the engine that samples its completions, which is Transformers unless one is given.

    `tools` and `environment_factory` are the trainer's, and `tool_flags` its settings of them, as keywords.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        max_completion_length: int,
        batch_prompts: int = 16,
        engine: Driver | None = None,
        *,
        tools: Any = None,
        environment_factory: Any = None,
        **tool_flags: Any,
    ) -> None:
        self.model, self.toolbox = model, Toolbox.of(ToolFlags(**tool_flags), tools, environment_factory)
        if self.toolbox and engine:
            raise ConfigError("An engine that is given runs the tools that it was built with. Drop one or the other.")
        self.toolbox.attach(family)
        sampling = Sampling(1, max_completion_length, family.stop_ids(model.generation_config), family.banned_ids)
        super().__init__(family, engine or build_engine(model, family, self.toolbox), sampling, Ranks(), batch_prompts)


def _row_seed(seed: int, index: int) -> int:
    """Depends on neither the batch nor the rank. Hashed, since an engine may seed completion i with seed + i."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 1)


def _encode(examples: Sequence[Example], family: Family) -> list[Prompt]:
    if not any(example.videos for example in examples):  # one full-size image in memory at a time
        return [family.encode(example) for example in examples]
    with ThreadPoolExecutor(DECODING_THREADS, thread_name_prefix="loader") as pool:
        return list(pool.map(family.encode, examples))
