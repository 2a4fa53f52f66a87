"""Inferring the classes that a few pairs were drawn from, with the help of the unlabelled items.

The matches give a metric. All items are clustered in it, at several numbers of clusters, and each
clustering is scored by the likelihood of held-out matches. The best are refined by self-training.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, ward
from scipy.cluster.vq import vq
from scipy.linalg import eigh

from fusedindex.encoding.projection import apply_softmax
from fusedindex.hashing.graphs import build_neighbour_graph
from fusedindex.hashing.linear_algebra import compute_inverse_root, compute_principal_directions
from fusedindex.hashing.spaces import compute_class_means
from fusedindex.matching.labels import Labels
from fusedindex.training.auto.kernel_ridge import find_best_scale
from fusedindex.training.auto.learner import TrainingSet
from fusedindex.training.auto.teacher import KernelInputs
from fusedindex.training.evaluator import normalize_rows
from fusedindex.types import Floats, Rows

# The kernel's principal components.
MAX_LANDMARK_COUNT = 1200
LANDMARK_RIDGE = 1e-3
MAX_COMPONENT_COUNT = 512

# The metric.
METRIC_DIMENSION = 128
INITIAL_METRIC_RIDGE = 0.2  # added to the matches' scatter
METRIC_RIDGE = 0.1
NEIGHBOUR_COUNT = 6  # together these count as much as the matches

# The clusterings.
MAX_CLUSTERED_ITEMS = 4000
MAX_CLASS_COUNT = 256
MIN_ITEMS_PER_CLASS = 4  # on average
CLASS_COUNT_RATIO = 1.25  # between successive clusterings
ENSEMBLE_SIZE = 4
MAX_TOTAL_CLASS_COUNT = 384
LIKELIHOOD_TEMPERATURE = 0.2  # by which a mean log-likelihood becomes a weight in the ensemble

# Self-training.
ITERATION_COUNT = 4
MIN_ITEMS_PER_REFINED_CLASS = 16  # a smaller class vanishes when one of its groups is left out
RIDGE = 0.5
UNMATCHED_ITEM_WEIGHT = 0.4
MAX_HELD_OUT_GROUP_SIZE = 8  # the items of a larger group are left out singly
MAX_LIKELIHOOD_LOSS = 0.1
MAX_LEVERAGE = 0.9
FALSE_MATCH_RATE = 0.01
MAX_SCORED_MATCHES = 2000


class _Clustering(NamedTuple):
    """probabilities: (n_items, n_classes). likelihood: the mean log-ratio of held-out matches."""

    probabilities: Floats
    likelihood: float


def infer_class_probabilities(training_set: TrainingSet) -> Floats:
    """Return (n_items, n_classes) probabilities: the classes of several clusterings, side by side.

    The groups of `training_set.labels` are taken for fragments of the classes.
    """
    rng = training_set.create_rng()
    groups = np.unique(training_set.labels.groups, return_inverse=True)[1]
    matches = _chain_groups(groups, rng)
    components = _compute_kernel_components(training_set)
    points = _learn_metric(components, matches)
    members = Labels.from_classes(groups).members
    group_points = normalize_rows(compute_class_means(members, points))[groups]

    model = _SelfTrainer.from_components(components, members, matches[:MAX_SCORED_MATCHES])
    clustered_rows = training_set.subset_rows[:MAX_CLUSTERED_ITEMS]
    tree = ward(group_points[clustered_rows])
    clusterings = []
    for class_count in _list_class_counts(len(groups)):
        clusters = Labels.from_classes(fcluster(tree, class_count, "maxclust"))
        centroids = compute_class_means(clusters.members, group_points[clustered_rows])
        classes = Labels.from_classes(vq(group_points, centroids, check_finite=False)[0])
        clusterings.append(model.score_clustering(classes.members.toarray()))

    clusterings.sort(key=lambda clustering: -clustering.likelihood)
    totals = np.cumsum([clustering.probabilities.shape[1] for clustering in clusterings])
    size = min(ENSEMBLE_SIZE, int(np.count_nonzero(totals <= MAX_TOTAL_CLASS_COUNT)))
    ensemble = [model.refine_clustering(clustering) for clustering in clusterings[:size]]
    likelihoods = np.array([[clustering.likelihood for clustering in ensemble]])
    weights = apply_softmax(likelihoods / LIKELIHOOD_TEMPERATURE)[0].tolist()
    return np.hstack(
        [weight * member.probabilities for weight, member in zip(weights, ensemble, strict=True)]
    )


def _chain_groups(groups: Rows, rng: np.random.Generator) -> Rows:
    """Return shuffled (n_matches, 2) rows that join the items of each group in a random chain."""
    order = np.lexsort((rng.random(len(groups)), groups))
    is_match = np.diff(groups[order]) == 0
    return rng.permutation(np.c_[order[:-1], order[1:]][is_match])


def _compute_kernel_components(training_set: TrainingSet) -> Floats:
    """Return the items' centred kernel principal components, at a mean squared length of 1."""
    inputs = KernelInputs.from_sample(training_set.sample, training_set.views)
    kernel = inputs.create_kernel(np.sqrt(inputs.create_kernel().variances))
    landmark_rows = training_set.subset_rows[:MAX_LANDMARK_COUNT]
    matrix = kernel.compute_matrix(inputs.features, inputs.take_rows(landmark_rows).features)
    points = matrix @ compute_inverse_root(matrix[landmark_rows], LANDMARK_RIDGE, np.float32)
    points -= points.mean(axis=0)
    components = points @ compute_principal_directions(points, MAX_COMPONENT_COUNT)
    return np.asarray(components / np.sqrt(np.vecdot(components, components).mean()))


def _learn_metric(components: Floats, matches: Rows) -> Floats:
    """Return unit vectors, in the directions in which matches and nearest neighbours agree."""
    total_scatter = components.T @ components
    identity = np.eye(len(total_scatter), dtype=np.float32)

    def compute_scatter(left_rows: Rows, right_rows: Rows) -> Floats:
        differences = components[left_rows] - components[right_rows]
        return np.asarray(differences.T @ differences / 2)

    def embed_items(within_scatter: Floats) -> Floats:
        ratios, directions = eigh(total_scatter, within_scatter, check_finite=False)
        leading = slice(-METRIC_DIMENSION, None)
        scaled_directions = directions[:, leading] * np.sqrt(np.abs(ratios[leading]))
        return normalize_rows(components @ scaled_directions)

    match_scatter = compute_scatter(*matches.T)
    points = embed_items(match_scatter + INITIAL_METRIC_RIDGE * identity)
    graph = build_neighbour_graph(points, NEIGHBOUR_COUNT, use_heat_kernel=False)
    edges = sparse.triu(graph).nonzero()
    neighbour_scatter = compute_scatter(*edges) * (len(matches) / len(edges[0]))
    return embed_items(match_scatter + neighbour_scatter + METRIC_RIDGE * identity)


def _list_class_counts(item_count: int) -> list[int]:
    max_count = min(MAX_CLASS_COUNT, item_count // MIN_ITEMS_PER_CLASS)
    step_count = int(np.log(max_count / 2) / np.log(CLASS_COUNT_RATIO)) + 1
    return sorted({round(count) for count in np.geomspace(2, max_count, step_count).tolist()})


@dataclass(frozen=True, eq=False)
class _SelfTrainer:
    """Ridge regression that predicts each item's class without the item's group.

    whitened: (n_items, n_components), such that the hat matrix is `whitened @ weighted.T`.
    leverages: (n_items, 1), the sum of that matrix's row over the items that are left out.
    members: (n_items, n_groups) 0/1.
    """

    whitened: Floats
    weighted: Floats
    leverages: Floats
    members: sparse.csr_array
    matches: Rows

    @staticmethod
    def from_components(
        components: Floats, members: sparse.csr_array, matches: Rows
    ) -> _SelfTrainer:
        group_sizes = (members @ members.sum(axis=0))[:, None]
        weights = np.where(group_sizes > 1, 1, UNMATCHED_ITEM_WEIGHT).astype(np.float32)
        whitened = components @ compute_inverse_root(
            (weights * components).T @ components, RIDGE, np.float32
        )
        weighted = weights * whitened
        is_small = group_sizes <= MAX_HELD_OUT_GROUP_SIZE
        held_out_sums = np.where(is_small, members @ (members.T @ weighted), weighted)
        leverages = np.vecdot(whitened, held_out_sums).clip(0, MAX_LEVERAGE)[:, None]
        return _SelfTrainer(whitened, weighted, leverages, members, matches)

    def score_clustering(self, probabilities: Floats) -> _Clustering:
        predictions = self._predict_held_out(probabilities, self.matches.T.ravel())
        return _Clustering(probabilities, self._calibrate_predictions(predictions)[1])

    def refine_clustering(self, clustering: _Clustering) -> _Clustering:
        """Alternate between predicting each item, and pooling the evidence within each group."""
        probabilities = clustering.probabilities
        item_count, class_count = probabilities.shape
        if item_count < MIN_ITEMS_PER_REFINED_CLASS * class_count:
            return clustering
        for _ in range(ITERATION_COUNT):
            predictions = self._predict_held_out(probabilities, np.arange(item_count))
            scale = self._calibrate_predictions(predictions[self.matches.T.ravel()])[0]
            log_priors = np.log(probabilities.mean(axis=0) + 1e-6)
            group_logits = self.members.T @ (scale * predictions - log_priors) + log_priors
            probabilities = self.members @ apply_softmax(group_logits)
        refined = self.score_clustering(probabilities)
        # A large group's pooled evidence can move it into the wrong class.
        has_diverged = refined.likelihood < clustering.likelihood - MAX_LIKELIHOOD_LOSS
        return clustering if has_diverged else refined

    def _predict_held_out(self, probabilities: Floats, rows: Rows) -> Floats:
        deviations = probabilities - probabilities.mean(axis=0)
        predictions = self.whitened[rows] @ (self.weighted.T @ deviations)
        leverages = self.leverages[rows]
        return np.asarray((predictions - leverages * deviations[rows]) / (1 - leverages))

    @staticmethod
    def _calibrate_predictions(predictions: Floats) -> tuple[float, float]:
        """Return the scale at which matches are likeliest, and their mean log-likelihood ratio.

        predictions: (2 * n_matches, n_classes), of the matches' left and then right items.
        """

        def compute_loss(scale: float) -> float:
            probabilities = apply_softmax(scale * predictions)
            left, right = np.split(probabilities, 2)
            ratios = np.vecdot(left, right / probabilities.mean(axis=0))
            return -float(np.log(ratios + FALSE_MATCH_RATE).mean())

        scale, loss = find_best_scale(compute_loss)
        return scale, -loss
