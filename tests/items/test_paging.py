"""The pages of a query are consecutive slices of one ranking, under filters and ties."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex import FusedIndex, InputError, Records, StateError
from fusedindex.items import reranking, searching, vector_signal

RNG = np.random.default_rng(0)
COUNT = 900
COPIES = RNG.integers(300, size=COUNT)  # so that most scores are tied
CLASSES = COPIES % 6
VECTORS = (RNG.normal(size=(6, 24))[np.arange(300) % 6] + 2 * RNG.normal(size=(300, 24)))[COPIES]
FEATURES = {"a": VECTORS[:, :12], "b": VECTORS[:, 12:]}
TEXTS = [f"w{row % 2}x w{row % 3}y w{row % 5}z" for row in COPIES]
FILTERS = [{}, {"where": {"part": {"<": 2}}}, {"ids": np.arange(0, COUNT + 50, 7)}]


@cache
def create_case(kind):
    """Return an index in two segments with removals, two queries and the options to search with."""
    features, queries, options, labels = FEATURES, None, {}, None
    if kind in ("codes", "projections", "cosine"):
        features = {"a": VECTORS}
    if kind in ("text", "hybrid", "record"):
        features = {**Records({"name": TEXTS}), "a": VECTORS}
        queries = ["w0x w1y", "w3z"]
        if kind == "hybrid":
            queries = {"record": queries, "a": VECTORS[:2] + 1}
        elif kind == "record":
            queries = Records({"name": queries})
    if kind == "learned":
        labels, options = CLASSES, {"min_probability": 0.3}
    if kind == "projections":
        options = {"rescore": True}
    keeps_features = kind not in ("codes", "projections")
    index = FusedIndex(32, "auto" if queries else "lsh", keep_features=keeps_features, threads=1)
    index.train(features, labels=labels)
    for rows in (slice(800), slice(800, None)):
        metadata = {"part": np.arange(COUNT)[rows] % 5}
        index.add({name: values[rows] for name, values in features.items()}, metadata=metadata)
    index.remove(np.arange(5, COUNT, 50))
    return index, queries or {name: values[:2] + 1 for name, values in features.items()}, options


def list_ids(hits, query):
    return [hit.id for hit in hits if hit.query == query]


@pytest.mark.parametrize(
    "kind", ["codes", "projections", "cosine", "fused", "learned", "text", "hybrid", "record"]
)
@pytest.mark.parametrize("item_filter", FILTERS, ids=["all", "where", "ids"])
@pytest.mark.parametrize("recall", [None, 0.8])
def test_pages_never_repeat_or_skip_a_hit(kind, item_filter, recall, monkeypatch):
    monkeypatch.setattr(reranking, "_MAX_EXHAUSTIVE_VALUES", 0)
    monkeypatch.setattr(vector_signal, "_MAX_EXACT_SCAN_COST", 0)
    index, queries, options = create_case(kind)
    options = options | {"recall": recall}
    whole = index.search(queries, COUNT, **item_filter, **options)
    rng = np.random.default_rng(len(kind))
    bounds = [0, *np.sort(rng.choice(np.arange(1, 130), 6, replace=False)).tolist(), COUNT]
    pages = [
        index.search(queries, stop - start, offset=start, **item_filter, **options)
        for start, stop in pairwise(bounds)
    ]
    allowed = set(index.ids(where=item_filter.get("where"))) & set(
        item_filter.get("ids", index.ids())
    )
    for query in range(2):
        expected = [hit for hit in whole if hit.query == query]
        assert [hit for page in pages for hit in page if hit.query == query] == expected
        ids = list_ids(whole, query)
        assert len(ids) == len(set(ids)) > 0 and set(ids) <= allowed
        if kind not in ("text", "learned"):
            assert set(ids) == allowed
    assert whole.scores is None or np.ma.all(np.diff(whole.scores) <= 0)


@given(st.sampled_from(["codes", "cosine", "fused"]), st.integers(1, 40), st.integers(0, 40))
def test_neighbors_have_pages_too(kind, k, offset):
    index = create_case(kind)[0]
    page = index.neighbors([0, 1], k, offset=offset)
    assert page.ids.tolist() == index.neighbors([0, 1], 100).ids[:, offset : offset + k].tolist()
    assert (page.ids != [[0], [1]]).all()
    assert page.to_arrow()["rank"][0].as_py() == offset + 1


def test_the_first_hits_do_not_depend_on_k():
    vectors = np.random.default_rng(0).normal(size=(3000, 64))
    index = FusedIndex(16, "lsh", keep_features=True).train(vectors[:200])
    index.add(vectors)
    whole = index.search(vectors[:20] + 1, 150)
    for k in (1, 10, 11, 32, 33, 100):
        assert np.array_equal(index.search(vectors[:20] + 1, k).ids, whole.ids[:, :k])


@pytest.mark.parametrize("group_size", [None, 2, 100], ids=["fused", "pairs", "classes"])
def test_one_scan_gives_the_hits_of_a_scan_per_stage(group_size, monkeypatch):
    """With `recall`, each stage has a scan of its own, which is exact in an index this small."""
    monkeypatch.setattr(searching, "_can_deepen", lambda *_: False)
    rng = np.random.default_rng(0)
    labels = np.arange(600) // (group_size or 10)
    features = {
        name: rng.normal(size=(600, 64))[labels] + rng.normal(size=(600, 64)) for name in "ab"
    }
    index = FusedIndex(32, "lsh", keep_features=True, threads=1)
    index.train(features, labels=labels if group_size else None)
    for shift in range(3):
        index.add({name: np.roll(values, shift, axis=1) for name, values in features.items()})
    queries = {name: values[:20] + 1 for name, values in features.items()}
    options = {"min_probability": 1e-4} if group_size else {}
    for k in (11, 100):
        expected = index.search(queries, k, recall=0.99, **options)
        assert list(index.search(queries, k, **options)) == list(expected)


def test_pages_of_an_approximate_scan_are_disjoint(monkeypatch):
    index, queries, _ = create_case("codes")
    scanner_type = type(index.get_scanner(index.working_copy.snapshot, None))
    search_exactly = scanner_type.search_nearest

    def search_approximately(scanner, codes, k, recall):
        distances, rows = search_exactly(scanner, codes, k + 1, None)
        return np.delete(distances, k // 2, axis=1), np.delete(rows, k // 2, axis=1)

    monkeypatch.setattr(scanner_type, "search_nearest", search_approximately)
    pages = [index.search(queries, 7, offset=7 * page, recall=0.9).ids[0] for page in range(9)]
    assert len(set(np.concatenate(pages))) == 63


def test_hits_below_min_probability_are_masked():
    index, queries, _ = create_case("learned")
    hits = index.search(queries)
    threshold = float(np.median(hits.probabilities))
    filtered = index.search(queries, min_probability=threshold)
    assert list(filtered) == [hit for hit in hits if np.float32(hit.probability) >= threshold]
    assert filtered.counts.tolist() == (hits.probabilities >= threshold).sum(axis=1).tolist()
    assert len(filtered) == filtered.to_arrow().num_rows == filtered.counts.sum()
    assert np.ma.is_masked(filtered.ids)
    expected = [[None if id is None else id % 5 for id in row] for row in filtered.ids.tolist()]
    assert index.metadata(filtered.ids)["part"] == expected


@pytest.mark.parametrize(
    ("kind", "options", "error_type", "message"),
    [
        ("fused", {"offset": -1}, InputError, "offset must be"),
        ("fused", {"weights": [1, 2]}, InputError, "weights must map"),
        ("fused", {"weights": {"a": -1}}, InputError, r"weights\['a'\]"),
        ("fused", {"weights": {"a": float("nan")}}, InputError, r"weights\['a'\]"),
        ("fused", {"weights": {"a": 0}}, InputError, "above 0"),
        ("fused", {"weights": {"c": 1}}, InputError, "'c', but the index compares 'a', 'b'"),
        ("fused", {"weights": {"a": 1}, "rescore": False}, InputError, "rescore=False"),
        ("fused", {"min_probability": 2}, InputError, "from 0 to 1"),
        ("fused", {"min_probability": 0.5}, StateError, "not trained on enough"),
        ("fused", {"ids": ["text"]}, InputError, "integer ids"),
        ("text", {"weights": {"a": 1}}, InputError, "every feature of the query"),
        ("codes", {"weights": {"a": 1}}, StateError, "keep_features=True"),
    ],
)
def test_invalid_options_are_rejected(kind, options, error_type, message):
    index, queries, _ = create_case(kind)
    with pytest.raises(error_type, match=message):
        index.search(queries, **options)


@pytest.mark.parametrize("kind", ["codes", "cosine", "fused", "text", "hybrid", "record"])
@pytest.mark.parametrize("options", [{"ids": []}, {"offset": 10**30}, {"where": {"part": 9}}])
def test_a_page_may_be_empty(kind, options):
    index, queries, _ = create_case(kind)
    assert index.search(queries, **options).ids.shape == (2, 0)
