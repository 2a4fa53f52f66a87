"""Fused features against the best single one, and the truth of probabilities."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score
from sklearn.metrics.pairwise import cosine_similarity

from fusedindex import FusedIndex, StateError
from fusedindex.items import vector_signal

ITEM_COUNT, QUERY_COUNT = 1000, 200


def generate_features(rng, group_size, noise_levels):
    """Return features of stored items and then of queries, and which items match each query."""
    group_count = ITEM_COUNT // group_size
    groups = np.r_[np.arange(ITEM_COUNT) % group_count, rng.integers(group_count, size=QUERY_COUNT)]
    features = {
        name: rng.normal(size=(group_count, 64))[groups]
        + level * rng.normal(size=(len(groups), 64))
        for name, level in noise_levels.items()
    }
    return features, groups[ITEM_COUNT:, None] == groups[:ITEM_COUNT]


def select_rows(features, rows):
    return {name: values[rows] for name, values in features.items()}


def build_index(features, **supervision):
    index = FusedIndex(256, "lsh", keep_features=True, threads=1).train(features, **supervision)
    index.add(features)
    return index


def measure_hits(ids, is_match):
    scores = np.zeros(is_match.shape)
    np.put_along_axis(scores, ids, np.arange(10, 0, -1), 1)
    return ndcg_score(is_match, scores, k=10, ignore_ties=True)


@pytest.mark.parametrize(
    ("seed", "group_size", "level"), [(0, 2, 1.0), (1, 10, 1.2), (2, 50, 1.6), (3, 5, 1.1)]
)
def test_fusion_is_never_below_the_best_single_feature(seed, group_size, level, monkeypatch):
    rng = np.random.default_rng(seed)
    features, is_match = generate_features(rng, group_size, {"base": level, "useful": 1.3 * level})
    features["noise"] = rng.normal(size=(ITEM_COUNT + QUERY_COUNT, rng.choice([4, 64, 200]))) * 50
    items, queries = (
        select_rows(features, slice(ITEM_COUNT)),
        select_rows(features, slice(ITEM_COUNT, None)),
    )
    single_scores = {
        name: ndcg_score(
            is_match, cosine_similarity(queries[name], items[name]), k=10, ignore_ties=True
        )
        for name in features
    }
    if seed % 2:  # as in a large index, where codes find each feature's candidates
        monkeypatch.setattr(vector_signal, "_MAX_EXACT_SCAN_COST", 0)
    for names in (["base", "noise"], ["base", "useful"], ["base", "noise", "useful"]):
        index = build_index({name: items[name] for name in names})
        score = measure_hits(index.search({name: queries[name] for name in names}).ids, is_match)
        best_score = max(single_scores[name] for name in names)
        assert score > best_score + (0.01 if "useful" in names else -0.01), names


def test_a_feature_without_structure_still_finds_a_copy():
    rng = np.random.default_rng(0)
    features, is_match = generate_features(rng, 1, {"useful": 0.5})
    features["noise"] = rng.normal(size=(ITEM_COUNT + QUERY_COUNT, 64))
    index = build_index(select_rows(features, slice(ITEM_COUNT)))
    hits = index.search(select_rows(features, slice(ITEM_COUNT, None)))
    assert measure_hits(hits.ids, is_match) > 0.99
    assert index.search(select_rows(features, [0]), k=1).scores == pytest.approx(1, abs=0.001)


def test_weights_are_shares_of_z_scores():
    features, _ = generate_features(np.random.default_rng(0), 10, {"a": 1, "b": 1})
    features["b"] += 5  # its cosines vary far less
    items, queries = select_rows(features, slice(200)), select_rows(features, slice(-5, None))
    cosines = {name: cosine_similarity(queries[name], items[name]) for name in features}
    index = build_index(items)
    for weights in ({"a": 1}, {"a": 0, "b": 2}, {"a": 3, "b": 1}):
        expected = sum(
            weight * cosines[name] / cosines[name].std(axis=1, keepdims=True)
            for name, weight in weights.items()
        )
        actual = np.take_along_axis(expected, index.search(queries, weights=weights).ids, 1)
        assert actual == pytest.approx(-np.sort(-expected)[:, :10], abs=0.1)


def test_a_query_gets_the_same_hits_in_any_batch():
    features, _ = generate_features(np.random.default_rng(0), 10, {"a": 1, "b": 1})
    index = build_index(select_rows(features, slice(ITEM_COUNT)))
    queries = select_rows(features, slice(-3, None))
    queries["b"] = np.ma.masked_array(queries["b"], np.arange(3).repeat(64) == 1)
    hits = index.search(queries)
    for row, names in enumerate(["ab", "a", "ab"]):
        single = index.search({name: np.asarray(queries[name][row]) for name in names})
        assert single.ids[0].tolist() == hits.ids[row].tolist()
        assert single.scores[0] == pytest.approx(hits.scores[row], abs=1e-6)


def test_probabilities_are_true_or_absent_in_a_grown_index():
    rng = np.random.default_rng(0)
    entities = rng.normal(size=(700, 16))

    def add_noise(values):
        return values + 0.45 * rng.normal(size=values.shape)

    pairs = [(row, 700 + row, True) for row in range(300)] + [(0, 1, False)]
    index = build_index(add_noise(np.r_[entities, entities[:300]]), pairs=pairs)
    assert index.duplicate_pairs().probabilities is not None
    index.add(add_noise(rng.normal(size=(3000, 16))))
    assert index.duplicate_pairs().probabilities is None

    hits = index.search(add_noise(np.r_[entities[300:], rng.normal(size=(270, 16))]), k=3)
    is_match = hits.ids == np.r_[300:700, [-1] * 270][:, None]
    is_likely = hits.probabilities > 0.5
    assert hits.probabilities[is_likely].mean() == pytest.approx(
        is_match[is_likely].mean(), abs=0.1
    )


def test_clicks_between_items_keep_the_ranking_and_give_no_probabilities():
    features, is_match = generate_features(np.random.default_rng(0), 50, {"a": 1.6, "b": 2})
    items, queries = (
        select_rows(features, slice(ITEM_COUNT)),
        select_rows(features, slice(ITEM_COUNT, None)),
    )
    index = build_index(items)
    initial_score = measure_hits(index.search(queries).ids, is_match)
    clicks = list(enumerate(index.neighbors(np.arange(100), k=2).ids[:, 1]))
    codes = index.codes()
    with pytest.warns(UserWarning, match="keeps its old model"):
        assert np.array_equal(index.retrain(pairs=clicks).codes(), codes)

    hits = (index := build_index(items, pairs=clicks)).search(queries)
    assert measure_hits(hits.ids, is_match) > initial_score - 0.01
    assert hits.probabilities is None
    with pytest.raises(StateError, match="min_probability needs probabilities"):
        index.search(queries, min_probability=0.5)
