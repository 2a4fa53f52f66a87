import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore
from fusedindex.search.threshold_scan import SAMPLE_STRIDE

CODE_COUNT = 9000
FIRST_STORE_SIZE = 6000
WIDTH = 8
K = 130


@pytest.mark.usefixtures("numba_backend")
@given(
    seed=st.integers(0, 99),
    distribution=st.sampled_from(["random", "copies", "near only in the sample"]),
    query_count=st.sampled_from([1, 7, 70]),
    is_masked=st.booleans(),
)
def test_hits_equal_brute_force_even_if_the_sample_is_biased(
    seed, distribution, query_count, is_masked
):
    rng = np.random.default_rng(seed)
    codes = rng.integers(256, size=(CODE_COUNT, WIDTH), dtype=np.uint8)
    queries = rng.integers(256, size=(query_count, WIDTH), dtype=np.uint8)
    if distribution == "copies":
        codes = codes[rng.integers(3, size=CODE_COUNT)]
    elif distribution == "near only in the sample":
        codes[: 40 * SAMPLE_STRIDE : SAMPLE_STRIDE] = queries[0]
    allowed = (rng.random(CODE_COUNT) < 0.7) | (not is_masked)
    stores = [CodeStore.from_codes(part) for part in np.split(codes, [FIRST_STORE_SIZE])]
    scanner = Scanner(stores, np.split(allowed, [FIRST_STORE_SIZE]), 2)
    distances, rows = scanner.search_nearest(queries, K)
    assert "_sample" in vars(scanner)
    true_distances = np.bitwise_count(queries[:, None] ^ codes).sum(axis=2) + 999 * ~allowed
    assert np.array_equal(rows, np.argsort(true_distances, axis=1, kind="stable")[:, :K])
    assert np.array_equal(distances, np.take_along_axis(true_distances, rows, axis=1))
