"""From embeddings and pass rates to the columns that the curriculum reads."""

import numpy as np


def k_means(points: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """Each point's cluster, numbered from 0 with no gaps. There are fewer if the distinct points are fewer."""
    from sklearn.cluster import KMeans  # takes a second to import

    distinct, copy_of, copies = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    labels = KMeans(min(clusters, len(distinct)), random_state=seed).fit_predict(distinct, sample_weight=copies)
    return np.unique(labels, return_inverse=True)[1][copy_of]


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
