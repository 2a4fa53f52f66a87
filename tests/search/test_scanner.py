"""Both scans against brute force, ties included."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedindex import limits
from fusedindex.errors import LimitError
from fusedindex.search import numba_scan
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore

# One width for each code path in the kernels, since each costs a compilation: shorter than a word,
# packed with one word per code, unpacked, packed with several words, and vectorised with a tail.
WIDTHS = [1, 4, 20, 32, 75]


@pytest.fixture(scope="module", autouse=True)
def small_jobs():
    """Divide even these searches into several jobs, of which some overflow their hit buffer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba_scan, "MIN_PARALLEL_BYTES", 1 << 14)
        patch.setattr(numba_scan, "MAX_JOB_BYTES", 1 << 20)
        patch.setattr(numba_scan, "MAX_BLOCK_QUERIES", 32)
        patch.setattr(numba_scan, "INITIAL_HIT_CAPACITY", 100)
        yield


def assert_exact_hits(scanner, oracle, queries, codes, allowed, k, radius):
    distances, rows = oracle.rank_codes(queries, codes, allowed)
    assert scanner.count == rows.shape[1]
    if k := min(k, scanner.count):
        hits = scanner.search_nearest(queries, k)
        np.testing.assert_array_equal(hits[0], distances[:, :k].astype(np.int32), strict=True)
        np.testing.assert_array_equal(hits[1], rows[:, :k], strict=True)
    offsets, *hits = scanner.search_radius(queries, radius)
    is_hit = distances <= radius
    np.testing.assert_array_equal(offsets, np.append(0, is_hit.sum(axis=1).cumsum()))
    np.testing.assert_array_equal(hits, [distances[is_hit], rows[is_hit]])


@pytest.mark.parametrize("width", WIDTHS)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 1000),
    sizes=st.lists(st.sampled_from([0, 1, 15, 17, 512, 700, 2100]), min_size=1, max_size=3),
    flip_rate=st.sampled_from([0, 0.01, 0.1, 0.5]),
    allowed_fraction=st.sampled_from([1, 1, 0.9, 0.3, 0.02, 0]),
    query_count=st.sampled_from([0, 1, 3, 20, 70]),
    k=st.sampled_from([1, 2, 10, 600, 10_000]),
    radius_fraction=st.sampled_from([0, 0.05, 0.3, 0.5, 2]),
    thread_count=st.integers(1, 3),
)
def test_hits_equal_brute_force(
    backend,
    oracle,
    create_partitioned_store,
    width,
    seed,
    sizes,
    flip_rate,
    allowed_fraction,
    query_count,
    k,
    radius_fraction,
    thread_count,
):
    rng = np.random.default_rng(seed)
    codes = oracle.generate_codes(seed, sum(sizes), width, flip_rate=flip_rate)
    allowed = rng.random(len(codes)) < allowed_fraction
    edges = np.cumsum(sizes)[:-1]
    stores = [
        create_partitioned_store(part, should_calibrate=False)
        if width == 32 and rng.random() < 0.7
        else CodeStore.from_codes(part)
        for part in np.split(codes, edges)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fusedindex.search.scanner.MAX_COPIED_BYTES", seed % 2 * 600 * width)
        scanner = Scanner(stores, np.split(allowed, edges), thread_count)
    queries = oracle.generate_codes(seed + 1, query_count, width, flip_rate=flip_rate)
    assert_exact_hits(scanner, oracle, queries, codes, allowed, k, int(radius_fraction * 8 * width))


@pytest.mark.parametrize("width", WIDTHS)
def test_cached_tiles_give_the_same_hits(numba_backend, oracle, monkeypatch, width):
    monkeypatch.setattr("fusedindex.search.scanner.TILE_CACHE_BYTE_RANGE", range(1 << 30))
    codes = oracle.generate_codes(0, 5300, width, flip_rate=0.2)
    allowed = np.r_[np.ones(1100, bool), np.random.default_rng(0).random(4200) < 0.6]
    stores = [CodeStore.from_codes(part) for part in np.split(codes, [1100])]
    scanner = Scanner(stores, np.split(allowed, [1100]), 2)

    def check_search(seed):
        queries = oracle.generate_codes(seed, (1, 1, 9)[seed % 3], width, flip_rate=0.2)
        k = (1, 10, 40, 130)[seed % 4]
        assert_exact_hits(scanner, oracle, queries, codes, allowed, k, 2 * width)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_search, range(80)))
    assert all("tiles" in vars(store) for store in stores)


@pytest.mark.parametrize("width", WIDTHS)
def test_codes_of_every_weight(backend, oracle, width):
    """From all zeros to all ones, which are the extremes of the sliced scan's counters."""
    rng = np.random.default_rng(0)
    codes = np.packbits(
        rng.random((1500, 8 * width)) < np.linspace(-0.1, 1.1, 1500)[:, None], axis=1
    )
    scanner = Scanner([CodeStore.from_codes(codes)], [None], 1)
    for radius in (0, 4 * width, 8 * width - 1, 8 * width):
        assert_exact_hits(scanner, oracle, codes[::47], codes, None, 5, radius)


def test_a_mask_that_allows_only_the_farthest_codes(backend, oracle, create_partitioned_store):
    codes, queries = oracle.generate_codes(0, 5000, 32), oracle.generate_codes(1, 40, 32)
    allowed = oracle.compute_distances(queries[:1], codes)[0] > 125
    for store in (CodeStore.from_codes(codes), create_partitioned_store(codes)):
        assert_exact_hits(Scanner([store], [allowed], 2), oracle, queries, codes, allowed, 7, 128)


def test_no_stores(backend, oracle):
    queries = oracle.generate_codes(0, 3, 32)
    assert_exact_hits(Scanner([], [], 2), oracle, queries, queries[:0], None, 1, 10)


def test_a_result_over_the_hit_limit_is_rejected(backend, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HITS", 3000)
    codes = np.zeros((1000, 32), np.uint8)
    scanner = Scanner([CodeStore.from_codes(codes)], [None], 2)
    assert len(scanner.search_radius(codes[:3], 0)[1]) == 3000
    assert len(scanner.search_radius(~codes, 0)[1]) == 0
    with pytest.raises(LimitError, match="smaller radius"):
        scanner.search_radius(codes[:4], 0)


def test_one_scanner_serves_many_threads(backend, oracle, create_partitioned_store):
    codes, queries = oracle.generate_codes(0, 4000, 32), oracle.generate_codes(1, 40, 32)
    scanner = Scanner(
        [create_partitioned_store(codes[:3000]), CodeStore.from_codes(codes[3000:])],
        [None, None],
        2,
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: scanner.search_nearest(queries, 10)[1], range(16)))
    np.testing.assert_array_equal(results, [oracle.rank_codes(queries, codes)[1][:, :10]] * 16)
