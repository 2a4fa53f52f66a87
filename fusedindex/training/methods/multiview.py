"""Graph-based hashing of several features: MFKH, and the baselines of its poster, MFH and CHMS.

MFH and CHMS find relaxed codes Y that are smooth on every feature's neighbour graph and that a
linear map of the features can predict, and return that map. Both solve an items x items
eigenproblem. MFKH solves a landmarks x landmarks one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from operator import add

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import Bounds, LinearConstraint, minimize

from fusedindex.encoding.projection import Block, Hashes, View, compute_rbf_kernel
from fusedindex.errors import InputError, LimitError
from fusedindex.hashing.graphs import build_neighbour_graph, compute_laplacian
from fusedindex.hashing.masking import mask_matrix
from fusedindex.hashing.sample import Sample, split_columns
from fusedindex.hashing.spaces import find_landmarks
from fusedindex.training.methods import FitResult, validate_bit_count
from fusedindex.types import Array, Floats, Progress
from fusedindex.validation import check_integer

MIN_HYPERPARAMETER = 1e-6
MAX_HYPERPARAMETER = 1e6

# MFH and CHMS.
MAX_LINEAR_ITEMS = 2_000
LINEAR_NEIGHBOUR_COUNT = 5
CHMS_ITERATIONS = 5
MIN_MEDIAN_MARGIN = 1e-4  # from either end of an output's range, relative to that range

# MFKH.
MFKH_NEIGHBOUR_COUNT = 7
MAX_MFKH_ITERATIONS = 10
CONVERGENCE_TOLERANCE = 1e-4
MIN_LANDMARK_COUNT = 8
KMEANS_ITERATIONS = 10
KERNEL_GAMMA = 1.0  # in a standardised feature, the mean squared distance between two items is 2
MAX_KERNEL_VALUES = 1 << 27
MIN_KERNEL_VARIANCE_RATIO = 1e-10  # of the largest, for an axis to count towards the rank


@dataclass(frozen=True)
class Mfh:
    """Multiple Feature Hashing (Song et al., 2013).

    Over Y, a code Y_m per feature, and W, it minimizes

    Σ_m [tr(Y_m' L_m Y_m) + coupling |Y_m - Y|²] + |X W - Y|² + ridge |W|²
    """

    coupling: float = 0.1
    ridge: float = 1.0
    name = "mfh"
    max_items = MAX_LINEAR_ITEMS

    def __post_init__(self) -> None:
        _validate_hyperparameters(coupling=self.coupling, ridge=self.ridge)

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        views, features, means = _standardize_features(self.name, sample, n_bits)
        columns = np.hstack(features)
        residual_matrix = _compute_residual_matrix(columns @ columns.T, self.ridge)
        cost = residual_matrix.copy()
        for index, feature in enumerate(features):
            progress("training", index, len(features))
            graph = build_neighbour_graph(feature, LINEAR_NEIGHBOUR_COUNT)
            laplacian = compute_laplacian(graph, normalize=False)
            # What remains of a feature's term once Y_m is optimal for Y.
            cost -= self.coupling * _compute_residual_matrix(laplacian.toarray(), self.coupling)
        eigenvalues, codes = _find_lowest_eigenpairs(cost, n_bits)
        progress("training", len(features), len(features))

        weights = mask_matrix(columns.T @ (residual_matrix @ codes) / self.ridge, views, sample)
        loss = float(eigenvalues.sum()) + len(features) * self.coupling * n_bits
        hashes = Hashes((Block(views, weights),), -np.hstack(means) @ weights)
        return FitResult((hashes,), {"losses": [loss]})


@dataclass(frozen=True)
class Chms:
    """Composite hashing with adjusted weights (Zhang et al., 2011), reconstructed.

    Over Y, a map W_m per feature, and weights a_m ≥ 0 that sum to 1, it minimizes

    smoothness Σ_m tr(Y' L_m Y) + |Σ_m a_m X_m W_m - Y|² + ridge Σ_m |W_m|²
    """

    smoothness: float = 0.1
    ridge: float = 0.1
    name = "chms"
    max_items = MAX_LINEAR_ITEMS

    def __post_init__(self) -> None:
        _validate_hyperparameters(smoothness=self.smoothness, ridge=self.ridge)

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        views, features, means = _standardize_features(self.name, sample, n_bits)
        graphs = (build_neighbour_graph(feature, LINEAR_NEIGHBOUR_COUNT) for feature in features)
        laplacian = reduce(add, map(compute_laplacian, graphs))
        feature_weights = np.full(len(features), 1 / len(features))
        losses: list[float] = []
        while True:
            progress("training", len(losses), CHMS_ITERATIONS)
            columns = _concatenate_weighted(features, feature_weights)
            residual_matrix = _compute_residual_matrix(columns @ columns.T, self.ridge)
            cost = residual_matrix + self.smoothness * laplacian
            eigenvalues, codes = _find_lowest_eigenpairs(cost, n_bits)
            dual_coefficients = residual_matrix @ codes / self.ridge
            losses.append(float(eigenvalues.sum()))
            if len(losses) == CHMS_ITERATIONS or len(features) == 1:
                break
            outputs = np.array(
                [(feature @ (feature.T @ dual_coefficients)).ravel() for feature in features]
            )
            feature_weights = _fit_convex_combination(
                outputs * feature_weights[:, None], codes.ravel(), feature_weights
            )
        progress("training", CHMS_ITERATIONS, CHMS_ITERATIONS)

        weights = mask_matrix(columns.T @ dual_coefficients, views, sample)
        weighted_views = tuple(
            view.scale_columns(weight) for view, weight in zip(views, feature_weights, strict=True)
        )
        mean = _concatenate_weighted(means, feature_weights)
        offset = -mean @ weights - _compute_median_thresholds(columns @ weights)
        hashes = Hashes((Block(weighted_views, weights),), offset)
        weights_by_name = dict(zip(sample.arrays, feature_weights.tolist(), strict=True))
        return FitResult((hashes,), {"feature_weights": weights_by_name, "losses": losses})


def _standardize_features(
    method_name: str, sample: Sample, n_bits: int
) -> tuple[tuple[View, ...], list[Floats], list[Floats]]:
    """Return each feature's view, its exactly centred float64 columns, and the subtracted mean."""
    validate_bit_count(method_name, n_bits, len(sample) - 1, "each bit needs a training item")
    views = sample.fit_views()
    features = [view.compute_columns(sample.arrays[view.feature], np.float64) for view in views]
    means = [columns.mean(axis=0) for columns in features]
    return views, [columns - mean for columns, mean in zip(features, means, strict=True)], means


def _concatenate_weighted(arrays: list[Floats], weights: Floats) -> Floats:
    return np.hstack([weight * array for weight, array in zip(weights, arrays, strict=True)])


def _fit_convex_combination(outputs: Floats, target: Floats, initial_weights: Floats) -> Floats:
    """Return the convex combination of the rows of `outputs` that is closest to `target`."""

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        error = weights @ outputs - target
        return float(error @ error), 2 * (outputs @ error)

    return optimize_on_simplex(compute_loss, initial_weights)


def _compute_median_thresholds(outputs: Floats) -> Floats:
    """Return the median of each centred column of `outputs`, or 0 if ties make it an extreme."""
    low, median, high = np.quantile(outputs, [0, 0.5, 1], axis=0)
    is_interior = np.minimum(median - low, high - median) > MIN_MEDIAN_MARGIN * (high - low)
    return np.where(is_interior, median, 0)


def _compute_residual_matrix(gram: Floats, ridge: float) -> Floats:
    """Return (I + gram / ridge)⁻¹. For gram = X X', it maps targets to a ridge fit's residuals."""
    return np.asarray(linalg.inv(np.eye(len(gram)) + gram / ridge), np.float64)


def _find_lowest_eigenpairs(cost: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the `count` lowest eigenvalues and zero-mean eigenvectors of symmetric `cost`."""
    means = cost.mean(axis=0)
    # The constant vector becomes an eigenvector whose eigenvalue exceeds all others.
    constant_eigenvalue = 2 * np.abs(cost).sum(axis=0).max()
    centred = cost - means - means[:, None] + (means.mean() + constant_eigenvalue / len(cost))
    eigenvalues, eigenvectors = linalg.eigh(centred, subset_by_index=(0, count - 1))
    return eigenvalues, eigenvectors


@dataclass(frozen=True)
class Mfkh:
    """Multiple Feature Kernel Hashing.

    From Liu et al., "Compact Kernel Hashing with Multiple Features".

    K and Q are the weighted sums of the features' kernels, for items against landmarks and for
    landmarks against landmarks. It minimizes tr(W' (K' L K + λ Q) W) over W and the kernel weights
    μ, subject to the outputs K W + b having zero mean and unit covariance.

    landmarks: R, which is also the maximum number of bits.
    regularisation: λ.
    """

    landmarks: int = 300
    regularisation: float = 0.1
    name = "mfkh"
    max_items = 5_000

    def __post_init__(self) -> None:
        check_integer(self.landmarks, "landmarks", MIN_LANDMARK_COUNT)
        _validate_hyperparameters(regularisation=self.regularisation)

    def fit(
        self, sample: Sample, n_bits: int, rng: np.random.Generator, progress: Progress
    ) -> FitResult:
        landmark_count = min(self.landmarks, len(sample))
        self._validate_problem_size(sample, n_bits, landmark_count)
        views, columns = sample.standardised()
        # K-means runs on all features at once, so that each landmark resembles one whole item.
        landmarks = find_landmarks(columns, landmark_count, KMEANS_ITERATIONS, rng)
        feature_landmarks = split_columns(landmarks, views)
        feature_columns = split_columns(columns, views)
        graph = build_neighbour_graph(
            columns, MFKH_NEIGHBOUR_COUNT, sample.supervision, use_heat_kernel=False
        )
        problem = _MfkhProblem(
            list(map(_compute_kernel, feature_columns, feature_landmarks, strict=True)),
            [self.regularisation * _compute_kernel(points, points) for points in feature_landmarks],
            compute_laplacian(graph),
        )

        best = problem.fit_projections(np.full(len(views), 1 / len(views)), n_bits)
        validate_bit_count(self.name, n_bits, len(best.offset), "that is the rank of its kernel")
        losses = [best.loss]
        for iteration in range(MAX_MFKH_ITERATIONS):
            progress("training", iteration, MAX_MFKH_ITERATIONS)
            solution = problem.fit_projections(problem.fit_kernel_weights(best), n_bits)
            has_converged = solution.loss >= best.loss * (1 - CONVERGENCE_TOLERANCE)
            if has_converged or len(solution.offset) < n_bits:
                break
            best = solution
            losses.append(best.loss)
        progress("training", MAX_MFKH_ITERATIONS, MAX_MFKH_ITERATIONS)

        blocks = tuple(
            Block((view,), weight * best.projections, points, KERNEL_GAMMA)
            for view, points, weight in zip(
                views, feature_landmarks, best.kernel_weights, strict=True
            )
        )
        weights_by_name = dict(zip(sample.arrays, best.kernel_weights.tolist(), strict=True))
        summary = {"kernel_weights": weights_by_name, "losses": losses}
        return FitResult((Hashes(blocks, best.offset),), summary)

    def _validate_problem_size(self, sample: Sample, n_bits: int, landmark_count: int) -> None:
        reason = "each bit needs a training item and a landmark, set by Mfkh(landmarks=...)"
        validate_bit_count(self.name, n_bits, min(self.landmarks, len(sample) - 1), reason)
        value_count = len(sample.arrays) * landmark_count * (len(sample) + landmark_count)
        if value_count > MAX_KERNEL_VALUES:
            raise LimitError(
                f"mfkh would hold {value_count:,} kernel values, but the limit is "
                f"{MAX_KERNEL_VALUES:,}: use fewer landmarks or features"
            )


@dataclass(frozen=True)
class _MfkhSolution:
    kernel_weights: Floats  # μ, (n_features,)
    projections: Floats  # W, (n_landmarks, n_bits)
    offset: Floats  # b, (n_bits,)
    loss: float


@dataclass(frozen=True)
class _MfkhProblem:
    kernels: list[Floats]  # K for each feature, (n_items, n_landmarks)
    penalties: list[Floats]  # λ Q for each feature, (n_landmarks, n_landmarks)
    laplacian: sparse.csr_array  # L

    def fit_projections(self, kernel_weights: Floats, n_bits: int) -> _MfkhSolution:
        """Return the best projections for `kernel_weights`: `n_bits`, or at most K's rank."""
        kernel = _sum_weighted(self.kernels, kernel_weights)
        penalty = _sum_weighted(self.penalties, kernel_weights)
        variances, axes = np.linalg.eigh(np.cov(kernel, rowvar=False, bias=True))
        is_significant = variances > MIN_KERNEL_VARIANCE_RATIO * variances[-1]
        whitening = axes[:, is_significant] / np.sqrt(variances[is_significant])
        cost = kernel.T @ (self.laplacian @ kernel) + penalty
        eigenvalues, eigenvectors = np.linalg.eigh(whitening.T @ cost @ whitening)
        projections = whitening @ eigenvectors[:, :n_bits]
        offset = -kernel.mean(axis=0) @ projections
        return _MfkhSolution(kernel_weights, projections, offset, float(eigenvalues[:n_bits].sum()))

    def fit_kernel_weights(self, solution: _MfkhSolution) -> Floats:
        """Return the best kernel weights for the span of `solution.projections`.

        Outputs whose covariance G differs from I cost tr(G⁻¹ C) once whitened again. Without G, a
        kernel would gain weight merely for having nearly constant values.
        """
        projections = solution.projections
        feature_outputs = np.array([kernel @ projections for kernel in self.kernels])
        penalties = np.array([projections.T @ penalty @ projections for penalty in self.penalties])

        def compute_loss(weights: Floats) -> tuple[float, Floats]:
            outputs = np.tensordot(weights, feature_outputs, 1)
            item_count, n_bits = outputs.shape
            laplacian_outputs = self.laplacian @ outputs
            centred = outputs - outputs.mean(axis=0)
            cost = outputs.T @ laplacian_outputs + np.tensordot(weights, penalties, 1)
            precision = np.linalg.inv(centred.T @ centred / item_count + 1e-9 * np.eye(n_bits))
            whitening_term = centred @ (precision @ cost) / item_count
            output_gradient = (laplacian_outputs - whitening_term) @ precision
            gradient = 2 * np.tensordot(feature_outputs, output_gradient)
            return float(np.vdot(precision, cost)), gradient + np.tensordot(penalties, precision)

        return optimize_on_simplex(compute_loss, solution.kernel_weights)


def _sum_weighted(arrays: list[Floats], weights: Floats) -> Floats:
    return np.asarray(sum(weight * array for weight, array in zip(weights, arrays, strict=True)))


def _compute_kernel(points: Floats, landmarks: Floats) -> Floats:
    """Return the (n_points, n_landmarks) float32 Gaussian kernel, computed in float64."""
    points, landmarks = points.astype(np.float64), landmarks.astype(np.float64)
    values = compute_rbf_kernel(points, landmarks, np.vecdot(landmarks, landmarks), KERNEL_GAMMA)
    return values.astype(np.float32)


def optimize_on_simplex(
    compute_loss: Callable[[Array], tuple[float, Array]], initial_weights: Array
) -> Array:
    """Minimize `compute_loss`, which returns a value and a gradient, over weights ≥ 0 of sum 1."""
    scale = abs(compute_loss(initial_weights)[0]) or 1

    def compute_relative_loss(weights: Array) -> tuple[float, Array]:
        loss, gradient = compute_loss(weights)
        return loss / scale, gradient / scale

    result = minimize(
        compute_relative_loss,
        initial_weights,
        method="slsqp",
        jac=True,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(np.ones(len(initial_weights)), 1, 1),
    )
    weights = np.maximum(result.x, 0)
    return np.asarray(weights / weights.sum())


def _validate_hyperparameters(**hyperparameters: float) -> None:
    for name, value in hyperparameters.items():
        if not (isinstance(value, Real) and MIN_HYPERPARAMETER <= value <= MAX_HYPERPARAMETER):
            raise InputError(f"{name} must be from 1e-6 to 1e6, but is {value!r}")
