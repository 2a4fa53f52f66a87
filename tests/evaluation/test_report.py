import json
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import average_precision_score, roc_auc_score

from fusedindex import FusedIndex, InputError, MissingExtraError, StorageError
from fusedindex.evaluation import retrieval

RNG = np.random.default_rng(0)
CLASSES = np.arange(150) % 6
TAGS = RNG.random((150, 80)) < 0.02
MARKUP_NAME = "$\\nope{$ <b>"
VECTORS = RNG.normal(size=(6, 8))[CLASSES] + RNG.normal(size=(150, 8))
FEATURES = {"plain": VECTORS[:, :5], MARKUP_NAME: VECTORS[:, 5:]}


@pytest.fixture(scope="module")
def index():
    return FusedIndex(16, "random").train(FEATURES)


@pytest.fixture(scope="module")
def scores(index):
    bits = np.unpackbits(index.encode(FEATURES), axis=1)
    return -(bits[:, None] != bits).sum(axis=2)


def select_rows(rows):
    return {name: array[rows] for name, array in FEATURES.items()}


def remove_diagonal(table):
    return table[~np.eye(150, dtype=bool)].reshape(150, 149)


def compute_mean_average_precision(relevant, scores):
    queries = zip(relevant, scores, strict=True)
    return np.mean([average_precision_score(*query) for query in queries if query[0].any()])


def assert_agrees_with_scikit_learn(report, relevant, scores):
    pooled = relevant.ravel(), scores.ravel()
    assert report.roc_area == pytest.approx(roc_auc_score(*pooled))
    assert report.pr_area == pytest.approx(average_precision_score(*pooled))
    assert report.mean_average_precision == pytest.approx(
        compute_mean_average_precision(relevant, scores)
    )


@pytest.mark.parametrize("labels", [CLASSES, TAGS], ids=["classes", "tags"])
def test_items_query_each_other_block_by_block(index, scores, labels, monkeypatch):
    monkeypatch.setattr(retrieval, "_ITEM_BLOCK_SIZE", 40)
    relevant = labels[:, None] == labels if labels.ndim == 1 else labels @ labels.T
    report = index.evaluate(FEATURES, labels=labels)
    assert_agrees_with_scikit_learn(report, remove_diagonal(relevant), remove_diagonal(scores))
    assert report.matching_distances.sum() == np.triu(relevant, 1).sum()
    assert json.loads(json.dumps(report.to_dict()))["n_queries"] == 150


def test_queries_are_numbered_with_the_items_classes(index, scores):
    names = np.array(list("fedcba"))[CLASSES]
    is_query, is_item = CLASSES < 2, CLASSES > 0
    query_arguments = {"queries": select_rows(is_query), "query_labels": list(names[is_query])}
    report = index.evaluate(select_rows(is_item), labels=names[is_item], **query_arguments)
    assert_agrees_with_scikit_learn(
        report, names[is_query, None] == names[is_item], scores[is_query][:, is_item]
    )


def test_queries_may_have_several_labels(index, scores):
    query_arguments = {
        "queries": select_rows(slice(30)),
        "query_labels": sparse.csr_array(TAGS[:30]),
    }
    report = index.evaluate(FEATURES, labels=TAGS, **query_arguments)
    assert_agrees_with_scikit_learn(report, TAGS[:30] @ TAGS.T, scores[:30])


def test_listed_pairs_give_the_curves_and_their_transitive_closure_the_ranking(index, scores):
    a, b, match = np.array([(i, i + j, j == 6) for i in range(144) for j in (1, 6)]).T
    pairs = [(f"id{x}", f"id{y}", is_match) for x, y, is_match in zip(a, b, match, strict=True)]
    report = index.evaluate(FEATURES, pairs=pairs, ids=[f"id{row}" for row in range(150)])
    assert report.from_pairs
    assert report.roc_area == pytest.approx(roc_auc_score(match, scores[a, b]))
    assert report.pr_area == pytest.approx(average_precision_score(match, scores[a, b]))
    expected = compute_mean_average_precision(
        remove_diagonal(CLASSES[:, None] == CLASSES), remove_diagonal(scores)
    )
    assert report.mean_average_precision == pytest.approx(expected)


def test_a_chain_through_every_item_does_not_make_every_hit_relevant(index, scores):
    report = index.evaluate(FEATURES, pairs=[(i, i + 1) for i in range(149)])
    relevant = np.abs(np.subtract.outer(range(150), range(150))) == 1
    assert_agrees_with_scikit_learn(report, remove_diagonal(relevant), remove_diagonal(scores))


def test_sampled_queries_find_rare_matches_and_represent_all_queries(index, monkeypatch):
    labels = np.where(np.arange(150) < 24, CLASSES, np.arange(150))
    exact = index.evaluate(FEATURES, labels=labels)
    monkeypatch.setattr(retrieval, "MAX_COMPARISONS", 1)
    monkeypatch.setattr(retrieval, "MIN_QUERY_COUNT", 80)
    sampled = index.evaluate(FEATURES, labels=labels)
    assert sampled.n_queries == 24 + 20
    assert sampled.mean_average_precision == exact.mean_average_precision
    assert sampled.other_distances.sum() == pytest.approx(exact.other_distances.sum(), rel=0.01)
    assert sampled.pr_area == pytest.approx(exact.pr_area, rel=0.2)


def test_a_huge_k_takes_every_item(index):
    report = index.evaluate(FEATURES, labels=CLASSES, k=10**30)
    assert (report.precision_at_k, report.recall_at_k) == pytest.approx((24 / 149, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs pairs or labels"),
        ({"labels": CLASSES, "k": 0}, "k must be"),
        ({"labels": CLASSES, "queries": FEATURES}, "query_labels"),
        ({"labels": CLASSES, "queries": FEATURES, "query_labels": CLASSES + 6}, "no query"),
        ({"labels": CLASSES, "queries": FEATURES, "query_labels": TAGS}, "80"),
        ({"labels": CLASSES, "queries": FEATURES, "query_labels": CLASSES.astype(str)}, "text"),
        ({"labels": CLASSES * 0, "queries": FEATURES, "query_labels": CLASSES * 0}, "every"),
        ({"labels": pd.Series(CLASSES)[::-1], "ids": pd.Series(range(150))}, "row index"),
    ],
)
def test_invalid_arguments_are_rejected(index, arguments, message):
    with pytest.raises(InputError, match=message):
        index.evaluate(FEATURES, **arguments)


def test_the_plot_shows_names_as_text(index, tmp_path):
    report = index.evaluate(FEATURES, labels=CLASSES)
    assert report.feature_shares == {"plain": 0.5, MARKUP_NAME: 0.5}
    report.plot(tmp_path / "report.svg")
    assert "$\\nope{$ &lt;b&gt;" in (tmp_path / "report.svg").read_text()


def test_a_failed_plot_reports_its_cause(index, tmp_path, monkeypatch):
    report = index.evaluate(FEATURES, labels=CLASSES)
    with pytest.raises(InputError, match="must end in"):
        report.plot(tmp_path / "features.csv")
    with pytest.raises(StorageError, match="absent"):
        report.plot(tmp_path / "absent" / "report.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(MissingExtraError, match=r"extra \[plot\]"):
        report.plot(tmp_path / "report.png")
    assert not list(tmp_path.iterdir())
