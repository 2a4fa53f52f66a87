import numpy as np
import pytest
from sklearn.decomposition import PCA

from fusedindex.hashing.families import Itq, Spectral
from fusedindex.hashing.sample import Sample


def make_correlated_columns(item_count, width):
    rng = np.random.default_rng(0)
    return rng.normal(size=(item_count, width)) @ rng.normal(size=(width, width))


def compute_quantization_error(projections):
    return np.square(np.sign(projections) - projections).sum()


def test_itq_rotates_the_principal_subspace_better_than_random_rotations(rng):
    sample = Sample({"a": make_correlated_columns(400, 20), "b": make_correlated_columns(400, 6)})
    projections = Itq().hashes(sample, 8, rng).compute_projections(sample.arrays)
    points = PCA(8).fit_transform(sample.standardised()[1])
    np.testing.assert_allclose(projections @ projections.T, points @ points.T, rtol=0, atol=1e-3)

    rotations = np.linalg.qr(rng.normal(size=(50, 8, 8))).Q
    random_errors = [compute_quantization_error(points @ rotation) for rotation in rotations]
    assert compute_quantization_error(projections) < min(random_errors)


def test_spectral_bits_are_the_lowest_modes_of_the_trimmed_bounding_box(rng):
    sample = Sample({"a": make_correlated_columns(300, 5)})
    points = PCA().fit_transform(sample.standardised()[1])
    low, high = np.sort(points, axis=0)[[3, -4]]
    ranges = high - low
    positions = (points - low) / ranges
    modes = sorted(
        (order / ranges[axis], order, axis) for order in range(1, 17) for axis in range(5)
    )
    expected = np.array(
        [np.cos(order * np.pi * positions[:, axis]) for _, order, axis in modes[:16]]
    ).T
    actual = Spectral().hashes(sample, 16, rng).compute_projections(sample.arrays)
    # A direction's sign is arbitrary, and flips the odd modes.
    assert actual * np.sign((actual * expected).sum(axis=0)) == pytest.approx(expected, abs=1e-3)


def test_spectral_skips_modes_that_are_constant_on_discrete_values(rng):
    sample = Sample({"flag": np.arange(10.0)[:, None] % 2})
    bits = Spectral().hashes(sample, 8, rng).compute_projections(sample.arrays) > 0
    assert (bits.sum(axis=0) == 5).all()
