"""A loaded index trains exactly like the index that was saved."""

import numpy as np
import pytest

from fusedindex import (
    Discriminant,
    FusedIndex,
    Fusion,
    Kernel,
    Lsh,
    Mfkh,
    MostReliable,
    Pooled,
    StateError,
)

LABELS = np.arange(200) % 5
FEATURES = np.random.default_rng(0).normal(size=(200, 20)) + LABELS[:, None]


def train_and_encode(index):
    return index.train(FEATURES, labels=LABELS).encode(FEATURES)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    "method",
    [
        "itq",
        Fusion(pool_bits=64, information_scale=np.float32(2)),
        Mfkh(landmarks=np.int64(40)),
        Pooled([Discriminant(Kernel(0.3, True)), Lsh()], MostReliable(), 64),
    ],
)
def test_the_method_and_the_seed_are_saved(tmp_path, method, is_trained):
    index = FusedIndex(16, method, seed=7)
    if is_trained:
        index.train(FEATURES[:100], labels=LABELS[:100])
    index.save(tmp_path)
    with FusedIndex.edit(tmp_path) as edited:
        edited.notes["purpose"] = "force a second commit"
    loaded = FusedIndex.load(tmp_path)
    assert loaded.info()["seed"] == 7
    np.testing.assert_array_equal(
        train_and_encode(loaded), train_and_encode(FusedIndex(16, method, seed=7))
    )


@pytest.mark.parametrize("name", ["Mine", "Lsh"])
def test_a_custom_hash_family_is_never_substituted(tmp_path, name):
    index = FusedIndex(16, Pooled([type(name, (Lsh,), {})()], None))
    index.save(tmp_path)
    with pytest.raises(StateError, match=f"this {name} is not part of fusedindex"):
        train_and_encode(FusedIndex.load(tmp_path))
    assert train_and_encode(index).any()
