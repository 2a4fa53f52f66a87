"""Training and encoding with missing features."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from fusedindex import Fusion, InputError
from fusedindex.hashing.sample import Sample
from fusedindex.hashing.spaces import Space
from fusedindex.metrics import compute_distance_histogram
from fusedindex.training.imputation import fit_ridge_regression
from fusedindex.training.methods import METHODS
from fusedindex.training.pipeline import train_model

LABELS = np.arange(300) % 6


def mask_rows(array, is_missing):
    return np.ma.masked_array(array, np.broadcast_to(is_missing[:, None], array.shape))


def make_features(rng, labels=LABELS, width=16, noise=0.5, names="abc"):
    def make_feature():
        centres = rng.normal(size=(labels.max() + 1, width))
        return centres[labels] + noise * rng.normal(size=(len(labels), width))

    return {name: make_feature() for name in names}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_missing_features_and_supports_partial_queries(rng, method):
    labels, features = LABELS, make_features(rng)
    if method in ("mfkh", "mfh", "chms"):  # with fewer classes than bits, the other bits are noise
        labels = np.arange(300) % 20
        features = make_features(rng, labels, width=24, noise=0.4)
    missing_feature = rng.integers(5, size=300)
    masked = {
        name: mask_rows(array, missing_feature == index)
        for index, (name, array) in enumerate(features.items())
    }
    encoder = train_model(method, masked, n_bits=16, labels=labels, allow_missing=True).encoder
    codes = encoder.encode_features(features)
    partial_codes = encoder.encode_features({"b": features["b"]}, allow_missing=True)
    full_score, partial_score = (
        compute_distance_histogram(queries, labels, codes, labels).compute_mean_average_precision()
        for queries in (codes, partial_codes)
    )
    assert partial_score > 0.85 * full_score > 0.3


def test_masked_and_omitted_features_give_the_same_code(rng):
    features = make_features(rng)
    encoder = train_model(Fusion(pool_bits=128), features, n_bits=64, labels=LABELS).encoder
    is_missing = rng.random((2, 300)) < 0.4
    masked = features | {
        "a": mask_rows(features["a"], is_missing[0]),
        "c": mask_rows(features["c"], is_missing[1]),
    }
    codes = encoder.encode_features(masked, allow_missing=True)
    for row in range(40):
        item = {name: x[row] for name, x in masked.items() if not np.ma.is_masked(x[row])}
        assert np.array_equal(encoder.encode_features(item, allow_missing=True)[0], codes[row])


@pytest.mark.parametrize("method", ["auto", "lsh", "random"])
def test_items_missing_the_same_feature_do_not_become_neighbours(rng, method):
    features = {name: rng.normal(size=(800, 24)) for name in "ab"}
    encoder = train_model(method, features, n_bits=128).encoder
    is_missing = np.arange(800) < 400
    masked = features | {"b": mask_rows(features["b"], is_missing)}
    codes = encoder.encode_features(masked, allow_missing=True)
    distances = np.bitwise_count(codes[is_missing, None] ^ codes).sum(axis=2)
    neighbours = np.argsort(distances + rng.random((400, 800)), axis=1)[:, 1:11]
    assert is_missing[neighbours].mean() < 0.6


def test_a_feature_that_no_training_item_has_is_rejected(rng):
    features = make_features(rng)
    features["a"] = mask_rows(features["a"], np.ones(300, bool))
    with pytest.raises(InputError, match="'a' is missing for every training item"):
        train_model("lsh", features, n_bits=8, allow_missing=True)


def test_leave_one_out_predictions_match_refitting_without_the_item(rng):
    classes = np.arange(60) % 4
    sample = Sample(make_features(rng, classes, width=5, noise=1, names="ab"))
    space = Space.from_random_layer(*sample.standardised(), 30, rng)
    targets = np.eye(4)[classes] - 0.25
    ridge = Ridge(0.5 * np.square(space.points).sum(axis=1).mean())
    expected = cross_val_predict(ridge, space.points, targets, cv=LeaveOneOut())
    assert fit_ridge_regression(space, targets, 0.5)[1] == pytest.approx(expected, abs=1e-4)
