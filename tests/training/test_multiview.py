"""MFKH, MFH and CHMS against literal implementations of their objectives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg
from sklearn.metrics.pairwise import rbf_kernel

from fusedindex import FusedIndex, InputError
from fusedindex.hashing.graphs import build_neighbour_graph, compute_laplacian
from fusedindex.hashing.sample import Sample
from fusedindex.matching.labels import Labels
from fusedindex.training.methods.multiview import Chms, Mfh, Mfkh, optimize_on_simplex

CLASSES = np.arange(120) % 12


@pytest.fixture
def sample(rng):
    signal = 2 * rng.normal(size=(12, 12))[CLASSES] + rng.normal(size=(120, 12))
    arrays = {"noise": rng.normal(size=(120, 12)), "signal": signal}
    return Sample(arrays, Labels.from_classes(CLASSES))


def fit_method(method, sample):
    """Return the hashes of an 8-bit code, and the summary."""
    result = method.fit(sample, 8, np.random.default_rng(0), lambda *_: None)
    return result.parts[0], result.summary


@given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1e-9, 1, 1e9]))
def test_the_minimum_on_the_simplex_has_no_descent_direction(seed, size, scale):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(size, 3))
    target = rng.normal(size=3)

    def compute_loss(weights):
        error = weights @ matrix - target
        return scale * np.square(error).sum(), scale * 2 * matrix @ error

    weights = optimize_on_simplex(compute_loss, np.full(size, 1 / size))
    gradient = compute_loss(weights)[1] / scale
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert gradient @ weights <= gradient.min() + 0.02


def test_mfkh_outputs_are_centred_and_uncorrelated(sample):
    outputs = fit_method(Mfkh(40), sample)[0].compute_projections(sample.arrays)
    assert outputs.mean(axis=0) == pytest.approx(0, abs=1e-3)
    assert np.cov(outputs.T, bias=True) == pytest.approx(np.eye(8), abs=1e-3)


def test_mfkh_converges_to_the_best_projections_for_its_final_weights(sample):
    hashes, summary = fit_method(Mfkh(40, regularisation=0.5), sample)
    losses, weights = summary["losses"], summary["kernel_weights"]
    assert len(losses) > 1
    assert (np.diff(losses) < 0).all()
    assert weights["signal"] > weights["noise"] >= 0
    assert sum(weights.values()) == pytest.approx(1)

    kernel = penalty = 0
    for block, weight in zip(hashes.blocks, weights.values(), strict=True):
        landmarks = block.landmarks.astype(float)
        kernel += weight * rbf_kernel(sample.compute_columns(block.views), landmarks, block.gamma)
        penalty += weight * rbf_kernel(landmarks, gamma=block.gamma)
    columns = sample.standardised()[1]
    graph = build_neighbour_graph(columns, 7, sample.supervision, use_heat_kernel=False)
    cost = kernel.T @ compute_laplacian(graph) @ kernel + 0.5 * penalty
    eigenvalues = linalg.eigvalsh(cost, np.cov(kernel.T, bias=True))
    assert losses[-1] == pytest.approx(eigenvalues[:8].sum(), rel=1e-3)


def test_info_shows_the_kernel_weights(sample):
    index = FusedIndex(8, "mfkh").train(sample.arrays, labels=CLASSES)
    assert set(index.info()["kernel_weights"]) == {"noise", "signal"}


@pytest.mark.parametrize(
    ("method_class", "parameter"),
    [(Mfkh, "landmarks"), (Mfkh, "regularisation"), (Mfh, "coupling"), (Chms, "ridge")],
)
def test_invalid_hyperparameters_are_rejected(method_class, parameter):
    with pytest.raises(InputError, match=parameter):
        method_class(**{parameter: -1})


def test_mfh_is_the_closed_form_solution_of_its_objective(sample):
    columns = sample.standardised()[1].astype(float)
    columns -= columns.mean(axis=0)
    identity = np.eye(120)
    ridge_solver = np.linalg.solve(columns.T @ columns + 2 * np.eye(24), columns.T)
    cost = identity - 1 / 120 - columns @ ridge_solver
    for feature in np.hsplit(columns, 2):
        graph = build_neighbour_graph(feature, 5).toarray()
        laplacian = np.diag(graph.sum(axis=0)) - graph
        cost += 0.3 * identity - 0.3**2 * np.linalg.inv(laplacian + 0.3 * identity)
    eigenvalues, eigenvectors = np.linalg.eigh(cost)
    expected = columns @ ridge_solver @ eigenvectors[:, 1:9]

    hashes, summary = fit_method(Mfh(coupling=0.3, ridge=2), sample)
    assert np.abs(hashes.compute_projections(sample.arrays)) == pytest.approx(
        np.abs(expected), abs=1e-4
    )
    assert summary["losses"] == pytest.approx([eigenvalues[1:9].sum()], rel=1e-4)


def test_chms_has_a_decreasing_loss_and_balanced_bits(sample):
    hashes, summary = fit_method(Chms(), sample)
    losses, weights = summary["losses"], summary["feature_weights"]
    assert (np.diff(losses) <= 1e-9).all()
    assert losses[-1] < losses[0]
    assert min(weights.values()) >= 0
    assert sum(weights.values()) == pytest.approx(1)
    assert ((hashes.compute_projections(sample.arrays) > 0).sum(axis=0) == 60).all()
