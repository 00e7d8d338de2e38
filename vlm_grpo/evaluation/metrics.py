"""From scored groups to a validation set's figures."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb, nan
from statistics import fmean

import numpy as np

from vlm_grpo.evaluation.outcomes import Mark, Outcome, prose_accuracy
from vlm_grpo.records import ScoredGroup
from vlm_grpo.rewards import answer_classes, find_answer
from vlm_grpo.rewards.attempts import split_attempts
from vlm_grpo.rewards.golds import gold_columns
from vlm_grpo.runlog.samples import Redact, asked
from vlm_grpo.tools.metrics import Counts, episode_counts, tool_metrics


@dataclass(frozen=True, eq=False, kw_only=True)
class MarkedGroup(ScoredGroup):
    marks: list[Mark]  # [G]

    @staticmethod
    def of(group: ScoredGroup, reward: str | None) -> "MarkedGroup":
        """`reward` names the accuracy reward."""
        row = gold_columns(group.example) | {"rendered_prompt": group.prompt.text, "prompts": group.example.prompt}
        marks = []
        for at, (text, accuracy) in enumerate(zip(group.texts, group.accuracy, strict=True)):
            (attempt,) = split_attempts([text], {name: [value] for name, value in row.items()})
            prose, failed = prose_accuracy(reward, attempt, accuracy), accuracy is None and group.failed[at]
            marks.append(Mark(find_answer(attempt.text), accuracy, prose, group.right[at], failed))
        return MarkedGroup(**vars(group), marks=marks)


@dataclass(frozen=True)
class RowResult:
    """What the figures need of a group. It holds no image and little text, so it is cheap to keep and to send."""

    index: int
    asked: tuple[str, str, str | None]  # the origin, and the start of the question and of the reference answer
    outcome: Outcome | None  # None where the row could not be graded
    right: list[bool]  # for the completions on which the accuracy reward did not fail
    classes: list[int | None]  # for the same; equal for equal answers
    values: dict[str, Sequence[float | None]]  # [G] for each metric that is a mean over completions
    episodes: list[Counts]  # [G]
    images: tuple[bytes, ...]  # a digest of each
    videos: tuple[bytes, ...]

    @staticmethod
    def of(group: MarkedGroup, redact: Redact) -> "RowResult":
        example, completions = group.example, group.completions
        texts = [text for text, mark in zip(group.texts, group.marks, strict=True) if not mark.failed]
        origin, question, gold = asked(group, redact)
        return RowResult(
            index=example.index,
            asked=(origin, question[:300], gold and gold[:300]),
            outcome=Outcome.of(group.marks, group.texts, redact),
            right=[bool(mark.right) for mark in group.marks if not mark.failed],
            classes=answer_classes(texts, example) if len(texts) > 1 else [None] * len(texts),
            values={
                **{f"rewards/{name}": values for name, values in group.rewards.items()},
                "reward": group.totals,
                "completions/mean_length": [sum(completion.loss_mask) for completion in completions],
                "completions/clipped_ratio": [completion.truncated for completion in completions],
            },
            episodes=[episode_counts(completion) for completion in completions],
            images=tuple(hashlib.sha256(it.tobytes()).digest() for it in group.prompt.images[: len(example.images)]),
            videos=tuple(video.digest() for video in example.videos),
        )


def summarise(rows: Sequence[RowResult], n: int) -> dict[str, float]:
    """Every graded row weighs the same. A figure that no row has is NaN, so the keys never vary."""
    outcomes = [row.outcome for row in rows if row.outcome]
    metrics = {
        "mean": _mean(each.accuracy for each in outcomes),
        "prose_accuracy": _mean(each.prose_accuracy for each in outcomes),
        "no_answer": _mean(each.unanswered for each in outcomes),
    }
    for k in reported_ks(n):
        graded = [row for row in rows if row.outcome and len(row.right) >= k]
        metrics[f"pass@{k}"] = _mean(pass_at_k(row.right, k) for row in graded)
        if k > 1:
            metrics[f"majority@{k}"] = _mean(majority_at_k(row.right, row.classes, k) for row in graded)
            metrics[f"worst@{k}"] = _mean(worst_at_k(row.right, k) for row in graded)
    return metrics | {
        **{name: _mean(value for row in rows for value in row.values[name]) for name in rows[0].values},
        **tool_metrics([counts for row in rows for counts in row.episodes]),
        "rows": float(len(rows)),
        "ungraded_rows": float(len(rows) - len(outcomes)),
        "failed_completions": float(sum(n - len(row.right) for row in rows)),
    }


def _mean(values: Iterable[float | None]) -> float:
    present = [value for value in values if value is not None]
    return fmean(present) if present else nan


def reported_ks(n: int) -> list[int]:
    """The powers of two below n, and n."""
    return [2**power for power in range((n - 1).bit_length())] + [n]


def pass_at_k(right: Sequence[bool], k: int) -> float:
    """The chance that at least one of the k is right."""
    return 1 - comb(len(right) - sum(right), k) / comb(len(right), k)


def worst_at_k(right: Sequence[bool], k: int) -> float:
    """The chance that all k are right."""
    return comb(sum(right), k) / comb(len(right), k)


def majority_at_k(right: Sequence[bool], classes: Sequence[int | None], k: int) -> float:
    """The chance that the commonest answer of the k is right, with ties drawn by lot.

    Equal answers share a class. A wrong completion with no answer does not vote.
    """
    votes = Counter(zip(classes, right, strict=True))
    silent = votes.pop((None, False), 0)
    wins = 0.0
    for answer, size in votes.items():
        if answer[1]:
            rivals = tuple(sorted(count for other, count in votes.items() if other != answer))
            wins += sum(comb(size, own) * _wins(own, k - own, rivals, silent) for own in range(1, min(size, k) + 1))
    return wins / comb(len(right), k)


@lru_cache(maxsize=2**16)
def _wins(own: int, others: int, rivals: tuple[int, ...], silent: int) -> float:
    """The ways to choose `others` completions so that no rival beats `own` votes. A tie with t rivals is 1/(t+1)."""
    ways = np.zeros((others + 1, min(others // own, len(rivals)) + 1))  # [completions chosen, rivals tied]
    ways[:, 0] = [float(comb(silent, chosen)) for chosen in range(others + 1)]
    for size in rivals:
        before = ways.copy()
        for taken in range(1, min(size, own, others) + 1):
            added = float(comb(size, taken)) * before[:-taken]
            if taken == own:
                ways[taken:, 1:] += added[:, :-1]
            else:
                ways[taken:] += added
    return float((ways[others] / np.arange(1, ways.shape[1] + 1)).sum())
