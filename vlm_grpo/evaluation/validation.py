"""One pass over a validation set, on any number of ranks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.engines.driver import Driver
from vlm_grpo.evaluation.intervals import Estimate, difference, estimate
from vlm_grpo.evaluation.metrics import MarkedGroup, RowResult, summarise
from vlm_grpo.evaluation.outcomes import Outcome
from vlm_grpo.evaluation.sets import ValidationSet
from vlm_grpo.families import Family
from vlm_grpo.random_state import random_state_kept
from vlm_grpo.records import Example, Group, Prompt, Sampling, ScoredGroup

DECODING_THREADS = 4


@dataclass(frozen=True)
class Validation:
    metrics: dict[str, float]  # equal on all ranks
    samples: list[ScoredGroup]  # on the main rank only; wrong ones first
    rows: list[RowResult]  # in the set's order, on all ranks

    def beside(self, own: Sequence[Outcome | None], best_of: int = 1) -> tuple[Estimate | None, Estimate | None]:
        """As a control: its score, and the gain of `own` over it. A row that it did not answer keeps its score."""
        again = {row.index: row.outcome for row in self.rows}
        pairs = [(a.accuracy, b.accuracy) for at, a in enumerate(own) if a and (b := again.get(at, a))]
        if not pairs:
            return None, None
        plain, control = zip(*pairs, strict=True)
        return estimate(control), difference(plain, control, best_of)


def validate(
    vset: ValidationSet,
    *,
    family: Family,
    engine: Driver,
    score: Callable[[list[Group]], list[ScoredGroup]],
    sampling: Sampling,
    ranks: Ranks,
    seed: int,
    batch_prompts: int,
    keep_samples: int,
    on_groups: Callable[[list[Any]], None] | None = None,
    only: Sequence[int] | None = None,
) -> Validation:
    """Sample and score `vset.n` completions per row, or for `only` those. Each rank takes `batch_prompts` at a time.

    Every rank calls this, with the weights published and no batch open. `score` and `on_groups` get one rank's batch,
    never an empty one, and must not wait for other ranks.
    """
    sampling = replace(sampling, n=vset.n, temperature=vset.temperature, top_p=vset.top_p)
    rows: list[RowResult] = []
    samples: list[ScoredGroup] = []
    with random_state_kept():  # a user's reward may draw random numbers
        for indices in _batches(range(len(vset.examples)) if only is None else only, batch_prompts, ranks):
            with ranks.together():
                prompts = _encode([vset.examples[index] for index in indices], family)
            rollouts = engine.generate(prompts, sampling, [row_seed(seed, index) for index in indices])
            with ranks.together():
                groups = list(map(MarkedGroup.of, score(rollouts) if rollouts else []))
                rows += [RowResult.from_group(index, group) for index, group in zip(indices, groups, strict=True)]
                if groups and on_groups:
                    on_groups(groups)
            if ranks.is_main:
                samples = sorted([*samples, *groups], key=lambda group: False not in group.right)[:keep_samples]
            del prompts, rollouts, groups  # or two batches of images would be held while the next is decoded
    rows = sorted(ranks.concat(rows), key=lambda row: row.index)
    return Validation(summarise(rows, vset.n), samples, rows)


def row_seed(seed: int, index: int) -> int:
    """Depends on neither the batch nor the rank. Hashed, since an engine may seed completion i with seed + i."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0] >> 1)


def _encode(examples: list[Example], family: Family) -> list[Prompt]:
    if not any(example.videos for example in examples):  # one full-size image in memory at a time
        return [family.encode(example) for example in examples]
    with ThreadPoolExecutor(DECODING_THREADS, thread_name_prefix="loader") as pool:
        return list(pool.map(family.encode, examples))


def _batches(rows: Sequence[int], batch_prompts: int, ranks: Ranks) -> Iterator[Sequence[int]]:
    """This rank's rows of each round. Every rank has as many rounds, so its last may be empty."""
    stride = batch_prompts * ranks.size
    for start in range(0, len(rows), stride):
        yield rows[start + ranks.rank : start + stride : ranks.size]
