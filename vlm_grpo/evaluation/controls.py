"""Ways to score without doing the task: one answer to everything, another row's pictures, or frames out of order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np

from vlm_grpo.data.images import LazyImages
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import RewardError
from vlm_grpo.evaluation.intervals import Estimate, estimate
from vlm_grpo.evaluation.metrics import RowResult
from vlm_grpo.evaluation.sets import Rows
from vlm_grpo.families import Family
from vlm_grpo.records import Completion, Example, Group, ScoredGroup
from vlm_grpo.rewards import Scorer, answer_classes

# The reward's format is not known, so the constant answer is written in each of these, and its best one counts.
ANSWER_FORMS = ("<think>A guess.</think><answer>{}</answer>", "\\boxed{{{}}}", "{}")
CANDIDATES = 32  # the most frequent spellings, among which equal golds are merged
DONORS_TRIED = 64


class ConstantAnswer:
    """What the commonest reference answer scores, given to every row. `note` sees each batch of a pass."""

    def __init__(self, examples: Rows, scorer: Scorer, family: Family, max_tokens: int, **hooks: Any) -> None:
        self.answer = _commonest(examples) if scorer.accuracy_name else None
        self._scorer, self._family, self._max_tokens, self._hooks = scorer, family, max_tokens, hooks
        self._scores: list[tuple[int, int, float]] = []  # by form and row; form -1 is a match letter for letter

    def note(self, groups: Sequence[ScoredGroup]) -> None:
        if self.answer is None:
            return
        self._scores += [(-1, each.example.index, float(each.example.solution == self.answer)) for each in groups]
        texts = [form.format(self.answer) for form in ANSWER_FORMS]
        completions = [Completion.of(self._family.tokenizer.encode(text), None, False) for text in texts]
        guesses, convention = [Group(each.prompt, completions, 0) for each in groups], self._family.box_convention
        with suppress(RewardError):  # a user's reward may need an episode, or the columns of a `rollout_func`
            scorer = self._scorer.accuracy_only()
            for group in scorer.score(guesses, [texts] * len(groups), convention, self._max_tokens, **self._hooks):
                graded = (form for form, failed in enumerate(group.failed) if not failed)
                self._scores += [(form, group.example.index, group.accuracy[form] or 0.0) for form in graded]

    def score(self, rows: Sequence[RowResult], ranks: Ranks) -> Estimate | None:
        """In the form that does best. The literal match stands in only if the reward pays for no form."""
        by_form = defaultdict(list)
        for form, index, score in ranks.concat(self._scores):
            if rows[index].outcome:
                by_form[form].append(score)
        literal = by_form.pop(-1, [])
        best = max((scores for scores in by_form.values() if max(scores) > 0), key=fmean, default=literal)
        return estimate(best) if best else None


def _commonest(examples: Rows) -> str | None:
    """Golds that are equal, however written, count together."""
    counts = Counter(gold for gold in examples.column("solution") if gold).most_common(CANDIDATES)
    if not counts:
        return None
    golds = [gold for gold, _ in counts]
    classes = answer_classes([ANSWER_FORMS[0].format(gold) for gold in golds], examples[0])
    merged: Counter[str] = Counter()
    for (gold, count), number in zip(counts, classes, strict=True):
        merged[gold if number is None else golds[classes.index(number)]] += count
    return merged.most_common(1)[0][0]


@dataclass(frozen=True)
class Changed:
    """A set's rows, as a control shows them."""

    examples: Rows
    rows: Sequence[int]  # those that it changes
    change: Callable[[Example], Example] = lambda example: example

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.change(self.examples[index])

    def column(self, name: str) -> list[Any]:
        return self.examples.column(name)


def shuffled_images(examples: Rows, rows: Sequence[RowResult], seed: int) -> Changed:
    """Each row gets the images and videos of another, in its own sizes, so that its tokens do not change."""
    donors = _donors({row.index: row.images for row in rows if row.images}, seed)
    video_donors = _donors({row.index: row.videos for row in rows if row.videos}, seed)

    def swap(example: Example) -> Example:
        if example.index in donors:
            others, sizes = examples[donors[example.index]].images, [image.size for image in example.images]
            example = replace(example, images=LazyImages(sizes, lambda at: others[at % len(others)].resize(sizes[at])))
        if example.index in video_donors:
            pairs = zip(example.videos, cycle(examples[video_donors[example.index]].videos))
            example = replace(example, videos=[own.showing(other) for own, other in pairs])
        return example

    return Changed(examples, sorted({*donors, *video_donors}), swap)


def shuffled_frames(examples: Rows, rows: Sequence[RowResult], seed: int) -> Changed:
    """Each video's frames are out of order. The times that the model is told stay in order."""

    def reorder(example: Example) -> Example:
        seeds = np.random.SeedSequence([seed, example.index, 1]).generate_state(len(example.videos)).tolist()
        return replace(example, videos=[own.shuffled(seed) for own, seed in zip(example.videos, seeds, strict=True)])

    return Changed(examples, [row.index for row in rows if row.videos], reorder)


def _donors(pictures: Mapping[int, tuple[bytes, ...]], seed: int) -> dict[int, int]:
    """For each row, one that shares no picture with it, and if possible has as many."""
    shown_by = {own: row for row, own in pictures.items()}
    distinct = list(shown_by)
    ring = [distinct[at] for at in np.random.default_rng(seed).permutation(len(distinct))]
    found = {}
    for at, own in enumerate(ring):
        following = (ring[(at + step) % len(ring)] for step in range(1, min(len(ring), DONORS_TRIED)))
        if others := [other for other in following if set(own).isdisjoint(other)]:
            found[own] = shown_by[next((other for other in others if len(other) == len(own)), others[0])]
    return {row: found[own] for row, own in pictures.items() if own in found}
