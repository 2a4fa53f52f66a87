"""Common defects in the training data must leave a code nearly as good as one from clean data."""

import warnings
from functools import cache

import numpy as np
import pytest
from scipy import sparse

from fusedindex import FusedIndex, Fusion, InputError
from fusedindex.hashing.sample import Sample
from fusedindex.training.outliers import clean_sample


def make_classes(rng, item_count, noise=1.2):
    labels = rng.integers(8, size=item_count)
    return rng.normal(size=(8, 24))[labels] + noise * rng.normal(size=(item_count, 24)), labels


def make_entity_features(rng, entities):
    """Half of the directions identify `entities`, and the others are noise of equal variance."""
    mixing = np.random.default_rng(1).normal(size=(24, 24))
    shape = len(entities), 12
    signal = rng.normal(size=(entities.max() + 1, 12))[entities] + rng.normal(0, 0.1, shape)
    return np.c_[signal, rng.normal(size=shape)] @ mixing


def make_chained_pairs(labels):
    """Return matches that connect the items of each label."""
    order = np.argsort(labels, kind="stable")
    return np.c_[order[:-1], order[1:]][np.diff(labels[order]) == 0]


def make_word_counts(rng, labels):
    topics = rng.choice(2000, (labels.max() + 1, 30))
    topic_words = np.take_along_axis(topics[labels], rng.integers(30, size=(len(labels), 5)), 1)
    counts = np.zeros((len(labels), 2000))
    np.put_along_axis(counts, np.c_[topic_words, rng.integers(2000, size=(len(labels), 15))], 1, 1)
    return counts


def fill_rows(rng, x, y):
    x[rng.choice(len(x), 3)] = rng.choice([2**31 - 1, 9.97e36, -9999])
    return x, y


def fill_cells(rng, x, y):
    x[rng.random(len(x)) < rng.choice([0.02, 0.3]), rng.integers(x.shape[1])] = -99999
    return x, y


def corrupt_rows(rng, x, y):
    x[rng.choice(len(x), 15)] = rng.normal(0, 200, (15, x.shape[1]))
    return x, y


def repeat_rows(rng, x, y):
    rows = np.r_[: len(x), rng.choice(len(x), 5).repeat(60)]
    return x[rows], y[rows]


def append_blank_rows(rng, x, y):
    return np.r_[x, np.zeros((100, x.shape[1]))], np.r_[y, rng.choice(y, 100)]


ALL_CORRUPTIONS = [fill_rows, fill_cells, corrupt_rows, repeat_rows, append_blank_rows]


def make_dataset(task):
    """Return 600 training items followed by 200 test items, and their labels."""
    rng = np.random.default_rng(0)
    if task == "entities":
        entities = np.arange(800) // 2
        return make_entity_features(rng, entities), entities
    return make_classes(rng, 800)


def train_for_task(task, x, y):
    supervision = {
        "classes": {"labels": y},
        "entities": {"pairs": make_chained_pairs(y)},
        "unsupervised": {},
    }
    return FusedIndex(64).train(x, **supervision[task])


@cache
def train_clean_index(task):
    x, y = make_dataset(task)
    return train_for_task(task, x[:600], y[:600])


@pytest.mark.parametrize(
    ("task", "corruptions", "has_near_constant_columns", "seed"),
    [
        ("classes", [fill_rows], False, 0),
        ("classes", [fill_rows], False, 453),
        ("classes", [repeat_rows], True, 493),
        ("classes", [append_blank_rows], False, 571),
        ("classes", ALL_CORRUPTIONS, False, 969),
        ("entities", [corrupt_rows], False, 414),
        ("entities", [repeat_rows], True, 18),
        ("entities", [append_blank_rows], True, 439),
        ("entities", [fill_rows, fill_cells, repeat_rows], False, 168),
        ("entities", [fill_rows, repeat_rows, append_blank_rows], False, 208),
        ("unsupervised", ALL_CORRUPTIONS, True, 453),
        ("entities", [fill_rows, fill_cells, corrupt_rows], False, 0),
    ],
)
def test_corrupted_data_scores_nearly_as_well_as_clean_data(
    score_index, task, corruptions, has_near_constant_columns, seed
):
    rng = np.random.default_rng(seed)
    x, y = make_dataset(task)
    clean_score = score_index(train_clean_index(task), x[600:], y[600:])
    if has_near_constant_columns:
        x = np.c_[x, 5 + rng.normal(0, 1e-5, (800, 40))]
    corrupted = x[:600].copy(), y[:600]
    for corrupt in corruptions:
        corrupted = corrupt(rng, *corrupted)
    assert score_index(train_for_task(task, *corrupted), x[600:], y[600:]) > clean_score - 0.07


@cache
def train_clean_baseline(method):
    x, y = make_classes(np.random.default_rng(0), 700)
    return FusedIndex(16, method).train(x[:500], labels=y[:500])


@pytest.mark.parametrize("method", ["auto", "fusion", "itq"])
@pytest.mark.parametrize("corrupt", [fill_rows, fill_cells, corrupt_rows])
def test_every_method_tolerates_extreme_values(rng, score_index, method, corrupt):
    x, y = make_classes(rng, 700)
    index = FusedIndex(16, method).train(corrupt(rng, x[:500].copy(), y)[0], labels=y[:500])
    clean_score = score_index(train_clean_baseline(method), x[500:], y[500:])
    assert score_index(index, x[500:], y[500:]) > clean_score - 0.08


def test_items_that_share_a_fill_value_are_still_distinguished(
    rng, score_index, score_vectors, tmp_path
):
    x, y = make_classes(rng, 600)
    x[::3, 4] = -99999
    FusedIndex().train(x[:300]).save(tmp_path / "index")
    index = FusedIndex.load(tmp_path / "index")
    assert score_index(index, x[300::3], y[300::3]) > 0.8 * score_vectors(x[301::3], y[301::3])


def test_a_small_distant_class_is_not_removed_as_outliers(rng):
    y = np.r_[np.arange(570) % 2, 2 + np.arange(30) % 2][rng.permutation(600)]
    x = np.array([[0, 0], [4, 0], [60, 60], [66, 60]])[y] + rng.normal(size=(600, 2))
    # All methods get the same cleaned sample, so the cheapest one suffices.
    assert FusedIndex(32, "lsh").train(x, labels=y).info()["trained_on"] == 600


@pytest.mark.parametrize("large_group_size", [240, 700, 900])
@pytest.mark.parametrize("form", ["pairs", "labels"])
def test_one_large_group_does_not_outweigh_the_small_ones(rng, score_index, large_group_size, form):
    entities = np.maximum(np.arange(1300) - large_group_size, 0) // 2
    supervision = {form: make_chained_pairs(entities) if form == "pairs" else entities}
    index = FusedIndex(64).train(make_entity_features(rng, entities), **supervision)
    test_entities = np.arange(400) // 2
    assert score_index(index, make_entity_features(rng, test_entities), test_entities) > 0.95


def test_a_few_contradictory_pairs_are_dropped_and_reported(rng):
    x, y = make_classes(rng, 300)
    left, right = np.triu_indices(60, 1)
    pairs = np.c_[left, right, y[left] == y[right]]
    contradictions = np.c_[right, left, y[left] != y[right]]
    method = Fusion(pool_bits=256)
    with pytest.warns(UserWarning, match="left out: 3"):
        index = FusedIndex(16, method).train(x, pairs=np.r_[pairs, contradictions[:3]])
    assert "left out: 3" in index.info()["warnings"][0]
    expected = FusedIndex(16, method).train(x, pairs=pairs[3:])
    assert np.array_equal(index.encode(x), expected.encode(x))
    with pytest.raises(InputError, match="both as a match and as a non-match, as are 400 of"):
        FusedIndex(16).train(x, pairs=np.r_[pairs, contradictions[:400]])


@pytest.mark.parametrize("variant", ["word counts", 1e-2, 1e-6])
def test_unsupervised_codes_score_nearly_as_well_as_the_cosine(
    rng, score_index, score_vectors, variant
):
    x, y = make_classes(rng, 900)
    if variant == "word counts":
        x = make_word_counts(rng, y)
    else:  # the standard deviation of additional noise columns
        x = np.c_[x, rng.normal(0, variant, (900, 200))]
    index = FusedIndex().train(x[:600])
    assert score_index(index, x[600:], y[600:]) > 0.9 * score_vectors(x[600:], y[600:])


def test_unsupervised_codes_use_columns_in_all_units(rng, score_index, score_vectors):
    x, y = make_classes(rng, 900)
    rescaled = x * 10.0 ** rng.uniform(-3, 3, 24)
    index = FusedIndex().train(rescaled[:600])
    assert score_index(index, rescaled[600:], y[600:]) > 0.85 * score_vectors(x[600:], y[600:])


def test_hamming_distances_are_monotonic_in_a_single_column(rng):
    x = np.sort(rng.normal(size=(300, 1)), axis=0)
    codes = FusedIndex().train(x).encode(x)
    distances = np.bitwise_count(codes ^ codes[0]).sum(axis=1, dtype=int)
    assert (np.diff(distances) >= 0).all()
    assert len(np.unique(distances)) > 100


@pytest.mark.parametrize("method", ["auto", "lsh"])
def test_a_code_that_ranks_randomly_causes_a_warning(rng, method):
    x, y = make_classes(rng, 400)
    with warnings.catch_warnings(action="error"):
        FusedIndex(32, method).train(x, labels=y)
    with pytest.warns(UserWarning, match="hardly better than chance"):
        index = FusedIndex(32, method).train(x, labels=rng.permutation(y))
    assert "chance" in index.info()["warnings"][0]


@pytest.mark.parametrize(("copy_count", "jitter"), [(2, 0), (2, 1e-3), (5, 0.02)])
def test_repeated_rows_do_not_inflate_the_holdout_score(rng, score_index, copy_count, jitter):
    x, y = make_classes(rng, 500, noise=3)
    rows = np.arange(400).repeat(copy_count)
    index = FusedIndex(64).train(x[rows] + rng.normal(0, jitter, (len(rows), 24)), labels=y[rows])
    reported_score = index.info()["held_out"]["mean_average_precision"]
    assert reported_score == pytest.approx(score_index(index, x[400:], y[400:]), abs=0.1)


def test_a_score_from_too_few_items_is_withheld(rng):
    x, y = make_classes(rng, 14)
    assert list(FusedIndex(8).train(x, labels=y % 2).info()["held_out"]) == ["withheld"]


def test_wide_sparse_features_give_a_small_encoder_that_preserves_rare_words(rng, tmp_path):
    def make_records(count):
        entity_words = rng.integers(50_000, size=(count // 2, 12)).repeat(2, axis=0)
        words = np.c_[entity_words, rng.integers(50_000, size=(count, 4))].ravel()
        coordinates = np.arange(words.size) // 16, words
        return sparse.csr_array((np.ones(words.size), coordinates), (count, 50_000))

    features = {name: make_records(600) for name in "ab"}
    index = FusedIndex().train(
        {name: x[:400] for name, x in features.items()}, pairs=np.arange(400).reshape(-1, 2)
    )
    index.add({name: x[400::2] for name, x in features.items()})
    index.save(tmp_path / "index")
    assert index.info()["bytes"] < 2 * 4096 * 256 * 2.3
    index = FusedIndex.load(tmp_path / "index")
    for query_features in ("ab", "a"):
        hits = index.search({name: features[name][401::2] for name in query_features}, 1)
        assert (hits.ids.ravel() == np.arange(100)).mean() > 0.9


def test_zero_is_not_a_fill_value_in_a_sparse_feature(rng):
    weights = (rng.random((300, 400)) < 0.03) * rng.uniform(0.3, 0.31, (300, 400))
    sample, _ = clean_sample(Sample({"words": weights.copy()}))
    np.testing.assert_array_equal(sample.arrays["words"], weights)
