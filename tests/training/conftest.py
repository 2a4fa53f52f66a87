import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def score_vectors():
    """A function for the mean average precision of the cosine, each item querying the others.

    It is a brute-force oracle, independent of `fusedindex.metrics`. Ties get their worst rank.
    """

    def compute_mean_average_precision(vectors, labels):
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        average_precisions = []
        for row, cosines in enumerate(unit_vectors @ unit_vectors.T):
            cosines = np.delete(cosines, row)
            is_match = np.delete(labels == labels[row], row)
            is_retrieved = cosines >= cosines[is_match, None]  # at each match's threshold
            precisions = is_retrieved[:, is_match].sum(axis=1) / is_retrieved.sum(axis=1)
            average_precisions.append(precisions.mean() if is_match.any() else 1.0)
        return np.mean(average_precisions)

    return compute_mean_average_precision


@pytest.fixture(scope="session")
def score_index(score_vectors):
    """A function for the mean average precision of an index's codes of some features."""

    def score_codes(index, features, labels):
        return score_vectors(np.unpackbits(index.encode(features), axis=1) * 2.0 - 1, labels)

    return score_codes
