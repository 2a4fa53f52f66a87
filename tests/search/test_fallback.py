"""Searches return the same results where kernels cannot load."""

import sys

import numpy as np
import pytest

from fusedindex import limits
from fusedindex.errors import KernelError, LimitError
from fusedindex.jit.kernels import Kernel
from fusedindex.matching.pairs import unpack_pairs
from fusedindex.records import code_search
from fusedindex.search import loading, range_join, scanner
from fusedindex.search.store import CodeStore

HARDENED_SCRIPT = """
import ctypes, sys
import numpy as np
from fusedindex import FusedIndex, KernelError, link
from fusedindex.jit import policy

PR_SET_MDWE = 65
if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0) != 0:
    print("unsupported")
    sys.exit()
policy.LOAD_SECONDS = policy.COMPILE_SECONDS = 0
items = np.random.default_rng(0).standard_normal((200, 16))
index = FusedIndex(method="lsh", keep_features=True).train(items)
index.add(items)
print(index.search(items[7], k=1).ids.item())
try:
    link({"title": ["red fox", "red fox", "blue hen"]})
except KernelError as error:
    print("executable memory" in str(error))
"""


@pytest.fixture
def codes(oracle):
    return oracle.generate_codes(0, 300, 32)


@pytest.fixture
def failing_kernels(monkeypatch):
    def raise_kernel_error(*arguments):
        raise KernelError("kernels are unavailable")

    monkeypatch.setattr(Kernel, "__call__", raise_kernel_error)
    monkeypatch.setattr(loading, "should_use_numba", lambda *_: False)
    monkeypatch.setattr(loading, "try_load_scan", lambda width: False)


def test_radius_search_enforces_the_hit_limit(failing_kernels, oracle, codes, monkeypatch):
    distances = oracle.compute_distances(codes, codes)
    monkeypatch.setattr(scanner, "MAX_FAISS_BATCH_HITS", 7 * len(codes))
    monkeypatch.setattr(limits, "MAX_HITS", np.count_nonzero(distances <= 20))
    search = scanner.Scanner([CodeStore.from_codes(codes)], [None], 2).search_radius
    offsets, _, rows = search(codes, 20)
    expected_rows = [np.flatnonzero(row <= 20).tolist() for row in distances]
    assert [sorted(hits) for hits in np.split(rows, offsets[1:-1])] == expected_rows
    with pytest.raises(LimitError):
        search(codes, 21)


def test_bucket_search_becomes_exhaustive(failing_kernels, oracle, codes, monkeypatch):
    monkeypatch.setattr(code_search, "MIN_BUCKETED_CODES", 1)
    _, expected_rows = oracle.rank_codes(codes, codes)
    keyed, queries = code_search.KeyedCodes.from_codes(np.r_[codes, codes]), np.arange(len(codes))
    [keys] = code_search.find_nearest_pairs(keyed, [(queries, queries + len(codes))], 3)
    np.testing.assert_array_equal(
        unpack_pairs(keys)[:, 1].reshape(-1, 3) - len(codes), expected_rows[:, :3]
    )


def test_duplicate_pairs_are_found_by_a_scan(failing_kernels, oracle, codes, monkeypatch):
    # Only the first decision, which selects the substring search, is for numba.
    decisions = iter([True])
    monkeypatch.setattr(loading, "should_use_numba", lambda *_: next(decisions, False))
    monkeypatch.setattr(range_join, "SORT_COST", 0)
    monkeypatch.setattr(range_join, "COMPARISON_COST", 0)
    expected_pairs = np.nonzero(np.triu(oracle.compute_distances(codes, codes) <= 15, 1))
    np.testing.assert_array_equal(range_join.find_pairs(codes, 15, 2)[:2], expected_pairs)


def test_a_store_stays_unpartitioned(failing_kernels, create_partitioned_store, codes):
    store = create_partitioned_store(codes)
    assert store.partition is None
    np.testing.assert_array_equal(store.take_codes(), codes)


@pytest.mark.skipif(sys.platform != "linux", reason="PR_SET_MDWE is specific to Linux")
def test_without_executable_memory_search_succeeds_and_link_names_the_cause(run_python):
    output = run_python(HARDENED_SCRIPT)
    if output == ["unsupported"]:
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert output == ["7", "True"]
