"""Fitting a classifier that holds no training item: a network, and a linear map of word counts."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from fusedindex.encoding.projection import Block, Hashes, View
from fusedindex.hashing.sample import split_columns
from fusedindex.training.auto.distillation import distil_teacher
from fusedindex.training.auto.fused_kernel import CONSTANT_TERM, FusedKernel
from fusedindex.training.auto.label_training import train_on_labels
from fusedindex.training.auto.learner import TrainingSet
from fusedindex.training.auto.network import Perceptron
from fusedindex.training.auto.teacher import KernelInputs, fit_teacher, select_teacher_views
from fusedindex.types import Floats


class Classifier(NamedTuple):
    """A map from features to calibrated logits.

    held_out_logits: (n_items, n_classes), the teacher's for each item, had it been left out.
    """

    hashes: Hashes
    held_out_logits: Floats


def fit_distilled_classifier(training_set: TrainingSet, targets: Floats) -> Classifier:
    """Fit kernel ridge regression to the (n_items, n_classes) `targets`, and distil it.

    The terms of the linear features are kept exactly, and a network approximates the others.
    """
    inputs, kernel, (coefficients, held_out_logits, _) = fit_teacher(training_set, targets)
    blocks: list[Block] = []
    for index in np.flatnonzero(inputs.is_linear):
        factor = kernel.weights[index] / kernel.variances[index]
        weights = factor * (inputs.features[index].T @ coefficients)
        blocks.append(Block((inputs.views[index],), weights))
    if inputs.is_linear.all():  # then the joint kernel is constant
        offset: Floats | float = (CONSTANT_TERM + kernel.joint_weight) * coefficients.sum(axis=0)
    else:
        rng = _create_secret_generator(training_set)
        nonlinear_inputs = inputs.select_views(~inputs.is_linear)
        student = _fit_student(nonlinear_inputs, kernel.drop_linear_features(), coefficients, rng)
        blocks += student.blocks
        offset = student.offset
    return Classifier(Hashes(tuple(blocks), offset), held_out_logits)


def fit_label_network(training_set: TrainingSet) -> Hashes:
    """Return the logits of a network that is trained on the labels themselves."""
    views = select_teacher_views(training_set)
    columns = training_set.sample.compute_columns(views)
    # The network can weight features itself, so their weights are reduced to their square roots.
    probe = columns[training_set.subset_rows]
    weights = [np.square(feature).sum() + 1e-20 for feature in split_columns(probe, views)]
    scale = np.repeat(np.power(weights, -0.25), [len(view.centre) for view in views])
    scale /= np.sqrt(np.square(probe * scale).mean()) + 1e-20
    columns *= scale.astype(np.float32)
    rng = _create_secret_generator(training_set)
    return _create_hashes(train_on_labels(columns, training_set.labels.members, rng), views, scale)


def _create_secret_generator(training_set: TrainingSet) -> np.random.Generator:
    """Return a generator that does not follow from the stored seed.

    Known initial weights could be subtracted from a network's, leaving a combination of the items.
    """
    return training_set.sample.create_noise_generator(f"network {training_set.seed}")


def _fit_student(
    inputs: KernelInputs, kernel: FusedKernel, coefficients: Floats, rng: np.random.Generator
) -> Hashes:
    """Return a network for `kernel matrix @ coefficients`."""
    widths = [len(view.centre) for view in inputs.views]
    scale = np.repeat(np.sqrt(widths / kernel.variances), widths).astype(np.float32)
    columns = np.hstack(inputs.features) * scale

    def compute_logits(scaled_columns: Floats) -> Floats:
        features = split_columns(scaled_columns / scale, inputs.views)
        return kernel.compute_matrix(features, inputs.features) @ coefficients

    network = distil_teacher(compute_logits, columns, widths, rng)
    return _create_hashes(network, inputs.views, scale * columns.any(axis=0))


def _create_hashes(network: Perceptron, views: tuple[View, ...], input_scale: Floats) -> Hashes:
    """Return the outputs of `network`, whose inputs are the columns of `views` x `input_scale`."""
    starts = np.cumsum([0, *(len(view.centre) for view in views)])
    blocks = []
    for (columns, units), weights in zip(network.groups, network.hidden_weights, strict=True):
        group_views = tuple(compress(views, (columns.start <= starts) & (starts < columns.stop)))
        hidden = np.vstack([input_scale[columns, None] * weights, network.hidden_bias[units]])
        blocks.append(Block(group_views, network.output_weights[units], hidden=hidden))
    return Hashes(tuple(blocks), network.output_bias)
