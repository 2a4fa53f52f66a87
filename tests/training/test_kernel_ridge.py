"""The teacher agrees with its definition, with scikit-learn, and with finite differences."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from fusedindex.training.auto.fused_kernel import CONSTANT_TERM, FusedKernel
from fusedindex.training.auto.kernel_ridge import (
    Hyperparameters,
    compute_leave_one_out_loss,
    solve_ridge,
    tune_hyperparameters,
)

CLASSES = np.arange(45) % 3
TARGETS = np.eye(3, dtype=np.float32)[CLASSES]
KERNEL = FusedKernel(
    is_linear=np.array([False, True, False]),
    variances=np.array([6.0, 9.0, 4.0]),
    weights=np.array([0.5, 0.2, 0.9]),
    gamma=0.7,
    joint_weight=0.4,
    joint_gammas=np.array([0.3, 5.0, 1.1]),
)


@pytest.fixture
def features(rng):
    return [
        (rng.normal(size=(3, width))[CLASSES] + rng.normal(size=(45, width))).astype(np.float32)
        for width in (3, 5, 2)
    ]


def test_the_kernel_matches_its_definition(features):
    first, third = (cdist(features[i], features[i], "sqeuclidean") for i in (0, 2))
    expected = (
        CONSTANT_TERM
        + 0.5 / (1 + 0.7 * first / 6)
        + 0.2 * features[1] @ features[1].T / 9
        + 0.9 / (1 + 0.7 * third / 4)
        + 0.4 / (1 + 0.3 * first / 6 + 1.1 * third / 4)
    )
    assert KERNEL.compute_matrix(features, features) == pytest.approx(expected, abs=1e-4)
    summed = KERNEL.sum_terms(KERNEL.compare_items(features, features))[0]
    assert summed == pytest.approx(expected, abs=1e-4)


def test_held_out_logits_match_refitting_without_the_item(features):
    matrix = KERNEL.compute_matrix(features, features)
    regressor = KernelRidge(0.3, kernel="precomputed")
    expected = cross_val_predict(regressor, matrix, TARGETS, cv=LeaveOneOut())
    solution = solve_ridge(matrix, TARGETS, 0.3)
    scale = np.linalg.norm(solution.held_out_logits) / np.linalg.norm(expected)
    assert solution.held_out_logits / scale == pytest.approx(expected, abs=1e-3)
    expected_coefficients = regressor.fit(matrix, TARGETS).dual_coef_
    assert solution.coefficients / scale == pytest.approx(expected_coefficients, abs=1e-3)


def test_the_gradient_of_the_loss_matches_finite_differences(features):
    comparisons = KERNEL.compare_items(features, features)
    hyperparameters = Hyperparameters(KERNEL, 0.3, 4.0)
    logarithms = hyperparameters.to_logarithms()

    def compute_loss(step):
        moved = hyperparameters.with_logarithms(logarithms + step)
        return compute_leave_one_out_loss(moved, comparisons, TARGETS)[0]

    steps = 0.02 * np.eye(len(logarithms))
    expected = [(compute_loss(step) - compute_loss(-step)) / 0.04 for step in steps]
    actual = compute_leave_one_out_loss(hyperparameters, comparisons, TARGETS)[1]
    assert actual == pytest.approx(expected, abs=0.01)


def test_tuning_lowers_the_weight_of_a_noise_feature(rng):
    classes = np.arange(200) % 4
    signal = rng.normal(size=(4, 6))[classes] + rng.normal(size=(200, 6))
    features = [array.astype(np.float32) for array in (signal, rng.normal(size=(200, 6)))]
    kernel = FusedKernel.from_shares(features, np.zeros(2, bool), np.ones(2))
    tuned = tune_hyperparameters(kernel, features, np.eye(4, dtype=np.float32)[classes])[0]
    assert tuned.kernel.weights[0] > 2 * tuned.kernel.weights[1]
