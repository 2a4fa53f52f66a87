"""Fitting the teacher, a kernel ridge regression, to a training set."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from fusedindex.encoding.projection import View
from fusedindex.hashing.sample import Sample
from fusedindex.training.auto.fused_kernel import FusedKernel
from fusedindex.training.auto.kernel_ridge import (
    Hyperparameters,
    RidgeSolution,
    compute_targets,
    solve_ridge,
    tune_hyperparameters,
)
from fusedindex.training.auto.learner import TrainingSet
from fusedindex.training.auto.preprocessing import find_linear_features
from fusedindex.types import Bits, Floats, Rows

MAX_TEACHER_ITEMS = 8000  # its time is cubic in them, and its memory quadratic
MAX_TUNING_ITEMS = 700
RIDGE_FACTOR = 0.5  # ranking is best with less than the ridge of the least cross-entropy
MIN_LOSS_REDUCTION = 0.02  # for which features that are uninformative by themselves are included


@dataclass(frozen=True, eq=False)
class KernelInputs:
    """The `views` that a kernel compares, and each one's (n_items, n_columns) columns."""

    views: tuple[View, ...]
    features: list[Floats]
    is_linear: Bits

    @staticmethod
    def from_sample(
        sample: Sample, views: tuple[View, ...], rows: Rows | None = None
    ) -> KernelInputs:
        """Return the inputs for the items at `rows`, or for all.

        Rare columns are zero, since a weight for one would disclose the items that fill it.
        """
        items = sample if rows is None else sample.take_rows(rows)
        features = [items.compute_columns((view,)) for view in views]
        for view, columns in zip(views, features, strict=True):
            columns[:, sample.rare_columns[view.feature]] = 0
        return KernelInputs(views, features, find_linear_features(sample, views))

    def select_views(self, mask: Bits) -> KernelInputs:
        views, features = compress(self.views, mask), compress(self.features, mask)
        return KernelInputs(tuple(views), list(features), self.is_linear[mask])

    def take_rows(self, rows: Rows) -> KernelInputs:
        return replace(self, features=[columns[rows] for columns in self.features])

    def create_kernel(self, shares: Floats | None = None) -> FusedKernel:
        """Return the untuned kernel. The default `shares` of the features are equal."""
        shares = np.ones(len(self.views)) if shares is None else shares
        return FusedKernel.from_shares(self.features, self.is_linear, shares)


class Teacher(NamedTuple):
    """A fitted regression. Its `inputs` are the training items, so it must never be stored."""

    inputs: KernelInputs
    kernel: FusedKernel
    solution: RidgeSolution


def fit_teacher(training_set: TrainingSet, targets: Floats) -> Teacher:
    """Tune on some of the items, and regress the (n_items, n_classes) `targets` of all."""
    rows = training_set.subset_rows[:MAX_TUNING_ITEMS]
    views, (kernel, ridge, _) = _tune_teacher(training_set, rows, targets[rows])
    inputs = KernelInputs.from_sample(training_set.sample, views)
    matrix = kernel.compute_matrix(inputs.features, inputs.features)
    return Teacher(inputs, kernel, solve_ridge(matrix, targets, RIDGE_FACTOR * ridge))


def select_teacher_views(training_set: TrainingSet) -> tuple[View, ...]:
    """Return the views that a teacher of the labels would read."""
    if training_set.views == training_set.preprocessing.views:
        return training_set.views
    rows = training_set.subset_rows[:MAX_TUNING_ITEMS]
    return _tune_teacher(training_set, rows, compute_targets(training_set.labels.take(rows)))[0]


def _tune_teacher(
    training_set: TrainingSet, rows: Rows, targets: Floats
) -> tuple[tuple[View, ...], Hyperparameters]:
    """Return the views to use and their hyperparameters, for the `targets` of the items at `rows`.

    A feature that is uninformative by itself may still be informative in a combination.
    """
    all_views = training_set.preprocessing.views
    all_inputs = KernelInputs.from_sample(training_set.sample, all_views, rows)
    is_informative = np.array([view in training_set.views for view in all_views])
    inputs = all_inputs.select_views(is_informative)
    hyperparameters, loss = tune_hyperparameters(inputs.create_kernel(), inputs.features, targets)
    if not is_informative.all():
        kernel = all_inputs.create_kernel()
        all_hyperparameters, all_loss = tune_hyperparameters(kernel, all_inputs.features, targets)
        if all_loss < loss - MIN_LOSS_REDUCTION:
            return all_views, all_hyperparameters
    return inputs.views, hyperparameters
