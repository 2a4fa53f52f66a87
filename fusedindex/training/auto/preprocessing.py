"""Choosing each feature's transform, column scaling and weight."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.optimize import minimize

from fusedindex import parallel
from fusedindex.encoding.projection import View, compute_row_norms, compute_squared_distances
from fusedindex.hashing.ranking import compute_ranking_loss
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels
from fusedindex.training.auto.fused_kernel import FusedKernel
from fusedindex.training.auto.kernel_ridge import DEFAULT_RIDGE, compute_targets, solve_ridge
from fusedindex.training.evaluator import MIN_COSINE_COLUMNS, RankingEvaluator
from fusedindex.training.sampling import sample_rows
from fusedindex.types import Bits, Floats, Rows

PROBE_ITEM_COUNT = 1000
SIGNIFICANCE_Z_SCORE = 4

# With labels.
MIN_MATCHED_ITEMS = 20
MAX_QUERY_COUNT = 250
DISTANCE_SCALES = (1, 3, 9)  # at which a view's ranking loss is evaluated
# The penalty on unequal feature weights is the first, plus the second divided by the group count.
MIN_WEIGHT_PENALTY = 0.003
SINGLE_GROUP_WEIGHT_PENALTY = 0.5
LOG_WEIGHT_BOUNDS = (-8.0, 5.0)
MAX_ITERATIONS = 20

# For a classifier.
MAX_CLASSIFIED_ITEMS = 500
MIN_LINEAR_COLUMNS = 512
MAX_LINEAR_DENSITY = 0.1  # the fraction of a feature's values that are not zero
MAX_NONLINEAR_COLUMNS = 6144  # over all features
LINEAR_RIDGE = 0.5

# Without labels.
MAX_SPARSE_DENSITY = 0.3  # the fraction of a feature's values that are not zero
MAX_LENGTH_VARIATION = 0.02  # the coefficient of variation up to which items have equal lengths
DOMINANT_COLUMN_COUNT = 8  # the columns with the largest spreads
MIN_SPREAD_RATIO = 0.1  # of the smallest spread among those


@dataclass(frozen=True)
class Preprocessing:
    """How the learners see the features.

    views: one for each feature. Their mean squared lengths are the weights, and sum to 1.
    informative_features: those in which matches are significantly nearer than non-matches.
    """

    views: tuple[View, ...]
    informative_features: tuple[str, ...]

    @staticmethod
    def from_weights(views: Sequence[View], weights: Floats, is_informative: Bits) -> Preprocessing:
        """Scale `views`, of mean squared length 1, in proportion to `weights`."""
        factors = np.sqrt(weights / weights.sum()).tolist()
        return Preprocessing(
            tuple(view.scale_columns(factor) for view, factor in zip(views, factors, strict=True)),
            tuple(view.feature for view in compress(views, is_informative)),
        )


def fit_preprocessing(
    sample: Sample, rng: np.random.Generator, *, for_classifier: bool = False
) -> Preprocessing:
    """Learn the views and their weights. With too few matches in `sample`, weights are equal.

    for_classifier: choose each view by a kernel classifier's loss, and not by a ranking loss.
    """
    labels = sample.labels
    if labels is None or labels.has_match.sum() < MIN_MATCHED_ITEMS:
        default_views = [_fit_unsupervised_view(sample, name) for name in sample.arrays]
        count = len(default_views)
        return Preprocessing.from_weights(default_views, np.ones(count), np.ones(count, bool))

    rows = sample_rows(len(sample), labels, PROBE_ITEM_COUNT, rng)
    evaluator = RankingEvaluator.from_labels(labels.take(rows), MAX_QUERY_COUNT, rng)
    classified_rows = rng.permutation(len(rows))[:MAX_CLASSIFIED_ITEMS] if for_classifier else None

    def select_view(feature: str) -> tuple[View, Floats]:
        """Return the best view of `feature`, and its (n_queries, n_rows) squared distances."""
        views = _list_candidate_views(sample, feature)
        array = sample.arrays[feature][rows]

        def compute_distances(view: View) -> Floats:
            points = view.compute_columns(array)
            return compute_squared_distances(points[evaluator.query_rows], points)

        if classified_rows is None:
            losses = [_compute_view_loss(evaluator, compute_distances(view)) for view in views]
        else:
            losses = _compute_classification_losses(sample, rows[classified_rows], views)
        best_view = views[int(np.argmin(losses))]
        return best_view, compute_distances(best_view)

    results = parallel.run_jobs(select_view, list(sample.arrays), sample.threads)
    views, distances = zip(*results, strict=True)
    if len(views) == 1:
        return Preprocessing.from_weights(views, np.ones(1), np.ones(1, bool))
    is_informative = np.array([_is_informative(evaluator, matrix) for matrix in distances])
    if not is_informative.any():
        is_informative[:] = True
    weights = np.zeros(len(views))
    weights[is_informative] = _fit_feature_weights(
        evaluator, np.stack(distances)[is_informative], count_groups(labels)
    )
    # An uninformative feature may still help in combination, which a classifier tries.
    weights[~is_informative] = weights[is_informative].mean()
    return Preprocessing.from_weights(views, weights, is_informative)


def count_groups(labels: Labels) -> int:
    """Return the number of `labels` that at least two items share."""
    return int(np.count_nonzero(labels.members.sum(axis=0) > 1))


def find_linear_features(sample: Sample, views: Sequence[View]) -> Bits:
    """Mark the `views` that a classifier reads linearly: word counts, and the very widest."""
    widths = np.array([len(view.centre) for view in views])
    is_linear = widths > MIN_LINEAR_COLUMNS
    for index in np.flatnonzero(is_linear).tolist():
        array = sample.arrays[views[index].feature]
        probe = array[:: len(array) // PROBE_ITEM_COUNT + 1]
        is_linear[index] = np.count_nonzero(probe) < probe.size * MAX_LINEAR_DENSITY
    order = np.argsort(widths, kind="stable")
    is_linear[order] |= np.cumsum((widths * ~is_linear)[order]) > MAX_NONLINEAR_COLUMNS
    return is_linear


def _compute_classification_losses(sample: Sample, rows: Rows, views: list[View]) -> list[float]:
    """Return the leave-one-out loss of the items at `rows` under each of one feature's `views`."""
    assert sample.labels is not None
    targets = compute_targets(sample.labels.take(rows))
    array = sample.arrays[views[0].feature][rows]
    is_linear = find_linear_features(sample, views[:1])
    losses = []
    for view in views:
        features = [view.compute_columns(array)]
        kernel = FusedKernel.from_shares(features, is_linear, np.ones(1))
        ridge = LINEAR_RIDGE if is_linear[0] else DEFAULT_RIDGE
        losses.append(solve_ridge(kernel.compute_matrix(features, features), targets, ridge).loss)
    return losses


def _list_candidate_views(sample: Sample, feature: str) -> list[View]:
    """Return views with and without each of: a square root, column scaling, and unit length."""
    views = []
    for view in (sample.fit_view(feature), sample.fit_view(feature, "sqrt")):
        if view.scale.any():
            views += [view, _remove_column_scaling(view)]
    if len(views[0].centre) >= MIN_COSINE_COLUMNS:
        views += [replace(view, length=1.0) for view in views]
    return views


def _remove_column_scaling(view: View) -> View:
    return _replace_column_scaling(view, np.ones(len(view.scale)))


def _replace_column_scaling(view: View, scale: Floats) -> View:
    """Scale the standardising `view` in proportion to `scale`, at a mean squared length of 1."""
    is_used = view.scale > 0
    rms_length = np.sqrt(np.mean(np.square(scale[is_used] / view.scale[is_used])))
    return replace(view, scale=scale * is_used / rms_length)


def _fit_unsupervised_view(sample: Sample, feature: str) -> View:
    """Standardise the columns of `feature` that differ in units, without amplifying noise."""
    view = sample.fit_view(feature)
    probe = sample.arrays[feature][:: len(sample) // PROBE_ITEM_COUNT + 1]
    if sample.keeps_features and probe.shape[1] > 1:  # the scorer's cosine is of the raw values
        item_lengths = compute_row_norms(probe.astype(np.float64))
        if item_lengths.std() > MAX_LENGTH_VARIATION * item_lengths.mean():
            unit_view = sample.fit_view(feature, "unit")
            view = unit_view if unit_view.scale.any() else view
        return _remove_column_scaling(view)
    if np.count_nonzero(probe) < probe.size * MAX_SPARSE_DENSITY:
        return _remove_column_scaling(view)  # these are counts: a rare column has no other unit

    is_used = view.scale > 0
    spreads = np.divide(1, view.scale, out=np.zeros(len(is_used)), where=is_used)
    dominant_count = min(DOMINANT_COLUMN_COUNT, (is_used.sum() + 1) // 2)
    dominant_columns = np.argsort(-spreads)[:dominant_count]
    min_spread = MIN_SPREAD_RATIO * spreads[dominant_columns[-1]]
    # A low-variance column that correlates with a dominant one is a measurement in a larger unit.
    columns = view.compute_columns(probe) * is_used.sum() ** 0.5
    correlations = np.abs(columns[:, dominant_columns].T @ columns).max(axis=0) / len(probe)
    is_measurement = is_used & (correlations > SIGNIFICANCE_Z_SCORE / len(probe) ** 0.5)
    spreads = np.where(is_measurement, spreads, np.maximum(spreads, min_spread))
    return _replace_column_scaling(view, 1 / spreads)


def _is_informative(evaluator: RankingEvaluator, distances: Floats) -> bool:
    """Return whether matches have significantly smaller `distances`, (n_queries, n_items)."""

    def compute_means(mask: Bits) -> Floats:
        return np.asarray((distances * mask).sum(axis=1) / np.maximum(mask.sum(axis=1), 1))

    margins = compute_means(evaluator.is_non_match) - compute_means(evaluator.is_match)
    return bool(margins.mean() > SIGNIFICANCE_Z_SCORE * margins.std() / np.sqrt(len(margins)))


def _compute_view_loss(evaluator: RankingEvaluator, distances: Floats) -> float:
    """Return the ranking loss of `distances` at the best of `DISTANCE_SCALES`."""
    return min(
        compute_ranking_loss(-scale * distances, evaluator.is_match, evaluator.is_non_match)[0]
        for scale in DISTANCE_SCALES
    )


def _fit_feature_weights(
    evaluator: RankingEvaluator, distances: Floats, group_count: int
) -> Floats:
    """Return the weights for which the sum of `distances` has the least ranking loss.

    distances: (n_features, n_queries, n_items).
    group_count: a low one keeps the weights closer together, because few groups say little about
        new ones.
    """
    feature_count = len(distances)
    flat_distances = distances.reshape(feature_count, -1)
    penalty = MIN_WEIGHT_PENALTY + SINGLE_GROUP_WEIGHT_PENALTY / group_count

    def compute_loss(log_weights: Floats) -> tuple[float, Floats]:
        weights = np.exp(log_weights)
        deviations = log_weights - log_weights.mean()
        scores = -(weights.astype(np.float32) @ flat_distances).reshape(distances.shape[1:])
        scores[np.arange(len(scores)), evaluator.query_rows] = -np.inf
        loss, score_gradient = compute_ranking_loss(
            scores, evaluator.is_match, evaluator.is_non_match
        )
        gradient = -weights * (flat_distances @ score_gradient.ravel())
        return loss + penalty * float(deviations @ deviations), gradient + 2 * penalty * deviations

    result = minimize(
        compute_loss,
        np.zeros(feature_count),
        jac=True,
        bounds=[LOG_WEIGHT_BOUNDS] * feature_count,
        options={"maxiter": MAX_ITERATIONS},
    )
    return np.asarray(np.exp(result.x))
