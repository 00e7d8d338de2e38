"""How long a run's prompts and completions are."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from vlm_grpo.data import Examples
from vlm_grpo.data.media_counts import first_of_each_kind
from vlm_grpo.errors import DataError
from vlm_grpo.families import Family
from vlm_grpo.records import Prompt
from vlm_grpo.sampling.stream import Stream
from vlm_grpo.tasks import Mixture

SAMPLED_ROWS = 48
Rows = Examples | Stream | Mixture


@dataclass(frozen=True)
class Lengths:
    """In tokens. Memory is planned for a run in which every prompt and every completion is this long."""

    prompt: int
    images: int  # of the prompt's tokens, with those of videos
    completion: int

    @classmethod
    def of(cls, prompts: Sequence[Prompt], family: Family, completion: int) -> "Lengths":
        longest = max(len(prompt.ids) for prompt in prompts)
        return cls(longest, max(family.visual_tokens(prompt.ids) for prompt in prompts), completion)


def longest_prompts(examples: Rows, family: Family, skips_faults: bool) -> list[Prompt]:
    """Of rows spread over the data set, the longest prompt and the one with the most image tokens."""
    rows = len(examples) if hasattr(examples, "__len__") else 1  # a stream is not read ahead
    kept: list[Prompt] = []
    spread = {number * rows // SAMPLED_ROWS for number in range(SAMPLED_ROWS)}
    kinds = first_of_each_kind(examples.dataset) if isinstance(examples, Examples) else []  # videos may be rare
    for index in sorted(spread.union(kinds)):
        with suppress(DataError) if skips_faults else nullcontext():
            example = examples[index]
            planned = family.planned_tokens(example) if kept else None  # videos are slow to decode
            if planned and planned[0] <= len(kept[0].ids) and planned[1] <= family.visual_tokens(kept[1].ids):
                continue
            seen = [*kept, family.encode(example)]
            kept = [max(seen, key=lambda p: len(p.ids)), max(seen, key=lambda p: family.visual_tokens(p.ids))]
    return kept
