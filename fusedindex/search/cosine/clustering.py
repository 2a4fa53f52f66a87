"""k-means for many thousands of centroids, in two levels. It is the same on any thread count."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusedindex import parallel
from fusedindex.types import Floats, Rows

_ITERATION_COUNT = 4
_JOINT_ITERATION_COUNT = 2  # of the centroids of all the regions together
_SAMPLES_PER_REGION = 128
_NEARBY_CENTROID_COUNT = 1024
_MAX_JOB_POINTS = 2048


class Clustering(NamedTuple):
    """Centroids, and the centres of coarse regions that limit the search for the nearest one."""

    centroids: Floats
    region_centres: Floats

    def assign_points(self, points: Floats, thread_count: int) -> Rows:
        """Return the index of each point's nearest centroid among those near its region."""
        regions = find_nearest_centroids(points, self.region_centres)
        labels = np.empty(len(points), np.int64)

        def assign_region(region: int) -> None:
            [distances] = compute_squared_distances(
                self.region_centres[region, None], self.centroids
            )
            count = min(_NEARBY_CENTROID_COUNT, len(distances))
            nearby = np.argpartition(distances, count - 1)[:count]
            members = np.flatnonzero(regions == region)
            labels[members] = nearby[
                find_nearest_centroids(points[members], self.centroids[nearby])
            ]

        parallel.run_jobs(assign_region, np.unique(regions).tolist(), thread_count)
        return labels


def fit_clustering(sample: Floats, centroid_count: int, thread_count: int) -> Clustering:
    """Return about `centroid_count` centroids of `sample`, which must be in random order."""
    region_count = round(centroid_count**0.5)
    region_centres = _fit_centroids(sample[: _SAMPLES_PER_REGION * region_count], region_count)
    regions = find_nearest_centroids(sample, region_centres)

    def split_region(region: int) -> Floats:
        members = sample[regions == region]
        return _fit_centroids(members, max(1, centroid_count * len(members) // len(sample)))

    centroids = np.vstack(
        parallel.run_jobs(split_region, np.unique(regions).tolist(), thread_count)
    )

    def assign_points(points: Floats, centroids: Floats) -> Rows:
        return Clustering(centroids, region_centres).assign_points(points, thread_count)

    centroids = _run_lloyd(sample, centroids, assign_points, _JOINT_ITERATION_COUNT)
    return Clustering(centroids, region_centres)


def compute_squared_distances(points: Floats, others: Floats) -> Floats:
    """Return the (len(points), len(others)) squared distances."""
    distances = np.vecdot(others, others) - 2 * points @ others.T
    return np.asarray(np.maximum(distances + np.vecdot(points, points)[:, None], 0))


def _fit_centroids(points: Floats, count: int) -> Floats:
    return _run_lloyd(points, points[:count], find_nearest_centroids, _ITERATION_COUNT)


def _run_lloyd(
    points: Floats,
    centroids: Floats,
    assign_points: Callable[[Floats, Floats], Rows],
    iteration_count: int,
) -> Floats:
    """Return `centroids` after Lloyd's iterations, without those that lost all their points."""
    for _ in range(iteration_count):
        labels = assign_points(points, centroids)
        order = labels.argsort(kind="stable")
        boundaries = np.flatnonzero(np.diff(labels[order])) + 1
        members = np.split(order, boundaries)
        centroids = np.array([points[rows].sum(axis=0) / len(rows) for rows in members])
    return centroids


def find_nearest_centroids(points: Floats, centroids: Floats) -> Rows:
    """Return the index of each point's nearest centroid."""
    half_norms = np.vecdot(centroids, centroids) / 2
    labels = np.empty(len(points), np.int64)
    for start in range(0, len(points), _MAX_JOB_POINTS):
        chunk = slice(start, start + _MAX_JOB_POINTS)
        scores = points[chunk] @ centroids.T
        scores -= half_norms
        labels[chunk] = scores.argmax(axis=1)
    return labels
