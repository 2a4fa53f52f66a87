"""Minimum scores on data that needs no download, so that a regression in a learner fails.

Each minimum is slightly below the lowest score of three seeds.
"""

from typing import NamedTuple

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fusedindex import FusedIndex


class Dataset(NamedTuple):
    training_features: np.ndarray
    training_options: dict
    test_features: np.ndarray
    test_labels: np.ndarray


def make_labelled_digits(rng):
    pixels, labels = load_digits(return_X_y=True)
    rows = rng.permutation(len(labels))[:1300]
    x, y = pixels[rows], labels[rows]
    return Dataset(x[:900], {"labels": y[:900]}, x[900:], y[900:])


def make_unlabelled_digits(rng):
    return make_labelled_digits(rng)._replace(training_options={})


def make_digits_with_few_pairs(rng):
    dataset = make_labelled_digits(rng)
    pairs = rng.permutation(900).reshape(-1, 2)
    is_match = np.equal(*dataset.training_options["labels"][pairs].T)
    return dataset._replace(training_options={"pairs": pairs[is_match]})


def make_many_classes_with_few_pairs(rng):
    """Half of the items are in one pair each. Without clustering them all, the score is 0.89."""
    y = rng.integers(40, size=1400)
    x = rng.normal(size=(40, 30))[y] + rng.normal(size=(1400, 30))
    pairs = np.argsort(y[:1000], kind="stable").reshape(-1, 2)
    return Dataset(x[:1000], {"pairs": pairs[np.equal(*y[pairs].T)][::2]}, x[1000:], y[1000:])


def make_small_classes_with_pairs(rng):
    """Eighty classes of three to twelve items, each connected by a chain of matches."""
    y = np.arange(80).repeat(np.arange(80) % 10 + 3)
    x = rng.normal(size=(80, 30))[np.r_[y, y]] + 0.9 * rng.normal(size=(2 * len(y), 30))
    rows = np.flatnonzero(np.diff(y) == 0)
    return Dataset(x[: len(y)], {"pairs": np.c_[rows, rows + 1]}, x[len(y) :], y)


def make_unseen_classes(rng):
    """Eighty classes on a nonlinear manifold, with nuisance dimensions of higher variance."""
    y = np.arange(960) // 12
    latent = np.c_[rng.normal(size=(80, 12))[y], np.zeros((960, 6))]
    latent += rng.normal(size=(960, 18)) * np.repeat([0.45, 1.5], [12, 6])
    x = np.tanh(latent @ rng.normal(size=(18, 60)) / 6) + rng.normal(0, 0.1, (960, 60))
    return Dataset(x[:600], {"labels": y[:600], "open_set": True}, x[600:], y[600:])


def make_unseen_records(rng):
    """Two records of each entity, each with most of its rare words and some common ones."""
    y = np.arange(800) // 2
    x = rng.poisson(2 / np.arange(1, 1501) ** 0.9, (800, 1500))
    rare_words = rng.integers(100, 1500, (400, 20))[y]
    np.add.at(x, (np.arange(800)[:, None], rare_words), rng.random(rare_words.shape) < 0.7)
    return Dataset(x[:400], {"pairs": np.arange(400).reshape(-1, 2)}, x[400:], y[400:])


@pytest.mark.parametrize(
    ("make_dataset", "method", "n_bits", "min_score"),
    [
        (make_labelled_digits, "auto", 32, 0.96),
        (make_labelled_digits, "auto", 256, 0.965),
        (make_labelled_digits, "fusion", 256, 0.71),
        (make_unlabelled_digits, "auto", 256, 0.64),
        (make_digits_with_few_pairs, "auto", 256, 0.84),
        (make_many_classes_with_few_pairs, "auto", 256, 0.94),
        (make_small_classes_with_pairs, "auto", 256, 0.94),
        (make_unseen_classes, "auto", 256, 0.79),
        (make_unseen_records, "auto", 256, 0.73),
    ],
)
def test_the_score_on_unseen_items(rng, score_index, make_dataset, method, n_bits, min_score):
    dataset = make_dataset(rng)
    index = FusedIndex(n_bits, method).train(dataset.training_features, **dataset.training_options)
    assert score_index(index, dataset.test_features, dataset.test_labels) > min_score
