"""From embeddings and pass rates to the columns that the curriculum reads."""

import numpy as np

MAX_ROUNDS = 100


def k_means(points: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """Each point's cluster, numbered from 0 with no gaps. There are fewer if the distinct points are fewer."""
    centres = _spread_centres(points, clusters, np.random.default_rng(seed))
    labels = np.full(len(points), -1)
    for _ in range(MAX_ROUNDS):
        nearest = np.unique(_distances(points, centres).argmin(1), return_inverse=True)[1]
        if (nearest == labels).all():
            break
        labels = nearest
        centres = np.stack([points[labels == label].mean(0) for label in range(labels.max() + 1)])
    return labels


def curriculum_columns(labels: np.ndarray, pass_rates: list[float | None], seed: int) -> dict[str, list]:
    """Rank 0 is a cluster's easiest row. Ties fall at random, not in file order, and ungraded rows come last."""
    rates = [-np.inf if rate is None else rate for rate in pass_rates]
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    ranks, sizes = np.zeros_like(labels), np.zeros(labels.max() + 1, dtype=int)
    for row in sorted(shuffled, key=lambda row: -rates[row]):
        ranks[row] = sizes[labels[row]]
        sizes[labels[row]] += 1
    return {
        "cluster_id": labels.tolist(),
        "rank_in_cluster": ranks.tolist(),
        "cluster_size": sizes[labels].tolist(),
        "sample_id": list(range(len(labels))),
        "pass_rate": pass_rates,
    }


def _spread_centres(points: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++: of a few points drawn far from the centres so far, take the one that helps most."""
    chosen = [rng.integers(len(points))]
    gaps = _distances(points, points[chosen])[:, 0]
    while len(chosen) < clusters and gaps.sum() > 0:
        tried = rng.choice(len(points), 2 + int(np.log(clusters)), p=gaps / gaps.sum())
        after = np.minimum(gaps[:, None], _distances(points, points[tried]))
        best = after.sum(0).argmin()
        chosen.append(tried[best])
        gaps = after[:, best]
    return points[chosen]


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared, [points, centres]. What is only rounding counts as 0, so that equal points are never split."""
    lengths = np.einsum("ij,ij->i", points, points)[:, None] + np.einsum("ij,ij->i", centres, centres)
    squares = lengths - 2 * points @ centres.T
    return np.where(squares > 1e-5 * lengths, squares, 0).astype(np.float64)
