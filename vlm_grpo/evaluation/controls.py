"""Ways to score without doing the task: one answer to everything, another row's pictures, or frames out of order."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import numpy as np

from vlm_grpo.data import Examples
from vlm_grpo.data.images import LazyImages
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.errors import RewardError
from vlm_grpo.evaluation.intervals import Estimate, difference, estimate
from vlm_grpo.evaluation.metrics import RowResult
from vlm_grpo.evaluation.outcomes import Outcome
from vlm_grpo.evaluation.stored import ControlName
from vlm_grpo.families import Family
from vlm_grpo.records import Completion, Example, Group, ScoredGroup
from vlm_grpo.rewards import Scorer, answer_classes

# The reward's format is not known, so the constant answer is written in each of these, and its best one counts.
ANSWER_FORMS = ("<think>A guess.</think><answer>{}</answer>", "\\boxed{{{}}}", "{}")
CANDIDATES = 32  # the most frequent spellings, among which equal golds are merged
DONORS_TRIED = 64


class ConstantAnswer:
    """What the commonest reference answer scores, given to every row. `note` sees each batch of a pass."""

    def __init__(self, examples: Examples, scorer: Scorer, family: Family, max_tokens: int, **hooks: object) -> None:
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


def _commonest(examples: Examples) -> str | None:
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


class Control(NamedTuple):
    """Another pass over a set, with some of its rows changed."""

    name: ControlName | None  # None for the plain pass
    rows: Sequence[int]
    change: Callable[[Example], Example] = lambda example: example


def beside(
    plain: Sequence[Outcome | None], changed: Sequence[RowResult], best_of: int = 1
) -> tuple[Estimate | None, Estimate | None]:
    """A control's score, and the plain pass's gain over it. A row that it did not change keeps its score."""
    again = {row.index: row.outcome for row in changed}
    pairs = [(a.accuracy, b.accuracy) for at, a in enumerate(plain) if a and (b := again.get(at, a))]
    if not (changed and pairs):
        return None, None
    own, control = zip(*pairs, strict=True)
    return estimate(control), difference(own, control, best_of)


def shuffled_images(examples: Examples, rows: Sequence[RowResult], seed: int) -> Control:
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

    return Control("images_shuffled", sorted({*donors, *video_donors}), swap)


def shuffled_frames(rows: Sequence[RowResult], seed: int) -> Control:
    """Each video's frames are out of order. The times that the model is told stay in order."""

    def reorder(example: Example) -> Example:
        seeds = np.random.SeedSequence([seed, example.index, 1]).generate_state(len(example.videos)).tolist()
        return replace(example, videos=[own.shuffled(seed) for own, seed in zip(example.videos, seeds, strict=True)])

    return Control("frames_shuffled", [row.index for row in rows if row.videos], reorder)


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
