"""The spaces in which bits are learned (linear, random layer, kernel), and whitening in them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.cluster.vq import vq
from scipy.linalg import eigh

from fusedindex.encoding.projection import Block, Hashes, View
from fusedindex.hashing.linear_algebra import (
    compute_inverse_root,
    compute_principal_directions,
    find_leading_eigenvalues,
)
from fusedindex.hashing.sample import split_columns
from fusedindex.hashing.statistics import (
    compute_noise_key,
    create_noise_generator,
    estimate_statistics,
)
from fusedindex.matching.labels import Labels
from fusedindex.types import Floats

MAX_DIRECTIONS = 512
MIN_LANDMARK_ITEMS = 16
MIN_NEIGHBOURHOODS = 8  # in a small sample, so that the landmarks still differ
KERNEL_RIDGE = 1e-3
MIN_KERNEL_VARIANCE_RATIO = 1e-4  # of the total variance, when scaling one summand's gamma
MAX_UNIT_BIAS = 0.8  # of a random unit, whose pre-activation has a standard deviation of 1
# Of the mean total variance. Without it, exactly equal matches would amplify rounding errors.
MIN_WITHIN_VARIANCE_RATIO = 1e-5


@dataclass(frozen=True)
class Kernel:
    """A Gaussian kernel on each feature.

    Its landmarks are noisy means of neighbouring training items, and are saved with the encoder.

    gamma: the inverse bandwidth, relative to the items' mean squared length.
    additive: whether the features' kernels are summed rather than multiplied.
    """

    gamma: float = 0.6
    additive: bool = False


@dataclass(frozen=True, eq=False)
class Space:
    """Training items as centred points, and the map from features to those points.

    points: (n_items, n_axes) float32, the sum of the outputs of `blocks` minus `mean`.
    has_identity_weights: whether the single block's weights are a placeholder for the identity.
    """

    blocks: tuple[Block, ...]
    mean: Floats
    points: Floats
    has_identity_weights: bool = False

    @staticmethod
    def from_columns(views: tuple[View, ...], columns: Floats, max_axes: int) -> Space:
        """Return the space of `columns` or, if they are too many, of their principal directions."""
        if min(max_axes, len(columns)) >= columns.shape[1]:
            block = Block(views, _create_placeholder_weights())
            return _create_space((block,), columns, has_identity_weights=True)
        basis = compute_principal_directions(columns, max_axes)
        return _create_space((Block(views, basis),), columns @ basis)

    @staticmethod
    def from_random_layer(
        views: tuple[View, ...], columns: Floats, unit_count: int, rng: np.random.Generator
    ) -> Space:
        """Return the space of `unit_count` random ReLU units on `columns`.

        It is nonlinear like a kernel's, but stores nothing derived from individual items.
        """
        spread = float(np.sqrt(columns.var(axis=0).sum())) or 1.0
        weights = rng.standard_normal((columns.shape[1], unit_count), np.float32) / spread
        bias = rng.uniform(-MAX_UNIT_BIAS, MAX_UNIT_BIAS, unit_count)
        block = Block(views, _create_placeholder_weights(), hidden=np.vstack([weights, bias]))
        return _create_space((block,), block.compute_inputs(columns), has_identity_weights=True)

    @staticmethod
    def from_kernel(
        views: tuple[View, ...], columns: Floats, kernel: Kernel, landmarks: Floats
    ) -> Space:
        """Return the Nystroem approximation of `kernel` at `landmarks`, (n_landmarks, n_columns).

        A view's variance is its weight: in the distance or, if the kernel is additive, in the sum.
        """
        if kernel.additive:
            summand_views: list[tuple[View, ...]] = [(view,) for view in views]
            summand_columns = split_columns(columns, views)
            summand_landmarks = split_columns(landmarks, views)
        else:
            summand_views, summand_columns, summand_landmarks = [views], [columns], [landmarks]
        variances = np.array([values.var(axis=0).sum() + 1e-12 for values in summand_columns])
        weights = (variances / variances.sum()).tolist()
        gammas = kernel.gamma / np.maximum(variances, MIN_KERNEL_VARIANCE_RATIO * variances.sum())
        blocks = [
            Block(block_views, _create_placeholder_weights(), points, gamma)
            for block_views, points, gamma in zip(
                summand_views, summand_landmarks, gammas, strict=True
            )
        ]

        def evaluate_kernel(summand_inputs: list[Floats]) -> Floats:
            terms = zip(weights, blocks, summand_inputs, strict=True)
            return np.asarray(
                sum(weight * block.compute_inputs(inputs) for weight, block, inputs in terms)
            )

        basis = compute_inverse_root(evaluate_kernel(summand_landmarks), KERNEL_RIDGE)
        weighted_blocks = tuple(
            replace(block, weights=weight * basis)
            for weight, block in zip(weights, blocks, strict=True)
        )
        return _create_space(weighted_blocks, evaluate_kernel(summand_columns) @ basis)

    @cached_property
    def scatter(self) -> Floats:
        """The (n_axes, n_axes) scatter matrix of `points`."""
        return self.points.T @ self.points

    def create_hashes(self, directions: Floats) -> Hashes:
        """Return the map from features to `points @ directions`."""
        blocks = tuple(
            replace(
                block,
                weights=directions if self.has_identity_weights else block.weights @ directions,
            )
            for block in self.blocks
        )
        return Hashes(blocks, -self.mean @ directions)


def _create_placeholder_weights() -> Floats:
    return np.ones((1, 1))


def _create_space(
    blocks: tuple[Block, ...], points: Floats, has_identity_weights: bool = False
) -> Space:
    mean = points.mean(axis=0, dtype=np.float64).astype(np.float32)
    return Space(blocks, mean, points - mean, has_identity_weights)


def find_landmarks(
    columns: Floats, max_count: int, iteration_count: int, rng: np.random.Generator
) -> Floats:
    """Return at most `max_count` k-means centroids of `columns`, in a form that can be stored.

    A small cluster's centroid is nearly an item. So each becomes the noisy mean of its nearest
    items: as many as its cluster has, and at least `MIN_LANDMARK_ITEMS`.
    """
    distinct_rows = np.unique(columns @ rng.standard_normal(columns.shape[1]), return_index=True)[1]
    centroids: Floats = columns[rng.permutation(distinct_rows)[:max_count]]
    for _ in range(iteration_count):
        clusters = vq(columns, centroids, check_finite=False)[0]
        members = Labels.from_classes(clusters).members
        centroids[np.unique(clusters)] = compute_class_means(members, columns)

    clusters = vq(columns, centroids, check_finite=False)[0]
    cluster_sizes = np.bincount(clusters, minlength=len(centroids))
    min_size = min(MIN_LANDMARK_ITEMS, max(len(columns) // MIN_NEIGHBOURHOODS, 2))
    noise = create_noise_generator(compute_noise_key({"columns": columns}), "landmarks")
    squared_lengths = np.vecdot(columns, columns)
    for centroid, size in zip(centroids, np.maximum(cluster_sizes, min_size), strict=True):
        rows = np.argpartition(squared_lengths - 2 * (columns @ centroid), size - 1)[:size]
        centroid[:] = estimate_statistics(columns[rows], noise).mean
    return centroids


def compute_class_means(members: sparse.csr_array, points: Floats) -> Floats:
    """Return each class's mean of `points`. members: (n_items, n_classes) 0/1."""
    return np.asarray(members.T @ points / members.sum(axis=0)[:, None])


@dataclass(frozen=True, eq=False)
class Whitening:
    """Directions in `space` with a high total variance and a low variance within `labels`.

    They are not specific to the training classes, so they generalize to unseen ones.
    """

    space: Space
    labels: Labels

    @cached_property
    def _within_class_decomposition(self) -> tuple[Floats, Floats, Floats]:
        """The within-class scatter's eigenvalues and axes, and the total scatter on those axes."""
        points, members = self.space.points, self.labels.members
        class_sizes = np.maximum(members.sum(axis=0), 1)[:, None]
        scaled_means = (members.T @ points) / np.sqrt(class_sizes)
        if self.labels.classes is None:  # an item counts once for each of its labels
            weighted_points = points * np.sqrt(members.sum(axis=1))[:, None]
            total_scatter: Floats = weighted_points.T @ weighted_points
        else:
            total_scatter = self.space.scatter
        within_scatter = total_scatter - scaled_means.T @ scaled_means
        variances, axes = eigh(within_scatter, driver="evd", check_finite=False)
        min_variance = MIN_WITHIN_VARIANCE_RATIO * np.trace(self.space.scatter) / len(variances)
        return np.maximum(variances, min_variance), axes, axes.T @ self.space.scatter @ axes

    def compute_directions(self, shrinkage: float) -> Floats:
        """Return (n_axes, n_directions) float32 directions, the most discriminative first.

        shrinkage: added to each within-class variance, in units of a typical one.
        """
        variances, axes, scatter = self._within_class_decomposition
        fractions = variances / variances.sum()
        scale = 1 / np.sqrt(fractions + shrinkage * (fractions @ fractions))
        ratios, rotation = eigh(scale[:, None] * scatter * scale, driver="evd", check_finite=False)
        leading = find_leading_eigenvalues(ratios, MAX_DIRECTIONS)
        rms_length = np.sqrt(ratios[leading].sum() / len(self.space.points))
        return np.asarray(axes @ (scale[:, None] * rotation[:, leading] / rms_length), np.float32)
