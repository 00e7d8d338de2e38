import numpy as np

from data_tools.clustering import curriculum_columns, k_means


def test_k_means_finds_blobs_of_unequal_size():
    rng = np.random.default_rng(0)
    truth = np.repeat(np.arange(12), np.arange(3, 39, 3))
    points = (rng.normal(size=(12, 16))[truth] + 0.05 * rng.normal(size=(len(truth), 16))).astype(np.float32)
    labels = k_means(points, 12, seed=0)
    assert set(labels) == set(range(12)) and len(set(zip(labels, truth, strict=True))) == 12


def test_every_point_ends_nearest_to_its_own_clusters_mean():
    points = np.random.default_rng(0).normal(size=(200, 3))
    labels = k_means(points, 7, seed=0)
    means = np.stack([points[labels == label].mean(0) for label in range(7)])
    assert (np.linalg.norm(points[:, None] - means, axis=2).argmin(1) == labels).all()


def test_equal_points_are_never_split():
    points = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)[[0, 1] * 5]
    assert k_means(points, 6, seed=0).tolist() in ([0, 1] * 5, [1, 0] * 5)
    assert k_means(np.zeros((4, 2)), 3, seed=0).tolist() == [0] * 4


def test_ranks_run_from_the_easiest_row_to_the_ungraded_ones():
    columns = curriculum_columns(np.array([0, 1, 0, 0, 1]), [None, 0.25, 0.0, 1.0, 0.5], seed=0)
    assert (columns["rank_in_cluster"], columns["cluster_size"]) == ([2, 1, 1, 0, 0], [3, 2, 3, 3, 2])
