"""The input that each method other than `auto` and `fusion` must accept or reject."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse

from fusedindex import (
    DominantSets,
    FusedIndex,
    InputError,
    Itq,
    Lsh,
    MostReliable,
    Pooled,
    RandomShares,
    SimilarityPreserving,
    Spectral,
)

METHOD_NAMES = ["reliability", "ndom", "random", "lsh", "itq", "spectral", "mfkh", "mfh", "chms"]
RNG = np.random.default_rng(0)
CLASSES = np.arange(90) % 9
FEATURES = {
    name: 3 * RNG.normal(size=(9, width))[CLASSES] + RNG.normal(size=(90, width))
    for name, width in {"a": 12, "b": 10}.items()
}
PAIRS = [(row, row + offset, offset == 9) for row in range(60) for offset in (1, 9)]
INPUT_CASES = {
    "pairs": (FEATURES, {"pairs": PAIRS}),
    "one match": (FEATURES, {"pairs": [(0, 9)]}),
    "multilabel": (FEATURES, {"labels": RNG.random((90, 5)) < 0.3}),
    "sparse and wide": (
        {"w": sparse.random_array((90, 50_000), density=0.002, random_state=RNG)},
        {"labels": CLASSES},
    ),
    "constant and narrow": (
        {**FEATURES, "c": np.ones((90, 3)), "d": CLASSES[:, None] % 2},
        {"labels": CLASSES},
    ),
    "repeated items": (
        {name: array[np.arange(90) % 18] for name, array in FEATURES.items()},
        {"labels": CLASSES},
    ),
}


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_method_retrieves_matches_reloads_and_is_deterministic(method, tmp_path):
    index = FusedIndex(16, method).train(FEATURES, labels=CLASSES)
    index.add(FEATURES)
    index.save(tmp_path / "index")
    loaded = FusedIndex.load(tmp_path / "index")
    assert loaded.info()["method"] == method
    assert (loaded.encode(FEATURES) == index.codes()).all()
    assert (CLASSES[loaded.search(FEATURES, k=5).ids] == CLASSES[:, None]).mean() > 0.7
    retrained = FusedIndex(16, method).train(FEATURES, labels=CLASSES)
    assert (retrained.encode(FEATURES) == index.codes()).all()


# The labels of two cases are independent of their features.
@pytest.mark.filterwarnings("ignore:.*hardly better than chance")
@pytest.mark.parametrize("case", INPUT_CASES)
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_no_input_gives_a_constant_bit(method, case):
    features, supervision = INPUT_CASES[case]
    index = FusedIndex(8, method).train(features, **supervision)
    bits = np.unpackbits(index.encode(features), axis=1)
    assert (bits.min(axis=0) < bits.max(axis=0)).all()


@pytest.mark.parametrize(
    ("method", "max_bits"), [("itq", 22), ("mfkh", 89), ("mfh", 89), ("chms", 89)]
)
def test_too_many_bits_are_rejected_before_training(method, max_bits):
    stages = []
    with pytest.raises(InputError, match=f"{method} can give at most {max_bits} bits here, not 96"):
        FusedIndex(96, method).train(FEATURES, progress=lambda stage, *_: stages.append(stage))
    assert "training" not in stages


def test_the_lsh_collision_rate_is_linear_in_the_angle():
    columns = np.hstack(
        [(x - x.mean(axis=0)) / x.std(axis=0) / x.shape[1] ** 0.5 for x in FEATURES.values()]
    )
    unit_vectors = columns / np.linalg.norm(columns, axis=1, keepdims=True)
    bits = np.unpackbits(FusedIndex(4096, "lsh").train(FEATURES).encode(FEATURES), axis=1)
    expected = 1 - np.arccos(unit_vectors[1:] @ unit_vectors[0]) / np.pi
    assert (bits[1:] == bits[0]).mean(axis=1) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("family", [Lsh(), Itq(), Spectral()], ids=repr)
@pytest.mark.parametrize(
    "selector", [DominantSets(), MostReliable(), SimilarityPreserving(), RandomShares()], ids=repr
)
def test_any_family_works_with_any_selector(family, selector):
    index = FusedIndex(16, Pooled([family], selector, pool_bits=16)).train(FEATURES, labels=CLASSES)
    assert index.evaluate(FEATURES, labels=CLASSES).roc_area > 0.8


def test_an_index_with_a_custom_family_reloads_without_its_class():
    example = Path(__file__).parents[2] / "examples" / "custom_family.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    original_ids, reloaded_ids = (line.split(":")[1].strip() for line in result.stdout.splitlines())
    assert original_ids == reloaded_ids
