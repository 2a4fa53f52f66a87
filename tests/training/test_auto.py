"""What `auto` and the pooled methods learn, scored on held-out items."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

from fusedindex import Block, Discriminant, Hashes, Kernel, Lsh, Pooled, compare
from fusedindex.metrics import compute_distance_histogram
from fusedindex.training.auto import folds
from fusedindex.training.auto.binarizer import BIAS_QUANTILES, _compute_column_quantiles
from fusedindex.training.auto.candidates import CANDIDATES
from fusedindex.training.auto.learner import Learner
from fusedindex.training.auto.learners import Principal
from fusedindex.training.pipeline import train_model
from fusedindex.training.task import TaskType

DIGITS_SEED_COUNT = 16


def make_clusters(rng, classes, noise=1.0, width=12):
    centres = rng.normal(size=(classes.max() + 1, width))
    return centres[classes] + noise * rng.normal(size=(len(classes), width))


def take_rows(features, rows):
    return {name: array[rows] for name, array in features.items()}


def train_first_half(method, features, labels, n_bits=32, supervision=None, seed=0):
    """Train on the first half of the items, with their `labels` unless `supervision` is given."""
    rows = slice(len(labels) // 2)
    supervision = {"labels": labels[rows]} if supervision is None else supervision
    return train_model(method, take_rows(features, rows), n_bits=n_bits, seed=seed, **supervision)


def score_second_half(model, features, labels):
    """Return the mean average precision of `model` on the second half of the items."""
    rows = slice(len(labels) // 2, None)
    codes = model.encoder.encode_features(take_rows(features, rows))
    counts = compute_distance_histogram(codes, labels[rows], codes, labels[rows], exclude_self=True)
    return counts.compute_mean_average_precision()


def score_method(method, features, labels, **options):
    return score_second_half(
        train_first_half(method, features, labels, **options), features, labels
    )


def compute_mean_score(method, features, labels, seed_count):
    """Average over seeds: the score of a 32-bit code varies by about 0.015 between them."""
    return np.mean(
        [score_method(method, features, labels, seed=seed) for seed in range(seed_count)]
    )


@pytest.fixture(scope="module")
def digits():
    pixels, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).permutation(len(labels))[:800]
    return {"top": pixels[rows, :32], "bottom": pixels[rows, 32:]}, labels[rows]


@pytest.fixture(scope="module")
def digits_model(digits):
    return train_first_half("auto", *digits, n_bits=256)


@pytest.fixture(scope="module")
def mean_fusion_score(digits):
    return compute_mean_score("fusion", *digits, DIGITS_SEED_COUNT)


def test_auto_has_a_fraction_of_the_error_of_fusion_and_reports_its_score(digits, digits_model):
    score = score_second_half(digits_model, *digits)
    assert 1 - score < (1 - score_method("fusion", *digits, n_bits=256)) / 4
    summary = json.loads(json.dumps(digits_model.summary))
    assert summary["held_out"]["mean_average_precision"] == pytest.approx(score, abs=0.05)
    assert sum(summary["bits_per_feature"].values()) == 256


def test_codes_identify_the_item_as_well_as_its_class(digits, digits_model):
    codes = digits_model.encoder.encode_features(digits[0])
    counts = np.unique(codes, axis=0, return_counts=True)[1]
    assert np.count_nonzero(counts == 1) > 0.9 * 800


def test_without_supervision_auto_beats_lsh(digits):
    auto, lsh = (score_method(method, *digits, supervision={}) for method in ("auto", "lsh"))
    assert auto > lsh + 0.05


@pytest.mark.parametrize("kernel", [None, Kernel(additive=True)])
def test_a_discriminant_family_in_the_pool_beats_fusion(digits, mean_fusion_score, kernel):
    method = Pooled([Discriminant(kernel, n_directions=9), Lsh()], pool_bits=128, per_feature=False)
    assert compute_mean_score(method, *digits, DIGITS_SEED_COUNT) > mean_fusion_score + 0.1


def test_a_new_learner_is_one_class_and_one_entry(rng, monkeypatch):
    @dataclass(frozen=True)
    class FirstColumns(Learner):
        count: int

        def fit(self, training_set):
            weights = np.eye(training_set.column_count)[:, : self.count]
            return training_set.create_embedding(Hashes((Block(training_set.views, weights),)))

    candidates = replace(CANDIDATES[TaskType.CLASSES], learners=(Principal(), FirstColumns(4)))
    monkeypatch.setitem(CANDIDATES, TaskType.CLASSES, candidates)
    labels = np.arange(200) % 4
    features = np.c_[make_clusters(rng, labels, 0.3, 4), rng.normal(size=(200, 40))]
    chosen = train_model("auto", features, n_bits=16, labels=labels).summary["chosen"]
    assert (chosen["learner"], chosen["count"]) == ("firstcolumns", 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_column_quantiles_equal_those_of_numpy(rng, dtype):
    for row_count in (*range(1, 110), 4000):
        values = rng.normal(size=(row_count, 9)).astype(dtype)
        actual = np.array(_compute_column_quantiles(values, BIAS_QUANTILES))
        expected = np.quantile(values, BIAS_QUANTILES, axis=0)
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_network_combines_features_that_are_uninformative_separately(rng):
    x, y = rng.normal(size=(2, 500, 1))
    features, labels = {"x": x, "y": y}, (x * y > 0).ravel().astype(int)
    model = train_first_half("auto", features, labels)
    assert model.summary["chosen"]["learner"] == "network"
    assert score_second_half(model, features, labels) > 0.85


def test_a_network_separates_two_spirals(rng):
    labels = np.arange(1200) % 2
    radii = rng.uniform(1, 9, 1200)
    angles = radii + np.pi * labels
    points = radii[:, None] * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.3, (1200, 2))
    assert score_method("auto", {"x": points}, labels) > 0.95


@pytest.mark.parametrize("method", ["auto", "fusion"])
def test_noise_and_constant_features_get_few_bits_and_no_bit_is_constant(rng, method):
    labels = np.arange(400) % 8
    features = {
        "signal": np.c_[make_clusters(rng, labels, 0.7), np.full(400, 0.1)],
        "noise": rng.normal(size=(400, 30)),
        "flat": np.ones((400, 2)),
    }
    model = train_first_half(method, features, labels, n_bits=64)
    assert model.summary["bits_per_feature"]["signal"] >= 54
    assert model.summary["bits_per_feature"]["flat"] == 0
    bits = np.unpackbits(model.encoder.encode_features(features), axis=1)
    assert (bits.min(axis=0) < bits.max(axis=0)).all()


def test_matches_without_non_matches_generalize_to_unseen_entities(rng):
    entities = np.arange(600) // 2
    latent = np.c_[make_clusters(rng, entities, 0.1), rng.normal(size=(600, 12))]
    features = {"x": latent @ rng.normal(size=(24, 24))}
    supervision = {"pairs": np.arange(300).reshape(-1, 2)}
    model = train_first_half("auto", features, entities, supervision=supervision)
    assert model.summary["held_out"]["finding"] == "new groups"
    assert all(block.is_linear for part in model.encoder.parts for block in part.blocks)
    assert score_second_half(model, features, entities) > 0.9
    assert score_method("fusion", features, entities, supervision=supervision) < 0.5


def test_false_matches_that_connect_all_classes_are_tolerated(rng):
    labels = np.arange(400) % 5
    features = {"x": np.c_[make_clusters(rng, labels, 0.5, 6), rng.normal(size=(400, 30))]}
    left, right = np.unique(np.sort(rng.integers(200, size=(2, 3000)), axis=0), axis=1)
    is_match = (labels[left] == labels[right]) | (rng.random(len(left)) < 0.01)
    supervision = {"pairs": np.c_[left, right, is_match]}
    assert score_method("auto", features, labels, supervision=supervision) > 0.8


def test_auto_beats_fusion_on_multilabel_items(rng):
    labels = rng.random((400, 12)) < 0.12
    features = {"x": labels @ rng.normal(size=(12, 40)) + rng.normal(size=(400, 40))}
    auto, fusion = (compute_mean_score(name, features, labels, 3) for name in ("auto", "fusion"))
    assert auto > fusion + 0.15


def test_auto_learns_from_a_very_wide_sparse_feature(rng):
    labels = np.arange(200) % 4
    topic_words = (labels[:, None] * 30 + rng.integers(30, size=(200, 10))) * 7919
    words = np.c_[topic_words, rng.integers(10**6, size=(200, 30))]
    entries = np.ones(words.size), (np.arange(words.size) // 40, words.ravel())
    features = {"text": sparse.csr_array(entries, shape=(200, 10**6))}
    assert score_method("auto", features, labels) > 0.95


def test_fusion_counts_bit_errors_over_all_items_beyond_its_sample(rng):
    labels = np.arange(3000) % 4
    features = {"x": np.c_[make_clusters(rng, labels, 1.0, 4), rng.normal(size=(3000, 12))]}
    method = Pooled(max_items=24)
    full_model = train_first_half(method, features, labels, n_bits=16)
    assert full_model.summary["trained_on"] == 24
    sample_model = train_model(
        method, take_rows(features, slice(24)), n_bits=16, labels=labels[:24]
    )
    sample_score = score_second_half(sample_model, features, labels)
    assert score_second_half(full_model, features, labels) > sample_score + 0.02


@pytest.mark.filterwarnings("ignore:.*hardly better than chance")
def test_classes_shuffled_with_the_same_seed_are_still_held_out_evenly(monkeypatch):
    monkeypatch.setattr(folds, "HOLDOUT_ITEM_COUNT", 30)
    labels = (np.arange(600) // 150)[np.random.default_rng(0).permutation(600)]
    noise = np.random.default_rng(1).normal(size=(600, 4))
    holdout = train_model("auto", noise, n_bits=8, labels=labels).summary["held_out"]
    assert holdout["among"] == 30
    assert holdout["mean_average_precision"] < 0.5
    cosine_row = compare(noise, labels=labels, methods="lsh", bits=8).rows[-1]
    assert cosine_row["mean_average_precision"] < 0.35
