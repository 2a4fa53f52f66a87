from functools import partial

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax

from fusedindex.matching.labels import Labels
from fusedindex.training.auto.distillation import distil_teacher
from fusedindex.training.auto.label_training import train_on_labels
from fusedindex.training.auto.network import Perceptron, UnitGroup, compute_cross_entropy_errors

GROUPS = [UnitGroup(slice(1, 3), slice(0, 2)), UnitGroup(slice(0, 3), slice(2, 5))]
PARAMETER_SHAPES = [(2, 2), (3, 3), (5,), (5, 4), (4,)]


def unpack_parameters(flat_parameters):
    arrays = np.split(flat_parameters, [4, 13, 18, 38])
    first, second, *others = map(np.reshape, arrays, PARAMETER_SHAPES, strict=True)
    return Perceptron(GROUPS, [first, second], *others)


def compute_outputs(network, inputs, dropout_factors=1):
    groups = zip(network.groups, network.hidden_weights, strict=True)
    products = np.hstack([inputs[:, group.columns] @ weights for group, weights in groups])
    hidden = np.maximum(products + network.hidden_bias, 0) * dropout_factors
    return hidden @ network.output_weights + network.output_bias


def test_the_network_gradients_match_finite_differences(rng):
    inputs = rng.normal(size=(6, 3))
    targets = rng.random((6, 4))
    dropout_factors = rng.integers(2, size=(6, 5)) * 2.0

    def compute_loss(flat_parameters):
        logits = compute_outputs(unpack_parameters(flat_parameters), inputs, dropout_factors)
        return -(targets * log_softmax(logits, axis=1)).sum()

    parameters = rng.normal(size=42)
    compute_errors = partial(compute_cross_entropy_errors, targets)
    network = unpack_parameters(parameters)
    gradients = network.compute_gradients(inputs, compute_errors, dropout_factors)
    actual = np.concatenate([gradient.ravel() for gradient in gradients.arrays])
    assert actual == pytest.approx(approx_fprime(parameters, compute_loss), abs=1e-4)


def test_a_student_reproduces_its_teacher_on_unseen_items(rng):
    def compute_logits(columns):
        return np.c_[50 + 9 * np.sin(columns[:, 0]), 9 * columns[:, 1] * columns[:, 3]]

    columns, unseen_columns = rng.standard_normal((2, 300, 4), np.float32)
    network = distil_teacher(compute_logits, columns, [2, 2], rng)
    expected = compute_logits(unseen_columns)
    errors = compute_outputs(network, unseen_columns) - expected
    assert (np.square(errors).mean(axis=0) < 0.05 * expected.var(axis=0)).all()


def test_training_on_labels_learns_a_nonlinear_boundary(rng):
    columns = rng.standard_normal((2, 400, 2), np.float32)
    labels = (columns.prod(axis=2) > 0).astype(int)
    network = train_on_labels(columns[0], Labels.from_classes(labels[0]).members, rng)
    assert (compute_outputs(network, columns[1]).argmax(axis=1) == labels[1]).mean() > 0.9
