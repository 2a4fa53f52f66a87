"""The learners of `auto`. To add one, subclass `Learner` here and list it in `candidates.py`.

Class names and fields appear in `info()["chosen"]`, which is saved, so they may not be renamed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fusedindex.encoding.projection import Block, Hashes
from fusedindex.hashing.linear_algebra import compute_principal_directions
from fusedindex.hashing.masking import mask_weights
from fusedindex.hashing.spaces import MAX_DIRECTIONS, Space, Whitening
from fusedindex.training.auto.classifier import fit_distilled_classifier, fit_label_network
from fusedindex.training.auto.kernel_ridge import compute_targets
from fusedindex.training.auto.latent_classes import infer_class_probabilities
from fusedindex.training.auto.learner import Embedding, Learner, TrainingSet
from fusedindex.training.auto.teacher import MAX_TEACHER_ITEMS
from fusedindex.types import Floats

# The linear learners.
MAX_AXES = 1024
MAX_WIDE_AXES = 448
RANDOM_LAYER_PENALTY = 0.001  # for its encoding time
MAX_COLUMNS_PER_RANDOM_UNIT = 1.5  # with more, a random layer loses too much information

# The classifiers.
NETWORK_PENALTY = -0.015  # it gains most from the items that a fold lacks, and degrades gracefully
MAX_NETWORK_CLASSES = 1024
MIN_NETWORK_ITEMS = 30
MIN_ITEMS_PER_CLASS = 3
MIN_LATENT_CLASS_ITEMS = 100
MIN_LATENT_CLASS_MATCHED_ITEMS = 10

# Softened probabilities let the bits encode an item's next most probable classes too.
DISTILLED_TEMPERATURE_EXPONENT = 0.65  # of the class count
BASE_TEMPERATURE = 3.2  # of a network that is trained on labels
TEMPERATURE_EXPONENT = 0.1  # of its class count: many classes are soft already


@dataclass(frozen=True)
class Principal(Learner):
    """The principal directions of the items."""

    def fit(self, training_set: TrainingSet) -> Embedding:
        views = training_set.views
        columns = training_set.subset.compute_columns(views)
        direction_count = min(_get_max_axes(training_set), MAX_DIRECTIONS)
        directions = compute_principal_directions(columns, direction_count)
        hashes = Hashes((Block(views, directions),), -columns.mean(axis=0) @ directions)
        return training_set.create_embedding(hashes, is_ordered=True)


@dataclass(frozen=True)
class Unlearned(Learner):
    """Random directions. They preserve what training never saw, such as a new rare word."""

    def is_applicable(self, training_set: TrainingSet) -> bool:
        max_rank = min(_get_max_axes(training_set), len(training_set.sample))
        return training_set.column_count > max_rank

    def fit(self, training_set: TrainingSet) -> Embedding:
        shape = training_set.column_count, MAX_DIRECTIONS
        weights = training_set.create_rng().standard_normal(shape, np.float32)
        hashes = Hashes((Block(training_set.views, weights),))
        # Random weights need no masking.
        return Embedding(hashes, training_set.subset.compute_projections([hashes]))


@dataclass(frozen=True)
class Whitened(Learner):
    """The directions along which matching items differ least. They generalize to new classes.

    shrinkage: see `Whitening.compute_directions`.
    n_units: the size of a random hidden layer, or 0 to use the columns directly.
    """

    shrinkage: float
    n_units: int = 0

    @property
    def score_penalty(self) -> float:
        return RANDOM_LAYER_PENALTY if self.n_units else 0.0

    def is_applicable(self, training_set: TrainingSet) -> bool:
        max_columns = MAX_COLUMNS_PER_RANDOM_UNIT * self.n_units
        return not self.n_units or training_set.column_count <= max_columns

    def fit(self, training_set: TrainingSet) -> Embedding:
        cache = training_set.whitening_cache
        if self.n_units not in cache:
            cache[self.n_units] = self._fit_whitening(training_set)
        whitening = cache[self.n_units]
        hashes = whitening.space.create_hashes(whitening.compute_directions(self.shrinkage))
        # Among rare words, the last direction is as informative as the first.
        return training_set.create_embedding(hashes, is_ordered=not training_set.is_wide)

    def _fit_whitening(self, training_set: TrainingSet) -> Whitening:
        views = training_set.views
        columns = training_set.sample.compute_columns(views)
        if self.n_units:
            space = Space.from_random_layer(views, columns, self.n_units, training_set.create_rng())
        else:
            space = Space.from_columns(views, columns, _get_max_axes(training_set))
        return Whitening(space, training_set.labels)


@dataclass(frozen=True)
class Network(Learner):
    """Class probabilities from a network with one hidden layer. It stores no training item.

    Kernel ridge regression teaches it, unless there are so many items that their labels suffice.
    """

    @property
    def score_penalty(self) -> float:
        return NETWORK_PENALTY

    def is_applicable(self, training_set: TrainingSet) -> bool:
        if len(training_set.sample) < MIN_NETWORK_ITEMS:
            return False
        members = training_set.labels.members
        class_sizes = members.sum(axis=0)
        typical_size = np.median(class_sizes[members.indices])
        return bool(
            1 < len(class_sizes) <= MAX_NETWORK_CLASSES and typical_size >= MIN_ITEMS_PER_CLASS
        )

    def predicts_held_out_points(self, training_set: TrainingSet) -> bool:
        return len(training_set.sample) <= MAX_TEACHER_ITEMS

    def fit(self, training_set: TrainingSet) -> Embedding:
        if len(training_set.sample) > MAX_TEACHER_ITEMS and not training_set.is_wide:
            logits = fit_label_network(training_set)
            temperature = BASE_TEMPERATURE / logits.n_outputs**TEMPERATURE_EXPONENT
            return replace(training_set.create_embedding(logits), temperature=temperature)
        return _fit_distilled_embedding(training_set, lambda items: compute_targets(items.labels))


@dataclass(frozen=True)
class Clustered(Learner):
    """As `Network`, for the broad classes that a few pairs suggest: see `latent_classes.py`."""

    @property
    def score_penalty(self) -> float:
        return NETWORK_PENALTY

    def is_applicable(self, training_set: TrainingSet) -> bool:
        return bool(
            len(training_set.sample) >= MIN_LATENT_CLASS_ITEMS
            and training_set.labels.has_match.sum() >= MIN_LATENT_CLASS_MATCHED_ITEMS
            and not training_set.sample.open_set
        )

    def fit(self, training_set: TrainingSet) -> Embedding:
        return _fit_distilled_embedding(training_set, infer_class_probabilities)


def _fit_distilled_embedding(
    training_set: TrainingSet, get_targets: Callable[[TrainingSet], Floats]
) -> Embedding:
    """Fit a classifier to `get_targets` of as many items as its teacher can take."""
    items = training_set.limit_items(MAX_TEACHER_ITEMS)
    logits, held_out_logits = fit_distilled_classifier(items, get_targets(items))
    temperature = logits.n_outputs**DISTILLED_TEMPERATURE_EXPONENT
    if items is not training_set:  # `held_out_logits` lacks some items of the subset
        return replace(training_set.create_embedding(logits), temperature=temperature)
    points = held_out_logits[items.subset_rows]
    return Embedding(mask_weights(logits, items.sample), points, temperature=temperature)


def _get_max_axes(training_set: TrainingSet) -> int:
    return MAX_WIDE_AXES if training_set.is_wide else MAX_AXES
