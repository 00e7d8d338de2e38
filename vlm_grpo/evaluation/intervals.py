"""95% intervals for a mean over rows. The row is the unit, since a row's completions are not independent.

With `best_of`, the same rows chose the model among that many. Bonferroni's interval holds for all of them at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean, pvariance


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float

    def __format__(self, sign: str) -> str:
        """`f"{change:+}"` shows the signs."""
        return f"{self.mean:{sign}.3f}  (95% interval {self.low:{sign}.3f} to {self.high:{sign}.3f})"

    def __str__(self) -> str:
        return f"{self}"


def estimate(scores: Sequence[float], best_of: int = 1) -> Estimate:
    """Wilson's interval, which holds near 0 and 1 too. Fractional scores enter through their effective sample size."""
    low, high = min(0.0, *scores), max(1.0, *scores)  # a reward may leave 0..1
    shares = [(score - low) / (high - low) for score in scores]
    share, rows, z = fmean(shares), len(shares), _z(best_of)
    # One imagined row of the widest spread keeps a few rows that happen to agree from giving a narrow interval.
    widest = share * (1 - share)
    variance = (rows * pvariance(shares) + widest) / (rows + 1)
    size = rows * widest / variance if widest > 0 else rows
    centre = (share + z**2 / (2 * size)) / (1 + z**2 / size)
    half = z * sqrt(widest / size + z**2 / (4 * size**2)) / (1 + z**2 / size)
    ends = [low + (high - low) * min(max(end, 0.0), 1.0) for end in (centre - half, centre + half)]
    return Estimate(fmean(scores), *ends)


def difference(first: Sequence[float], second: Sequence[float], best_of: int = 1) -> Estimate:
    """The mean of first - second over the same rows: a normal interval, after Agresti and Min's two added rows."""
    gaps = [one - other for one, other in zip(first, second, strict=True)]
    padded = [*gaps, 1 / sqrt(2), -1 / sqrt(2)]
    centre, half = fmean(padded), _z(best_of) * sqrt(pvariance(padded) / len(padded))
    widest = max(1.0, *first, *second) - min(0.0, *first, *second)  # no two scores are further apart
    return Estimate(fmean(gaps), max(centre - half, -widest), min(centre + half, widest))


def _z(best_of: int) -> float:
    return NormalDist().inv_cdf(1 - 0.025 / best_of)
