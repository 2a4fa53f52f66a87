"""With fused or learned scores, `recall=` is attained against scoring every item."""

from functools import cache

import numpy as np
import pytest
from scipy.sparse import csr_array

from fusedindex import FusedIndex
from fusedindex.items import reranking
from fusedindex.matching.scorer import CandidateBudget

ITEM_COUNT = 6000
KINDS = ["fused", "sparse", "pairs", "classes"]


@cache
def build_case(kind):
    """Return an index in two segments with removals, whose code is short, and queries."""
    rng = np.random.default_rng(0)
    labels = np.arange(ITEM_COUNT + 60) % (3000 if kind == "pairs" else 10)
    features = {}
    for name in "a" if kind == "sparse" else "ab":
        values = rng.normal(rng.normal(size=(3000, 24))[labels], 1.5)
        features[name] = csr_array(values * (values > 1)) if kind == "sparse" else values

    def take_rows(rows):
        return {name: values[rows] for name, values in features.items()}

    index = FusedIndex(32, "lsh", keep_features=True, threads=2)
    training_rows = np.r_[:400, 3000:3400]
    is_supervised = kind in ("pairs", "classes")
    index.train(take_rows(training_rows), labels=labels[training_rows] if is_supervised else None)
    for rows in np.split(np.arange(ITEM_COUNT), [5500]):
        index.add(take_rows(rows), metadata={"part": labels[rows] % 10})
    index.remove(np.arange(0, ITEM_COUNT, 11))
    return index, take_rows(np.arange(ITEM_COUNT, ITEM_COUNT + 60))


def score_every_item(index, queries, k, where):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CandidateBudget, "count_candidates", lambda _, k, item_count: item_count)
        return index.search(queries, k, where=where)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", [None, {"part": {"<": 5}}], ids=["all", "filtered"])
def test_recall_is_attained(kind, where, monkeypatch):
    index, queries = build_case(kind)
    expected = score_every_item(index, queries, 25, where).ids
    monkeypatch.setattr(CandidateBudget, "count_candidates", lambda _, k, n: min(5 * k, n))

    def measure_recall(k, recall):
        ids = index.search(queries, k, where=where, recall=recall).ids
        return (ids[:, None] == expected[:, :k, None]).sum() / ids.size

    assert measure_recall(10, None) < 0.9
    for k, recall in (1, 0.95), (10, 0.9), (10, 0.95), (25, 0.95):
        assert measure_recall(k, recall) >= recall


@pytest.mark.parametrize("kind", KINDS)
def test_a_recall_of_one_scores_every_item_in_chunks(kind, monkeypatch):
    index, queries = build_case(kind)
    queries = {name: values[:5] for name, values in queries.items()}
    expected = score_every_item(index, queries, 10, None)
    monkeypatch.setattr(reranking, "_MAX_CHUNK_CANDIDATES", 500)
    hits = index.search(queries, recall=1)
    assert hits.ids.tolist() == expected.ids.tolist()
    np.testing.assert_allclose(hits.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize("kind", ["fused", "pairs"])
def test_neighbors_do_not_depend_on_the_batch(kind):
    index, _ = build_case(kind)
    ids = np.arange(1, 9)
    hits = index.neighbors(ids, 12, recall=0.9)
    assert (hits.ids != ids[:, None]).all()
    assert hits.ids.tolist() == [
        index.neighbors([id], 12, recall=0.9).ids[0].tolist() for id in ids
    ]
