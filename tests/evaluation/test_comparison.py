import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import StandardScaler

from fusedindex import InputError, Lsh, Pooled, compare
from fusedindex.evaluation import comparison

RNG = np.random.default_rng(0)
CLASSES = np.arange(200) % 10
FEATURES = {
    name: RNG.normal(size=(10, 12))[CLASSES] + RNG.normal(size=(200, 12)) for name in ("a", "_$b^$")
}


class SpyFamily:
    """A hash family that records which items it is trained on."""

    def hashes(self, sample, n_bits, rng):
        if "a" in sample.arrays:
            self.is_trained = np.isin(FEATURES["a"][:, 0], sample.arrays["a"][:, 0])
        return Lsh().hashes(sample, n_bits, rng)


def test_rows_cover_methods_lengths_single_features_and_floats(tmp_path):
    result = compare(FEATURES, labels=CLASSES, methods=["fusion", "itq"], bits=[32, 16])
    rows = {(row["method"], row["feature"], row["bits"]): row for row in result.rows}
    runs = [("fusion", None), ("itq", None), ("fusion", "a"), ("fusion", "_$b^$")]
    expected = {(*run, bits) for run in runs for bits in (16, 32)}
    assert set(rows) == expected | {("float cosine", None, None)}
    assert rows["itq", None, 32]["roc_area"] is None
    assert "at most 24 bits" in rows["itq", None, 32]["note"]
    for name in FEATURES:
        assert rows["fusion", None, 32]["roc_area"] > rows["fusion", name, 32]["roc_area"]
    assert json.loads(json.dumps(result.rows)) == result.rows
    result.plot(tmp_path / "comparison.svg")
    assert "fusion, only _$b^$" in (tmp_path / "comparison.svg").read_text()


def test_float_cosine_is_evaluated_on_exactly_the_held_out_items():
    spy = SpyFamily()
    result = compare(FEATURES, labels=CLASSES, methods=Pooled([spy], None), bits=8)
    assert (
        (result.n_trained, result.n_held_out)
        == (spy.is_trained.sum(), (~spy.is_trained).sum())
        == (140, 60)
    )
    vectors, test_classes = np.hstack(list(FEATURES.values())), CLASSES[~spy.is_trained]
    cosines = cosine_similarity(
        StandardScaler().fit(vectors[spy.is_trained]).transform(vectors[~spy.is_trained])
    )
    a, b = np.triu_indices(60, 1)
    expected = roc_auc_score(test_classes[a] == test_classes[b], cosines[a, b])
    assert result.rows[-1]["roc_area"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("supervision", "groups"),
    [
        ({"labels": CLASSES, "open_set": True}, CLASSES),
        ({"pairs": [(i, i + 100) for i in range(100)]}, np.arange(200) % 100),
    ],
    ids=["open set", "entities"],
)
def test_whole_groups_are_held_out(supervision, groups):
    spy = SpyFamily()
    compare(FEATURES, methods=Pooled([spy], None), bits=8, **supervision)
    assert 0 < spy.is_trained.sum() < 200
    assert not set(groups[spy.is_trained]) & set(groups[~spy.is_trained])


def test_many_items_are_sampled(monkeypatch):
    monkeypatch.setattr(comparison, "MAX_TRAINING_ITEMS", 50)
    monkeypatch.setattr(comparison, "MAX_TEST_ITEMS", 30)
    result = compare(FEATURES, labels=CLASSES, methods=["lsh", "lsh"], bits=8)
    assert (result.n_trained, result.n_held_out) == (50, 30)
    assert [row["method"] for row in result.rows[:2]] == ["lsh", "lsh 2"]


def test_a_feature_with_missing_rows_is_fused_but_not_evaluated_by_itself():
    masked_feature = np.ma.array(FEATURES["a"])
    masked_feature[::7] = np.ma.masked
    options = {"labels": CLASSES, "methods": "lsh", "bits": 64, "allow_missing": True}
    rows = compare({**FEATURES, "a": masked_feature}, **options).rows
    assert [row["feature"] for row in rows if row["note"]] == ["a"]
    assert min(rows[0]["roc_area"], rows[-1]["roc_area"]) > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs pairs or labels"),
        ({"labels": CLASSES, "methods": ["lhs"]}, "unknown method"),
        ({"labels": CLASSES, "bits": [64, 12]}, "multiple of 8"),
        ({"labels": CLASSES, "methods": "itq", "bits": 64}, "at most 24 bits"),
        ({"pairs": [(0, 10)], "methods": "fusion"}, "held-out|no method"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        compare(FEATURES, **arguments)


def test_too_few_items_are_rejected():
    with pytest.raises(InputError, match="3 items are too few"):
        compare(np.eye(3), labels=[0, 0, 1])
