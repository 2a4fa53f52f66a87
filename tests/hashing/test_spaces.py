import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.spatial.distance import cdist
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fusedindex.hashing.sample import Sample
from fusedindex.hashing.spaces import Kernel, Space, Whitening
from fusedindex.matching.labels import Labels

CLASSES = np.arange(60) % 4


@pytest.fixture
def sample(rng):
    return Sample(
        {name: rng.normal(size=(4, 5))[CLASSES] + rng.normal(size=(60, 5)) for name in "ab"}
    )


@pytest.mark.parametrize("additive", [False, True])
def test_a_kernel_space_with_all_items_as_landmarks_has_the_kernel_distances(sample, additive):
    views, columns = sample.standardised()
    space = Space.from_kernel(views, columns, Kernel(0.8, additive), columns)
    features = np.hsplit(columns, 2)
    variances = [feature.var(axis=0).sum() for feature in features]
    weights = np.divide(variances, sum(variances))
    first, second = (
        np.exp(-0.8 * cdist(feature, feature, "sqeuclidean") / variance)
        for feature, variance in zip(features, variances, strict=True)
    )
    if additive:
        kernel = weights[0] * first + weights[1] * second
    else:
        kernel = first ** weights[0] * second ** weights[1]
    distances = cdist(space.points, space.points, "sqeuclidean")
    assert distances == pytest.approx(2 - 2 * kernel, abs=0.01)


@pytest.mark.parametrize("space_type", ["linear", "layer", "product kernel", "additive kernel"])
@pytest.mark.parametrize("size", [6, 40])
def test_hashes_reproduce_the_points_of_the_space(sample, rng, space_type, size):
    views, columns = sample.standardised()
    if space_type == "linear":
        space = Space.from_columns(views, columns, size)
    elif space_type == "layer":
        space = Space.from_random_layer(views, columns, size, rng)
    else:
        kernel = Kernel(1, additive=True) if space_type == "additive kernel" else Kernel()
        space = Space.from_kernel(views, columns, kernel, columns[:size])
    directions = rng.normal(size=(space.points.shape[1], 3))
    actual = space.create_hashes(directions).compute_projections(sample.arrays)
    assert actual == pytest.approx(space.points @ directions, abs=1e-4)


def test_whitening_without_shrinkage_is_linear_discriminant_analysis(sample):
    views, columns = sample.standardised()
    whitening = Whitening(Space.from_columns(views, columns, 10), Labels.from_classes(CLASSES))
    expected = LinearDiscriminantAnalysis().fit(columns, CLASSES).scalings_
    assert subspace_angles(whitening.compute_directions(0)[:, :3], expected).max() < 0.01
