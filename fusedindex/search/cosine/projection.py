"""Reducing unit vectors to their leading principal components and the norm of the others."""

from typing import NamedTuple

import numpy as np

from fusedindex.search.cosine.clustering import compute_squared_distances
from fusedindex.search.cosine.inverted_file import LANE_COUNT, MAX_DIMENSION, QuantizedMatrix
from fusedindex.types import Floats

_RETAINED_FRACTION = 0.78  # of the squared distances between nearest neighbours
_NEIGHBOUR_QUERY_COUNT = 256
_NORM_FLOOR_FRACTION = 0.01  # of the total variance


class Projection(NamedTuple):
    """The fields are those of an `InvertedFile`."""

    mean: Floats
    axes: QuantizedMatrix
    norm_floor: Floats

    def project_vectors(self, vectors: Floats) -> Floats:
        centred = vectors - self.mean
        projections: Floats = centred @ self.axes.dequantize_values()[:, : len(self.mean)].T
        remainders = np.vecdot(centred, centred) - np.vecdot(projections, projections)
        projections[:, -1] = np.sqrt(np.maximum(remainders, 0) + self.norm_floor)
        return projections


def fit_projection(sample: Floats) -> Projection:
    """Return the projection of the fewest dimensions that tell the neighbours in `sample` apart."""
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = sample - mean
    variances, axes = np.linalg.eigh(centred.T @ centred / len(sample))
    axes = axes.T[::-1]

    queries, others = np.split(centred, [min(_NEIGHBOUR_QUERY_COUNT, len(sample) // 2)])
    differences = queries - others[compute_squared_distances(queries, others).argmin(axis=1)]
    retained = np.square(differences @ axes.T).sum(axis=0).cumsum()
    axis_count = retained.searchsorted(_RETAINED_FRACTION * retained[-1]) + 1
    dimension = min((axis_count // LANE_COUNT + 1) * LANE_COUNT, MAX_DIMENSION)

    retained_axes = axes[: dimension - 1]
    matrix = np.pad(retained_axes, ((0, dimension - len(retained_axes)), (0, 0)))
    norm_floor = np.array([_NORM_FLOOR_FRACTION * abs(variances.sum())], np.float32)
    return Projection(mean, QuantizedMatrix.from_values(matrix), norm_floor)
