import numpy as np
import pytest
from sklearn.decomposition import PCA

from fusedindex.hashing.linear_algebra import compute_principal_directions, fit_itq_rotation


@pytest.mark.parametrize(("item_count", "width"), [(200, 20), (20, 200)])
def test_principal_directions_match_scikit_learn(rng, item_count, width):
    columns = rng.normal(size=(item_count, width)) @ rng.normal(size=(width, width))
    columns -= columns.mean(axis=0)
    cosines = PCA(5).fit(columns).components_ @ compute_principal_directions(columns, 5)
    assert np.abs(cosines) == pytest.approx(np.eye(5), abs=1e-4)


@pytest.mark.parametrize("n_bits", [6, 16])
def test_no_itq_iteration_increases_the_quantization_error(rng, n_bits):
    points = rng.normal(size=(100, 6))
    errors = []
    for iteration_count in range(8):
        rotation = fit_itq_rotation(points, n_bits, np.random.default_rng(1), iteration_count)
        projections = points @ rotation
        errors.append(np.square(projections - np.sign(projections)).sum())
    assert (np.diff(errors) < 1e-9).all()
    assert errors[-1] < errors[0]
