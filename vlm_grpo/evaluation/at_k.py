"""What k of a row's n completions would score, averaged exactly over every way to choose the k."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import comb

import numpy as np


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
