"""Turning a real-valued embedding into bits, with hyperplanes."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fusedindex.encoding.projection import Block, Hashes, apply_softmax
from fusedindex.hashing.linear_algebra import (
    compute_principal_directions,
    draw_rotation,
    fit_itq_rotation,
)
from fusedindex.hashing.ranking import refine_hyperplanes
from fusedindex.matching.labels import Labels
from fusedindex.training.auto.learner import Embedding, Learner, TrainingSet
from fusedindex.training.auto.preprocessing import count_groups
from fusedindex.types import Floats

type Planes = Literal["random", "itq", "refined"]

MAX_ITQ_ITEMS = 2000
ITQ_ITERATIONS = 10

# Refined hyperplanes generalize to new groups only as far as many groups constrain them.
LEARNING_RATE = 0.1
MIN_GROUPS_TO_REFINE = 12
GROUPS_FOR_FULL_LEARNING_RATE = 500
LEARNING_RATE_EXPONENT = 0.4

BIAS_QUANTILES = (0.02, 0.98)  # of a hyperplane's projections: the widest range of its threshold
MAX_FULL_RANGE_RANK = 2  # up to this effective rank, thresholds cover that whole range
MIN_FULL_RANGE_PLANES_PER_DIRECTION = 12  # with fewer, the planes are needed near the centre

# Class probabilities. Flatter ones keep more of an item's less probable classes.
FLAT_TEMPERATURE_FACTOR = 3
LOGIT_ITQ_ITERATIONS = 3  # with more, planes repeat each other
LOGIT_LEARNING_RATE = 0.02
MAX_REFINED_LOGIT_BITS = 128  # of separable classes
MIN_SEPARABLE_CONFIDENCE = 0.96  # the mean probability of an item's most probable class

# The projections that ignore the labels.
UNINFORMATIVE_FEATURE_SCALE = 0.05
MAX_UNSUPERVISED_ITEMS = 2000
MAX_DITHER_DIRECTIONS = 64
MIN_BITS_PER_DITHER_DIRECTION = 4
DITHER_STRENGTH = 0.25  # relative to the standard deviation of the learned projections
FULL_DITHER_BITS = 256  # a shorter code averages less noise away, and gets a weaker dither


@dataclass(frozen=True)
class Binarizer:
    """A way to choose hyperplanes in an embedding.

    planes: random, rotated by ITQ, or refined on a ranking loss. `info()["chosen"]` shows it.
    max_directions: the number of leading outputs of the embedding to use.
    for_new_groups: whether refined planes must generalize to groups outside the training set.
    temperature_factor: for an embedding of logits, multiplies its temperature.
    """

    planes: Planes
    max_directions: int = 128
    for_new_groups: bool = False
    temperature_factor: float = 1

    def is_applicable(self, training_set: TrainingSet) -> bool:
        """Return whether this binarizer should be tried on `training_set`."""
        if not self.for_new_groups:
            return True
        # Among rare words, refined planes would learn only those of the training groups.
        return (
            count_groups(training_set.labels) >= MIN_GROUPS_TO_REFINE and not training_set.is_wide
        )

    def fit_hashes(self, embedding: Embedding, training_set: TrainingSet, n_bits: int) -> Hashes:
        """Return `n_bits` bits of `embedding`, which was fitted to `training_set`."""
        embedding = embedding.truncate_outputs(self.max_directions)
        if embedding.has_logits:
            embedding = embedding.soften_logits(self.temperature_factor * embedding.temperature)
        rng = training_set.create_rng()
        mean = embedding.points.mean(axis=0)
        points = embedding.points - mean
        iteration_count = ITQ_ITERATIONS if self.planes == "itq" else 0
        if self.planes != "random" and embedding.has_logits:
            iteration_count = LOGIT_ITQ_ITERATIONS
        planes = fit_itq_rotation(points[:MAX_ITQ_ITEMS], n_bits, rng, iteration_count)
        if self.planes == "refined":
            rows = training_set.subset_rows
            is_match = training_set.labels.compute_relevance(rows, rows)
            np.fill_diagonal(is_match, False)
            learning_rate = self._get_learning_rate(embedding, training_set)
            planes, bias = refine_hyperplanes(points, is_match, planes, learning_rate, rng)
        elif embedding.has_logits:
            bias = np.zeros(n_bits)  # the dither varies the thresholds
        else:
            bias = _draw_biases(points, planes, rng)
        hashes = embedding.hashes.with_rotation(planes, bias - mean @ planes)
        if not embedding.has_logits:
            return hashes
        # Flatter probabilities are noisier, and need less of a dither.
        spread = float((points @ planes).std()) / self.temperature_factor
        return replace(hashes, dither=_fit_dither(training_set, n_bits, spread))

    def _get_learning_rate(self, embedding: Embedding, training_set: TrainingSet) -> float:
        if embedding.has_logits:
            return LOGIT_LEARNING_RATE
        if not self.for_new_groups:
            return LEARNING_RATE
        group_fraction = min(1, count_groups(training_set.labels) / GROUPS_FOR_FULL_LEARNING_RATE)
        return float(LEARNING_RATE * group_fraction**LEARNING_RATE_EXPONENT)


def choose_logit_binarizer(embedding: Embedding, labels: Labels, n_bits: int) -> Binarizer:
    """Return the binarizer for an embedding whose points are held-out logits.

    A holdout cannot choose for separable classes, since it ranks nearly all its items perfectly.
    """
    if labels.classes is None:
        return Binarizer("refined", temperature_factor=FLAT_TEMPERATURE_FACTOR)
    if apply_softmax(embedding.points).max(axis=1).mean() < MIN_SEPARABLE_CONFIDENCE:
        return Binarizer("itq")
    planes: Planes = "refined" if n_bits <= MAX_REFINED_LOGIT_BITS else "itq"
    return Binarizer(planes, temperature_factor=FLAT_TEMPERATURE_FACTOR)


@dataclass(frozen=True)
class _Unsupervised(Learner):
    """At most `direction_count` principal directions of all features, partly whitened."""

    direction_count: int

    def fit(self, training_set: TrainingSet) -> Embedding:
        views = training_set.preprocessing.views
        is_informative = np.array([view in training_set.views for view in views])
        widths = [len(view.centre) for view in views]
        scale = np.where(is_informative, 1, UNINFORMATIVE_FEATURE_SCALE).repeat(widths)
        items = training_set.sample.take_rows(training_set.subset_rows[:MAX_UNSUPERVISED_ITEMS])
        columns = items.compute_columns(views) * scale.astype(np.float32)
        mean = columns.mean(axis=0)
        columns -= mean
        directions = compute_principal_directions(columns, self.direction_count)
        directions /= np.sqrt((columns @ directions).std(axis=0))
        block = Block(views, scale[:, None] * directions)
        return training_set.create_embedding(Hashes((block,), -mean @ directions))


def fit_unsupervised_hashes(training_set: TrainingSet, n_bits: int) -> Hashes:
    """Return `n_bits` uncorrelated bits that ignore the labels, to distinguish a class's items."""
    rng = training_set.create_rng()
    embedding = training_set.get_embedding(_Unsupervised(n_bits))
    planes = draw_rotation(embedding.points.shape[1], n_bits, rng)
    return embedding.hashes.with_rotation(planes, _draw_biases(embedding.points, planes, rng))


def _fit_dither(training_set: TrainingSet, n_bits: int, projection_spread: float) -> Hashes:
    """Return unsupervised projections to add to ones of `projection_spread`.

    They decide the bits of which the class probabilities are unsure. So the Hamming distance tracks
    the probabilities' dot product and not their angle.
    """
    direction_count = min(MAX_DITHER_DIRECTIONS, n_bits // MIN_BITS_PER_DITHER_DIRECTION + 1)
    embedding = training_set.get_embedding(_Unsupervised(direction_count))
    rng = np.random.default_rng(training_set.seed + 1)  # independent of the planes
    planes = draw_rotation(embedding.points.shape[1], n_bits, rng)
    strength = DITHER_STRENGTH * min(n_bits / FULL_DITHER_BITS, 1)
    planes *= strength * projection_spread / (float((embedding.points @ planes).std()) + 1e-20)
    return replace(embedding.hashes, rotation=planes, bias=0.0)


def _draw_biases(points: Floats, planes: Floats, rng: np.random.Generator) -> Floats:
    """Return a bias for each of the (n_directions, n_bits) `planes`.

    Planes that all pass through the centre could split a line into only two parts. The higher the
    effective rank of the centred `points`, the nearer to the centre the planes stay.
    """
    n_bits = planes.shape[1]
    scatter = (points.T @ points).astype(np.float64)
    effective_rank = max(np.trace(scatter) ** 2 / (np.square(scatter).sum() + 1e-300), 1)
    low, high = _compute_column_quantiles(points @ planes, BIAS_QUANTILES)
    positions = (rng.permutation(n_bits) + 0.5) / n_bits
    rank_factor = min(1, MAX_FULL_RANGE_RANK / effective_rank)
    plane_factor = min(1, n_bits / (MIN_FULL_RANGE_PLANES_PER_DIRECTION * effective_rank))
    return np.asarray(-(low + positions * (high - low)) * (rank_factor * plane_factor))


def _compute_column_quantiles(values: Floats, quantiles: tuple[float, ...]) -> list[Floats]:
    """Return exactly `np.quantile(values, quantiles, axis=0)` for finite `values`.

    A vectorized sort is faster than the selection in `np.quantile`, which then only interpolates.
    """
    sorted_columns = values.T.copy()
    sorted_columns.sort(axis=1)
    results = []
    for quantile in quantiles:
        rank, fraction = divmod((len(values) - 1) * quantile, 1)
        neighbours = sorted_columns[:, int(rank) : int(rank) + 2]
        results.append(np.quantile(neighbours, [fraction], axis=1)[0])
    return results
