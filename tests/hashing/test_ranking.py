import numpy as np
import pytest
from scipy.optimize import approx_fprime

from fusedindex.hashing.linear_algebra import draw_rotation
from fusedindex.hashing.ranking import compute_ranking_loss, refine_hyperplanes
from fusedindex.metrics import compute_distance_histogram


def test_the_ranking_gradient_matches_finite_differences(rng):
    scores = rng.normal(size=(4, 9))
    is_match = rng.random((4, 9)) < 0.3

    def compute_loss(flat_scores):
        return compute_ranking_loss(flat_scores.reshape(4, 9), is_match, ~is_match)[0]

    gradient = compute_ranking_loss(scores, is_match, ~is_match)[1]
    assert gradient.ravel() == pytest.approx(approx_fprime(scores.ravel(), compute_loss), abs=1e-5)


def test_refined_hyperplanes_ignore_noise_dimensions(rng):
    classes = np.arange(200) % 8
    points = np.c_[np.eye(8)[classes] - 1 / 8, 0.4 * rng.normal(size=(200, 8))].astype(np.float32)
    is_match = np.equal.outer(classes, classes) & ~np.eye(200, dtype=bool)
    initial_planes = draw_rotation(16, 16, rng)
    planes, bias = refine_hyperplanes(points, is_match, initial_planes, 0.1, rng)

    def score_projections(projections):
        codes = np.packbits(projections > 0, axis=1)
        return compute_distance_histogram(
            codes, classes, codes, classes, exclude_self=True
        ).compute_mean_average_precision()

    assert score_projections(points @ initial_planes) < 0.5
    assert score_projections(points @ planes + bias) > 0.95
