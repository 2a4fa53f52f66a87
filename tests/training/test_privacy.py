import h5py
import numpy as np
import pytest

from fusedindex import FusedIndex

ITEM_COUNT = 400
WIDTH = 97


def read_stored_vectors(index_directory):
    """Return every row and column of the saved encoder that could align with one feature."""
    with h5py.File(next(index_directory.glob("encoder-*"))) as file:
        matrices = [dataset[:] for dataset in file.values() if dataset.ndim == 2]
    blocks = [
        oriented[:, start : start + WIDTH]
        for matrix in matrices
        for oriented in (matrix, matrix.T)
        for start in (0, WIDTH)
    ]
    return np.vstack([block for block in blocks if block.shape[1] == WIDTH])


@pytest.mark.parametrize("method", ["auto", "mfkh"])
def test_no_stored_matrix_contains_a_training_item(rng, method, tmp_path):
    latent = rng.normal(size=(ITEM_COUNT, 3))
    labels = (latent[:, 0] * latent[:, 1] > 0) + 2 * (np.abs(latent[:, 2]) > 0.7)
    features = {
        name: latent @ rng.normal(size=(3, WIDTH)) + rng.normal(0, 0.4, (ITEM_COUNT, WIDTH))
        for name in "ab"
    }
    FusedIndex(64, method).train(features, labels=labels).save(tmp_path)
    stored = read_stored_vectors(tmp_path)
    max_correlation = max(
        np.corrcoef((x - x.mean(axis=0)) / scale, stored)[:ITEM_COUNT, ITEM_COUNT:].max()
        for array in features.values()
        for x in (array, np.sign(array) * np.abs(array) ** 0.5)
        for scale in (1, x.std(axis=0))
    )
    assert max_correlation < 0.99


def test_a_classifier_of_word_counts_has_no_weights_for_rare_words(rng):
    labels = np.arange(60) % 3
    rates = np.full((3, 900), 0.005)
    rates[:, :150] = 0.6 * rng.random((3, 150)) ** 2
    counts = rng.poisson(rates[labels])
    index = FusedIndex(64).train(counts, labels=labels)
    [block] = index.working_copy.snapshot.model.encoder.parts[0].blocks
    is_rare = np.count_nonzero(counts, axis=0) <= 3
    assert block.weights[~is_rare].any(axis=1).all()
    assert not block.weights[is_rare].any()
