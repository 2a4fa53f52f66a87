"""Labelled queries in training, retraining and evaluation; and retraining's check on new labels."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from fusedindex import FusedIndex, InputError
from fusedindex.training import pipeline

RNG = np.random.default_rng(0)
ITEM_COUNT, LOGGED_COUNT = 400, 240
CLICKED = RNG.permutation(ITEM_COUNT)
ITEMS = {name: RNG.normal(size=(ITEM_COUNT, 12)) for name in ("a", "b")}
# Only labels can show that the second feature of a query is that of an unrelated item.
QUERIES = {
    "a": ITEMS["a"][CLICKED] + 0.5 * RNG.normal(size=(ITEM_COUNT, 12)),
    "b": RNG.permutation(ITEMS["b"]),
}
IDS = np.array([f"item-{row}" for row in range(ITEM_COUNT)])


def select_queries(rows, ids=IDS):
    queries = {name: values[rows] for name, values in QUERIES.items()}
    return {"queries": queries, "query_pairs": list(enumerate(ids[CLICKED[rows]].tolist()))}


LOG, TEST = select_queries(slice(LOGGED_COUNT)), select_queries(slice(LOGGED_COUNT, None))


def build_index(method="lsh", keep_features=True, **supervision):
    index = FusedIndex(64, method, keep_features=keep_features, threads=1)
    index.train(ITEMS, ids=IDS, **supervision).add(ITEMS, IDS)
    return index


def measure_accuracy(index, **options):
    ids = index.search(TEST["queries"], k=1, **options).ids[:, 0]
    return (ids == IDS[CLICKED[LOGGED_COUNT:]]).mean()


def test_queries_teach_the_weights_and_are_kept(tmp_path):
    index = build_index()
    assert measure_accuracy(index) < 0.4
    index.retrain(**LOG).save(tmp_path / "index")
    index = FusedIndex.load(tmp_path / "index")
    assert measure_accuracy(index) > 0.8
    assert measure_accuracy(index.retrain()) > 0.8
    assert index.search(TEST["queries"]).probabilities is None
    index.remove([LOG["query_pairs"][0][1]])
    assert index.info()["n_queries"] == LOGGED_COUNT - 1
    index.forget_queries()
    assert "n_queries" not in index.info()
    assert not len(index.working_copy.snapshot.label_store)
    assert measure_accuracy(index.retrain()) < 0.4


def test_train_takes_queries_whose_items_are_rows():
    rows = np.arange(ITEM_COUNT)
    index = FusedIndex(64, "lsh", keep_features=True, threads=1)
    index.train(ITEMS, **select_queries(slice(LOGGED_COUNT), rows)).add(ITEMS, IDS)
    assert measure_accuracy(index) > 0.8
    assert measure_accuracy(index.retrain()) > 0.8


def test_queries_teach_the_bits():
    index = build_index("auto", keep_features=False)
    initial_accuracy = measure_accuracy(index)
    assert measure_accuracy(index.retrain(features=ITEMS, **LOG)) > initial_accuracy + 0.15
    assert np.array_equal(index.codes(), index.encode(ITEMS))


def test_random_clicks_keep_the_old_weights():
    index = build_index()
    expected = index.search(TEST["queries"]).ids
    with pytest.warns(UserWarning, match="keeps its old weights"):
        index.retrain(**select_queries(slice(LOGGED_COUNT), np.roll(IDS, 1)))
    assert (index.search(TEST["queries"]).ids == expected).mean() > 0.9


def test_a_non_match_ranks_lower_and_a_later_label_replaces_an_earlier():
    index, query = build_index(), {name: values[:1] for name, values in QUERIES.items()}
    first, second, *_, last = index.search(query).ids[0]
    pairs = [(0, first), (0, last), (0, first, False), (0, second, None)]
    hit_ids = index.retrain(queries=query, query_pairs=pairs).search(query).ids[0].tolist()
    assert hit_ids[:2] == [last, second] and first not in hit_ids


@pytest.mark.parametrize("has_removals", [False, True])
def test_labels_that_make_the_ranking_worse_are_stored_but_not_learned(has_removals, monkeypatch):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(150, 32)).repeat(2, 0) + 0.3 * rng.normal(size=(300, 32))
    index = FusedIndex(64, "lsh", threads=1).train(vectors)
    index.add(vectors)
    if has_removals:
        index.upsert(vectors[-1:], [299])
    model, codes = index.working_copy.snapshot.model, index.codes()

    fit_model = pipeline.fit_model

    def fit_badly(settings, batch, supervision, *arguments):
        if supervision is not None:
            first_columns = batch.sources["feature"] * (np.arange(32) < 2)
            batch = replace(batch, sources={"feature": first_columns})
        return fit_model(settings, batch, supervision, *arguments)

    monkeypatch.setattr(pipeline, "fit_model", fit_badly)
    index.remember(pairs=np.arange(300).reshape(-1, 2))
    for _ in range(2):
        with pytest.warns(UserWarning, match="worse .* keeps its old model"):
            index.retrain(features=vectors)
        assert np.array_equal(index.codes(), codes)
    assert (index.working_copy.snapshot.model is model) != has_removals
    monkeypatch.undo()
    assert not len(
        index.retrain(features=vectors).working_copy.snapshot.label_store.unlearned_items
    )


@pytest.mark.parametrize("keep_features", [False, True])
def test_evaluate_measures_what_search_returns(keep_features):
    index = build_index(keep_features=keep_features)
    pairs = [*TEST["query_pairs"][1:], (1, IDS[0]), (2, IDS[0], False)]
    is_match = np.zeros((ITEM_COUNT - LOGGED_COUNT, ITEM_COUNT), bool)
    is_match[np.arange(len(is_match)), CLICKED[LOGGED_COUNT:]] = is_match[1, 0] = True
    rows = np.argmax(index.search(TEST["queries"], k=5).ids[:, :, None] == IDS, axis=2)
    scores = np.zeros(is_match.shape)
    np.put_along_axis(scores, rows, np.arange(5, 0, -1), 1)
    is_hit = np.take_along_axis(is_match, rows, 1)[1:]

    for items in ({}, {"features": ITEMS, "ids": IDS}):
        report = index.evaluate(**items, queries=TEST["queries"], query_pairs=pairs, k=5)
        assert report.ndcg == pytest.approx(ndcg_score(is_match[1:], scores[1:], k=5))
        assert report.reciprocal_rank == pytest.approx(
            np.mean(is_hit.any(1) / (is_hit.argmax(1) + 1))
        )
        assert report.precision_at_k == pytest.approx(
            is_hit.mean(), abs=0 if keep_features else 0.02
        )


def test_evaluate_measures_the_neighbors_of_labelled_items():
    index, classes = build_index(), (ITEMS["a"][:, :3] > 0) @ [1, 2, 4]
    rows = np.argmax(index.neighbors(IDS).ids[:, :, None] == IDS, axis=2)
    discounts = 1 / np.log2(np.arange(2, 12))
    expected = ((classes[rows] == classes[:, None]) @ discounts).mean() / discounts.sum()
    assert index.evaluate(ITEMS, labels=classes).ndcg == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"queries": QUERIES}, "together|query_pairs"),
        ({"queries": QUERIES, "query_pairs": [(400, IDS[0])]}, "one of the 400 queries"),
        ({"queries": QUERIES, "query_pairs": [(-1, IDS[0])]}, "one of the 400 queries"),
        ({"queries": QUERIES, "query_pairs": [(0, "absent")]}, "'absent' is not in the index"),
        ({"queries": QUERIES, "query_pairs": [(0, IDS[0], "often")]}, "'often'"),
        ({"queries": {"c": QUERIES["a"]}, "query_pairs": [(0, IDS[0])]}, "unknown feature"),
        ({"queries": {"a": np.full(12, np.nan)}, "query_pairs": [(0, IDS[0])]}, "nan in row 0"),
    ],
)
def test_invalid_queries_change_nothing(arguments, message):
    index = build_index()
    snapshot = index.working_copy.snapshot
    for method in (index.retrain, index.evaluate):
        with pytest.raises(InputError, match=message):
            method(**arguments)
    assert index.working_copy.snapshot is snapshot
