"""Behaviour that needs a new process: loading, forking and SIGINT."""

import os
from textwrap import dedent

import pytest

from fusedindex.search import loading

SETUP_SCRIPT = """
import os, sys
import numpy as np
from fusedindex.search.scanner import Scanner
from fusedindex.search.store import CodeStore

codes = np.random.default_rng(0).integers(256, size=(500_000, 32), dtype=np.uint8)
scanner = Scanner([CodeStore.from_codes(codes)], [None], 2)
"""


@pytest.fixture(scope="module", autouse=True)
def cached_kernels():
    """Compile here, so that no script polls for a compiler process or compiles a second copy."""
    assert loading.try_load_scan(32)


def test_only_repeated_searches_load_the_scan_and_none_waits_for_numba(run_python):
    script = """
    from fusedindex.search import loading

    expected = scanner.search_nearest(codes[:1], 10)
    print("llvmlite" in sys.modules)
    while not loading.scan_policy.loaded:
        scanner.search_nearest(codes[:1], 10)
    print(np.array_equal(scanner.search_nearest(codes[:1], 10), expected), "numba" in sys.modules)
    """
    assert run_python(SETUP_SCRIPT + dedent(script)) == ["False", "True", "False"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork")
def test_a_forked_child_can_search_on_either_scan(run_python):
    script = """
    from fusedindex.search import loading

    for widths in ([], [32]):
        loading.scan_policy.loaded.update(widths)
        scanner.search_nearest(codes[:8], 10), scanner.search_radius(codes[:2], 10)
        if os.fork() == 0:
            os._exit(int((scanner.search_nearest(codes[:8], 1)[1][:, 0] != np.arange(8)).any()))
        print(os.wait()[1])
    """
    assert run_python(SETUP_SCRIPT + dedent(script)) == ["0", "0"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no timer signals")
def test_sigint_stops_a_long_search_during_loading_or_scanning_and_the_next_search_works(
    run_python,
):
    script = """
    import signal

    scanner = Scanner([CodeStore.from_codes(codes)] * 40, [None] * 40, 2)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in ("loading", "scanning"):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            scanner.search_nearest(codes[:200_000], 1)
        except KeyboardInterrupt:
            print(scanner.search_nearest(codes[5:6], 1)[1].item())
    """
    assert run_python(SETUP_SCRIPT + dedent(script)) == ["5", "5"]
