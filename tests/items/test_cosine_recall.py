"""With one kept feature, `recall=` is attained against the cosines of all the items."""

import copy
import os
import pickle
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from fusedindex import CorruptIndexError, FusedIndex, InputError
from fusedindex.items import cosine
from fusedindex.search.cosine import probing

ITEM_COUNT = 12_000
QUERY_COUNT = 300
COSINE_TOLERANCE = 2e-5  # of the rounding of a query
CLUSTER_COUNT = 40


def normalize_rows(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def generate_clusters(rng, labels):
    """A mixture with a decaying spectrum, so that the projection drops some of it."""
    fixed = np.random.default_rng(0)
    centres = fixed.normal(size=(CLUSTER_COUNT, 97))
    return rng.normal(centres[labels], 0.8) / np.sqrt(np.arange(1, 98))


def generate_gaussian(rng, labels):
    return rng.normal(size=(len(labels), 12))


def generate_near_copies(rng, labels):
    originals = np.random.default_rng(0).normal(size=(200, 64))
    return rng.normal(originals[5 * labels + rng.integers(5, size=len(labels))], 0.05)


def generate_histograms(rng, labels):
    """Non-negative, with heavy tails."""
    return np.exp(generate_clusters(rng, labels)[:, :80] * 3)


GENERATORS = [generate_clusters, generate_gaussian, generate_near_copies, generate_histograms]


@cache
def build_index(generate):
    """Return an index, and its items. Its metadata is correlated with them in various ways."""
    rng = np.random.default_rng(1)
    labels = rng.integers(CLUSTER_COUNT, size=ITEM_COUNT)
    items = generate(rng, labels)
    means = np.array([items[labels == label].mean(axis=0) for label in range(CLUSTER_COUNT)])
    spreads = np.linalg.norm(normalize_rows(items) - normalize_rows(means)[labels], axis=1)
    metadata = {
        "cluster": labels,
        "uniform": rng.random(ITEM_COUNT),
        "is_outlier": spreads > np.quantile(spreads, 0.9),
    }
    index = FusedIndex(32, "lsh", keep_features=True, threads=2).train(items)
    index.add(items, metadata=metadata)
    return index, items


def generate_queries(generate, distribution):
    rng = np.random.default_rng(2)
    queries = generate(rng, rng.integers(CLUSTER_COUNT // 4, size=QUERY_COUNT))
    if distribution == "between clusters":
        return queries + generate(rng, rng.integers(CLUSTER_COUNT, size=QUERY_COUNT))
    if distribution == "noisy":
        return rng.normal(queries, queries.std())
    return queries


def compute_cosines(index, queries):
    """Return the (query_count, row_count) cosines with the stored values of all the rows."""
    snapshot = index.working_copy.snapshot
    [name] = snapshot.scorer.quantizers
    bounds = snapshot.model.encoder.bounds.get(name, (-np.inf, np.inf))
    items = snapshot.read_feature(name, np.arange(snapshot.row_count)).astype(np.float64)
    return normalize_rows(queries.clip(*bounds)) @ normalize_rows(items).T


def measure_recall(index, queries, k, recall, where=None):
    """Return the recall of a search, after checking that its hits are distinct and allowed."""
    hits = index.search(queries, k, recall=recall, where=where)
    allowed_ids = index.ids(where=where)
    assert np.isin(hits.ids, allowed_ids).all()
    assert (np.diff(np.sort(hits.ids)) > 0).all() and hits.ids.shape == (len(queries), k)
    cosines = compute_cosines(index, queries)
    snapshot = index.working_copy.snapshot
    kth_cosines = np.partition(cosines[:, snapshot.get_rows(allowed_ids)], -k)[:, -k, None]
    hit_rows = snapshot.get_rows(hits.ids.ravel()).reshape(hits.ids.shape)
    return (np.take_along_axis(cosines, hit_rows, 1) >= kth_cosines - COSINE_TOLERANCE).mean()


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize("distribution", ["like the items", "between clusters", "noisy"])
@pytest.mark.parametrize(
    ("k", "recall"), [(1, 0.95), (10, 0.8), (10, 0.95), (10, 0.99), (70, 0.95)]
)
def test_recall_is_attained(generate, distribution, k, recall):
    index, _ = build_index(generate)
    assert measure_recall(index, generate_queries(generate, distribution), k, recall) >= recall


@pytest.mark.parametrize("generate", GENERATORS)
@pytest.mark.parametrize(
    "where",
    [
        {"uniform": {"<": 0.5}},
        {"uniform": {"<": 0.05}},
        {"uniform": {"<": 0.01}},
        {"cluster": {"<": CLUSTER_COUNT // 4}},
        {"cluster": {">=": CLUSTER_COUNT // 4}},
        {"is_outlier": True},
    ],
    ids=str,
)
def test_recall_is_attained_under_a_filter(generate, where):
    index, _ = build_index(generate)
    queries = generate_queries(generate, "like the items")
    assert measure_recall(index, queries, 10, 0.95, where) >= 0.95


def test_a_low_recall_skips_items():
    index, _ = build_index(generate_gaussian)
    queries = generate_queries(generate_gaussian, "like the items")
    assert 0.5 <= measure_recall(index, queries, 10, 0.5) < 0.95


@pytest.mark.parametrize("values_per_job", [1 << 16, 1 << 22], ids=["chunks", "blocks"])
def test_a_recall_of_one_scores_every_item(values_per_job, monkeypatch):
    monkeypatch.setattr(cosine, "_VALUES_PER_JOB", values_per_job)
    index, _ = build_index(generate_clusters)
    assert measure_recall(index, generate_queries(generate_clusters, "noisy")[:20], 10, 1) == 1


def test_without_the_kernel_every_item_is_scored(monkeypatch):
    monkeypatch.setattr(cosine, "try_load_probe", lambda: False)
    index, _ = build_index(generate_gaussian)
    queries = generate_queries(generate_gaussian, "noisy")[:50]
    assert measure_recall(index, queries, 10, 0.51) == 1


def test_a_sorted_batch_has_the_hits_of_single_queries(monkeypatch):
    monkeypatch.setattr(probing, "_CACHE_BYTES", 0)
    index, _ = build_index(generate_clusters)
    queries = generate_queries(generate_clusters, "noisy")
    expected = [index.search(query, recall=0.8).ids[0].tolist() for query in queries]
    assert index.search(queries, recall=0.8).ids.tolist() == expected


def test_a_processor_without_avx2_gives_the_same_hits(tmp_path):
    index, _ = build_index(generate_clusters)
    queries = generate_queries(generate_clusters, "noisy")
    expected = index.search(queries, recall=0.8).ids
    copy.copy(index).save(tmp_path / "index")
    np.save(tmp_path / "queries.npy", queries)
    script = (
        "import numpy, fusedindex; index = fusedindex.FusedIndex.load('index'); "
        "numpy.save('ids.npy', index.search(numpy.load('queries.npy'), recall=0.8).ids)"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert np.load(tmp_path / "ids.npy").tolist() == expected.tolist()


def test_recall_is_attained_as_an_index_grows_and_shrinks(tmp_path):
    _, items = build_index(generate_clusters)
    rng = np.random.default_rng(3)
    queries = generate_queries(generate_clusters, "like the items")
    index = FusedIndex(32, "lsh", keep_features=True).train(items[:500])
    index.add(np.vstack([items, rng.normal(items, 0.1)]))
    index.save(tmp_path / "index")
    index = FusedIndex.load(tmp_path / "index")
    assert index.working_copy.snapshot.segments[0].inverted_file
    shifted = generate_clusters(rng, rng.integers(5, size=5500)) + 0.2
    for batch in np.split(shifted, [5000]):
        index.add(batch)
    assert index.info()["segments"] == 3
    queries = np.vstack([queries, queries + 0.2])
    assert measure_recall(index, queries, 10, 0.95) >= 0.95
    index.remove(np.unique(index.search(queries[::3], 10, recall=0.95).ids))
    assert measure_recall(index, queries, 10, 0.95) >= 0.95
    index.retrain()
    assert measure_recall(index, queries, 10, 0.95) >= 0.95


@pytest.mark.parametrize("generate", [generate_clusters, generate_gaussian])
def test_hits_have_the_scores_and_distances_of_any_other_search(generate):
    index, _ = build_index(generate)
    queries = generate_queries(generate, "noisy")[:40].astype(np.float32)
    hits = index.search(queries, recall=0.9)
    assert list(pickle.loads(pickle.dumps(index.search(queries, recall=0.9)))) == list(hits)
    assert list(index.search(queries.tolist(), recall=0.9)) == list(hits)
    for query, ids, scores, distances in zip(
        queries, hits.ids, hits.scores, hits.distances, strict=True
    ):
        for other in index.search(query, ids=ids), index.search(query, recall=0.9):
            assert (other.ids == ids).all() and (other.distances == distances).all()
            np.testing.assert_allclose(other.scores[0], scores, atol=1e-6)


def test_later_changes_to_queries_or_ids_do_not_change_distances():
    index, items = build_index(generate_gaussian)
    queries = items[:3] + 0.5
    expected = index.search(queries, recall=0.9).distances
    hits = index.search(queries, recall=0.9)
    queries[:] = hits.ids[:] = 0
    assert (hits.distances == expected).all()


@pytest.mark.parametrize("where", [None, {"uniform": {"<": 0.3}}, {"uniform": {"<": 0.003}}])
def test_pages_never_repeat_or_skip_a_hit(where):
    index, _ = build_index(generate_gaussian)
    queries = generate_queries(generate_gaussian, "noisy")[:30]
    whole = index.search(queries, 140, where=where, recall=0.5).ids
    for size in (7, 10):
        pages = [
            index.search(queries, size, offset=offset, where=where, recall=0.5).ids
            for offset in range(0, 140, size)
        ]
        assert np.hstack(pages).tolist() == whole.tolist()
    assert (np.diff(np.sort(whole)) > 0).all()
    assert whole.shape[1] == min(140, len(index.ids(where=where)))


def test_neighbors_attain_the_recall_without_themselves():
    index, items = build_index(generate_clusters)
    ids = np.arange(QUERY_COUNT)
    cosines = compute_cosines(index, items[ids])
    cosines[ids, ids] = -1
    expected = np.argsort(-cosines)[:, :10]
    hit_ids = index.neighbors(ids, recall=0.95).ids
    assert (hit_ids != ids[:, None]).all()
    assert (hit_ids[:, None] == expected[:, :, None]).sum() >= 0.95 * expected.size


def test_copies_and_zero_vectors_tie_in_order_of_insertion():
    distinct = np.vstack([np.zeros(40), np.random.default_rng(0).normal(size=(4, 40))])
    index = FusedIndex(32, "lsh", keep_features=True).train(np.tile(distinct, (1000, 1)))
    index.add(np.tile(distinct, (1000, 1)))
    hits = index.search(distinct, recall=0.9)
    assert hits.ids[1:].tolist() == (np.arange(1, 5)[:, None] + 5 * np.arange(10)).tolist()
    assert len(set(hits.ids[0])) == 10 and not hits.scores[0].any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_an_invalid_query_is_rejected(value):
    index, items = build_index(generate_gaussian)
    index.warm_up()
    with pytest.raises(InputError, match="expected a finite number"):
        index.search(np.r_[value, items[0, 1:]], recall=0.9)


def test_an_empty_scope_or_batch_has_no_hits():
    index, items = build_index(generate_gaussian)
    assert index.search(items[:2], recall=0.9, where={"cluster": -1}).ids.shape == (2, 0)
    assert not len(index.search(items[:0], recall=0.9))


def test_the_saved_file_gives_the_same_hits_and_checks_the_items_that_it_scores(tmp_path):
    _, items = build_index(generate_clusters)
    index = FusedIndex(32, "lsh", keep_features=True, threads=1).train(items)
    index.add(items)
    expected = list(index.search(items[:50], recall=0.8))
    assert [hit.id for hit in expected] == [
        hit.id for hit in build_index(generate_clusters)[0].search(items[:50], recall=0.8)
    ]
    index.save(tmp_path / "index")
    [feature] = index.working_copy.snapshot.segments[0].stored_features.values()
    cell = feature.cells[7].tobytes()
    with FusedIndex.load(tmp_path / "index") as loaded:
        assert loaded.working_copy.snapshot.segments[0].inverted_file
        assert list(loaded.search(items[:50], recall=0.8)) == expected
    index.close()
    del feature

    [path] = (tmp_path / "index").glob("segment-*")
    path.write_bytes(path.read_bytes().replace(cell, bytes([cell[0] ^ 1]) + cell[1:]))
    with pytest.raises(CorruptIndexError, match="checksum of an item"):
        FusedIndex.load(tmp_path / "index").search(items[7], recall=0.8)


@pytest.mark.parametrize(
    "change",
    [
        lambda file: {"blocks": file.blocks + ITEM_COUNT},
        lambda file: {"blocks": file.blocks[:-1]},
        lambda file: {"cell_starts": file.cell_starts[::-1]},
        lambda file: {"centroid_norms": file.centroid_norms[:-1]},
        lambda file: {"mean": file.mean.astype(np.float64)},
    ],
)
def test_an_inverted_file_that_points_outside_its_items_is_rejected(change):
    snapshot = build_index(generate_gaussian)[0].working_copy.snapshot
    file = cosine.find_cosine_feature(snapshot).get_inverted_file(snapshot.segments[0], 1)
    file.from_arrays(file._asdict(), ITEM_COUNT)
    with pytest.raises(ValueError, match="inverted file"):
        file.from_arrays(file._asdict() | change(file), ITEM_COUNT)
