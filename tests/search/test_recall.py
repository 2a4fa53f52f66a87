"""`recall=` is attained on queries that calibration did not use."""

from functools import cache

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedindex import FusedIndex
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore

pytestmark = pytest.mark.usefixtures("numba_backend")

CODE_COUNT = 40_000
MAX_K = 100
WITHOUT_EVERY_TENTH = np.arange(CODE_COUNT) % 10 > 0


def select_quadrant(codes):
    """Return a mask that is correlated with `codes`: their first two bits are zero."""
    return codes[:, 0] & 3 == 0


def measure_recall(scanner, queries, k, recall):
    """Return the fraction of hits that are no farther than their query's true k-th."""
    kth_distances = scanner.search_nearest(queries, k)[0][:, -1:]
    return (scanner.search_nearest(queries, k, recall)[0] <= kth_distances).mean()


class GaussianDataset:
    """LSH codes of one Gaussian, which has no clusters for the cells to follow."""

    def __init__(self, copy_count, create_store):
        rng = np.random.default_rng(0)
        bits = rng.normal(size=(CODE_COUNT + 600, 10)) @ rng.normal(size=(10, 256)) > 0
        copies = bits[: CODE_COUNT // copy_count].repeat(copy_count, axis=0)
        bits[:CODE_COUNT] = copies ^ (rng.random((CODE_COUNT, 256), np.float32) < 0.01)
        self.codes, self.queries = np.split(np.packbits(bits, axis=1), [CODE_COUNT])
        self.store = create_store(self.codes)
        self.scanner = Scanner([self.store], [None], 2)


@pytest.fixture(scope="module", params=[1, 4, 100, 1000], ids="{} near copies of each".format)
def gaussian(request, create_partitioned_store):
    return GaussianDataset(request.param, create_partitioned_store)


@cache
def search_exact(dataset, mask_name):
    """Return a scanner with the named mask, and the true MAX_K distances of `dataset.queries`."""
    masks = {
        "none": None,
        "a tenth removed": WITHOUT_EVERY_TENTH,
        "one quadrant": select_quadrant(dataset.codes),
    }
    scanner = Scanner([dataset.store], [masks[mask_name]], 2)
    return scanner, scanner.search_nearest(dataset.queries, MAX_K)[0]


@pytest.mark.parametrize("k", [1, 10, 20, MAX_K])
@pytest.mark.parametrize("recall", [0.5, 0.9, 0.95, 0.99, 1])
@pytest.mark.parametrize("mask_name", ["none", "a tenth removed", "one quadrant"])
def test_recall_is_attained(gaussian, k, recall, mask_name):
    scanner, true_distances = search_exact(gaussian, mask_name)
    distances, _ = scanner.search_nearest(gaussian.queries, k, recall)
    assert (distances <= true_distances[:, k - 1 : k]).mean() >= recall


@pytest.mark.parametrize("k", [1, 10, 200])
def test_recall_is_attained_on_new_near_copies(gaussian, k):
    noise = np.packbits(np.random.default_rng(2).random((800, 256)) < 0.02, axis=1)
    queries = gaussian.codes[:: CODE_COUNT // 800] ^ noise
    assert measure_recall(gaussian.scanner, queries, k, 0.95) >= 0.95


def test_recall_is_attained_on_out_of_distribution_queries(gaussian):
    queries = np.random.default_rng(1).integers(256, size=(300, 32), dtype=np.uint8)
    assert measure_recall(gaussian.scanner, queries, 10, 0.95) >= 0.95


@pytest.mark.parametrize("gaussian", [1], indirect=True, ids="{} near copies of each".format)
def test_a_low_recall_skips_codes(gaussian):
    scanner = Scanner([gaussian.store], [None], 1)
    assert measure_recall(scanner, gaussian.codes[::50], 10, 0.5) < 0.85


@pytest.mark.parametrize("k", [1, 30, 4000])
def test_there_are_always_k_distinct_allowed_hits_at_their_true_distances(oracle, gaussian, k):
    queries = gaussian.queries[:20]
    codes = np.vstack([gaussian.codes, queries[:10]])
    allowed = select_quadrant(codes) | (np.arange(len(codes)) >= CODE_COUNT)
    stores = [gaussian.store, CodeStore.from_codes(codes[CODE_COUNT:])]
    scanner = Scanner(stores, np.split(allowed, [CODE_COUNT]), 2)
    distances, rows = scanner.search_nearest(queries, k, 0.5)
    assert allowed[rows].all()
    assert (np.diff(distances * np.int64(len(codes)) + rows) > 0).all()
    for query, query_distances, query_rows in zip(queries, distances, rows, strict=True):
        expected_distances = oracle.compute_distances(query[None], codes[query_rows])[0]
        np.testing.assert_array_equal(query_distances, expected_distances)
        np.testing.assert_array_equal(scanner.search_nearest(query[None], k, 0.5)[1][0], query_rows)
    assert (distances[:10, 0] == 0).all()


class MixtureDataset:
    """LSH codes of a Gaussian mixture, with generators of queries and masks."""

    def __init__(self, cluster_count, dimension, deviation, bit_count, create_store):
        rng = np.random.default_rng(cluster_count)
        self.deviation = deviation
        self.centres = rng.normal(size=(cluster_count, dimension))
        self.hyperplanes = rng.normal(size=(dimension, bit_count)).astype(np.float32)
        self.labels = rng.integers(cluster_count, size=CODE_COUNT)
        self.codes = self.encode_points(self.sample_points(self.labels, rng))
        self.store = create_store(self.codes)

    def sample_points(self, labels, rng):
        return rng.normal(self.centres[labels], self.deviation)

    def encode_points(self, points):
        return np.packbits(points.astype(np.float32) @ self.hyperplanes > 0, axis=1)

    def generate_queries(self, distribution, rng):
        """Return 500 queries. The "query clusters" that they derive from are the first tenth."""
        labels = rng.integers(len(self.centres) // 10, size=500)
        points = self.sample_points(labels, rng)
        if distribution == "between clusters":
            points += self.sample_points(rng.integers(len(self.centres), size=500), rng)
        elif distribution == "shifted":
            points += rng.normal(size=points.shape)
        elif distribution == "new clusters":
            points = rng.normal(size=points.shape)
        return self.encode_points(points)

    def generate_mask(self, mask_name, rng):
        if mask_name == "far from cell centres":
            partition = self.store.partition
            cells = partition.cell_starts.searchsorted(partition.positions, "right") - 1
            distances = np.bitwise_count(self.codes ^ partition.cell_centres[cells]).sum(axis=1)
            return distances > np.quantile(distances, 0.7)
        is_query_cluster = self.labels / len(self.centres) < 0.1
        return {
            "none": np.ones(CODE_COUNT, bool),
            "random": rng.random(CODE_COUNT) < 0.7,
            "query clusters": is_query_cluster,
            "other clusters": ~is_query_cluster,
            "mostly other clusters": ~is_query_cluster | (rng.random(CODE_COUNT) < 0.05),
            "one quadrant": select_quadrant(self.codes),
        }[mask_name]


MASK_NAMES = [
    *["none"] * 3,
    "random",
    "far from cell centres",
    "one quadrant",
    "query clusters",
    "other clusters",
    "mostly other clusters",
]


@pytest.fixture(scope="module", params=[(10, 16, 1, 256), (300, 64, 0.5, 256), (50, 24, 0.5, 64)])
def mixture(request, create_partitioned_store):
    return MixtureDataset(*request.param, create_partitioned_store)


@settings(max_examples=30)
@given(
    distribution=st.sampled_from(
        ["in distribution", "shifted", "between clusters", "new clusters"]
    ),
    mask_name=st.sampled_from(MASK_NAMES),
    k=st.sampled_from([10, 1, 4, 11, 100]),
    recall=st.sampled_from([0.95, 0.9, 0.8]),
    seed=st.integers(0, 1000),
)
def test_recall_is_attained_for_any_mask_and_query_distribution(
    mixture, distribution, mask_name, k, recall, seed
):
    rng = np.random.default_rng(seed)
    queries = mixture.generate_queries(distribution, rng)
    allowed = mixture.generate_mask(mask_name, rng)
    kth_distances = faiss.knn_hamming(queries, mixture.codes[allowed], k)[0][:, -1:]
    distances, rows = Scanner([mixture.store], [allowed], 2).search_nearest(queries, k, recall)
    assert allowed[rows].all()
    recalls = (distances <= kth_distances).mean(axis=1)
    standard_error = recalls.std() / len(recalls) ** 0.5
    assert recalls.mean() + 2 * standard_error >= recall


def test_recall_nearly_holds_for_each_cluster_of_queries(create_partitioned_store):
    """These clusters span groups, so some need many more open groups than others."""
    mixture = MixtureDataset(400, 64, 0.5, 256, create_partitioned_store)
    scanner = Scanner([mixture.store], [None], 2)
    rng = np.random.default_rng(0)
    recalls = []
    for label in range(100):
        queries = mixture.encode_points(mixture.sample_points(np.full(200, label), rng))
        recalls.append(measure_recall(scanner, queries, 10, 0.95))
    assert np.quantile(recalls, 0.05) >= 0.93


@pytest.mark.parametrize("distribution", ["in distribution", "new clusters"])
def test_neither_removals_nor_far_queries_make_every_search_exact(mixture, distribution):
    queries = mixture.generate_queries(distribution, np.random.default_rng(0))
    scanner = Scanner([mixture.store], [WITHOUT_EVERY_TENTH], 2)
    assert 0.5 <= measure_recall(scanner, queries, 10, 0.5) < 0.99


def test_recall_is_attained_with_an_index_filter_or_removals(mixture, monkeypatch):
    monkeypatch.setattr(CodeStore, CodeStore.with_partition.__name__, lambda *_: mixture.store)
    index = FusedIndex.from_codes(mixture.codes, None, {"cluster": mixture.labels})
    index.compact()
    queries = mixture.generate_queries("in distribution", np.random.default_rng(0))
    allowed = mixture.generate_mask("other clusters", np.random.default_rng(0))
    kth_distances = faiss.knn_hamming(queries, mixture.codes[allowed], 100)[0][:, -1:]
    where = {"cluster": {">=": len(mixture.centres) // 10}}
    filtered_hits = index.search_codes(queries, 100, where=where, recall=0.95)
    index.remove(np.flatnonzero(~allowed))
    for hits in (filtered_hits, index.search_codes(queries, 100, recall=0.95)):
        assert (hits.distances <= kth_distances).mean() >= 0.95


def test_exact_copies_are_found_at_any_recall(create_partitioned_store):
    distinct = np.random.default_rng(0).integers(256, size=(50, 32), dtype=np.uint8)
    scanner = Scanner([create_partitioned_store(np.tile(distinct, (200, 1)))], [None], 1)
    assert not scanner.search_nearest(distinct, 10, 0.5)[0].any()
    np.testing.assert_array_equal(np.diff(scanner.search_radius(distinct, 0)[0]), 200)
